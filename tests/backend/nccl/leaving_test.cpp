// What a rank waits for when it ends, and what it does not.
#include <optional>

#include "fixtures.hpp"

using namespace faults;
using namespace support;

namespace {

/// Lets one rank wait for another's process to end.
class ExitWatch {
 public:
  void watch_this_process() const { *process_ = getpid(); }
  [[nodiscard]] bool has_ended() const { return *process_ != 0 && kill(*process_, 0) != 0; }

 private:
  Shared<std::atomic<pid_t>> process_;
};

enum class Ending { returns, exits };

/// Runs `body` on two ranks over `network`. They end as `ending` says, with the world alive if they exit.
void run_to_the_end(Network network, Ending ending, const tutti::Options& options,
                    const std::function<void(Comm&)>& body) {
  const auto program = [&] {
    use(network);
    Comm world = start_with_long_init(options);
    body(world);
    if (ending == Ending::exits) std::exit(0);
  };
  CHECK(tutti::spawn(2, program, {.keep_going = true}) == 0);
}

}  // namespace

TEST_CASE("a rank's last data crosses a network even if its receiver is late") {
  const auto deliver = [](Ending ending, bool gathers) {
    const ExitWatch sender;
    const Shared<std::atomic<int>> received;
    run_to_the_end(Network::loopback, ending, {.timeout = 1min}, [&](Comm& world) {
      auto own = upload(world, Ints{7 + world.rank()});
      auto all = unwritten(world, 2);
      connect(world);
      if (world.rank() == 0) {
        sender.watch_this_process();
        gathers ? tutti::gather(world, own, all, 1) : tutti::send(world, own, 1);
        return;
      }
      // The call is made at once, so the ranks agree. It is the kernel that is late.
      const auto wait = [](void* watch) {
        const tutti::detail::Deadline late{7s};
        while (!late.passed() && !static_cast<const ExitWatch*>(watch)->has_ended())
          std::this_thread::sleep_for(10ms);
      };
      REQUIRE(cudaLaunchHostFunc(cudaStreamLegacy, wait, const_cast<ExitWatch*>(&sender)) == cudaSuccess);
      gathers ? tutti::gather(world, own, all, 1) : tutti::recv(world, all.subview(0, 1), 0);
      *received = download(world, all)[0];
    });
    CHECK(*received == 7);
  };
  concurrently({[&] { deliver(Ending::returns, false); }, [&] { deliver(Ending::exits, false); },
                [&] { deliver(Ending::returns, true); }});
}

TEST_CASE("a rank waits no longer than the timeout for the receiver of its last send", "[faults]") {
  const ExitWatch sender;
  const Shared<std::atomic<bool>> outlived;
  run_to_the_end(Network::loopback, Ending::returns, with_short_timeout(), [&](Comm& world) {
    const auto own = upload(world, Ints{7});
    connect(world);
    if (world.rank() == 1) {
      *outlived = eventually([&] { return sender.has_ended(); });
      return;
    }
    sender.watch_this_process();
    tutti::send(world, own, 1);
  });
  CHECK(*outlived);
}

TEST_CASE("a rank that finishes early exits while the others of its machine go on") {
  const Ending ending = GENERATE(Ending::returns, Ending::exits);
  const ExitWatch early;
  const Shared<std::atomic<bool>> outlived;
  run_to_the_end(Network::shared_memory, ending, with_long_timeout(), [&](Comm& world) {
    connect(world);
    if (world.rank() == 1) return early.watch_this_process();
    *outlived = eventually([&] { return early.has_ended(); });
  });
  CHECK(*outlived);
}

TEST_CASE("a death is seen after the dead rank's neighbour has left", "[faults]") {
  const Gate connected;
  const Gate left;
  const auto body = [&](Comm& world) {
    auto values = upload(world, Ints(1));
    connect(world);
    connected.meet(3);
    if (world.rank() == 1) {
      static_cast<void>(Comm{std::move(world)});
      return left.arrive();
    }
    left.await(1);
    if (world.rank() == 2) std::raise(SIGKILL);
    const auto receive = [&] {
      tutti::recv(world, values, 2);
      world.synchronize();
    };
    check_throws<tutti::PeerError>(receive, {"rank 2"});
  };
  on_network(GENERATE(Network::shared_memory, Network::sockets), 3, body, {.casualties = {2}});
}
