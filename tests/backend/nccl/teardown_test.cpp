// When NCCL's communicators are freed, and how long a process waits for that.
#include <ctime>
#include <optional>

#include "fixtures.hpp"
#include "support/double/control.hpp"

using namespace faults;
using namespace support;

namespace {

/// Where this thread adds up the microseconds that it asks to sleep. Unlike the time that passes, that does
/// not grow with the machine's load.
thread_local std::atomic<std::int64_t>* requested_sleep = nullptr;

std::size_t live_communicators() { return doubled::live().communicators; }

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" int nanosleep(const timespec* time, timespec* left) {
  if (requested_sleep != nullptr) *requested_sleep += time->tv_sec * 1'000'000 + time->tv_nsec / 1000;
  errno = clock_nanosleep(CLOCK_MONOTONIC, 0, time, left);
  return errno == 0 ? 0 : -1;
}

extern "C" int usleep(useconds_t microseconds) {
  const timespec time{microseconds / 1'000'000, microseconds % 1'000'000 * 1000L};
  return nanosleep(&time, nullptr);
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)

TEST_CASE("a rank that finishes early does not sleep for the others") {
  const Network network = GENERATE(Network::shared_memory, Network::hosts_of_two);
  const bool exits = GENERATE(false, true);
  CAPTURE(network, exits);
  const Shared<std::atomic<std::int64_t>> slept;
  const Shared<std::atomic<pid_t>> early;
  const auto program = [&] {
    use(network);
    const Comm world = start(with_long_timeout());
    connect(world);
    if (world.rank() != 1) {
      if (!eventually([&] { return *early != 0 && kill(*early, 0) != 0; })) std::abort();
      return;
    }
    *early = getpid();
    requested_sleep = &*slept;
    if (exits) std::exit(0);
  };
  CHECK(tutti::spawn(3, program, {.keep_going = true}) == 0);
  if (!exits) CHECK(*slept > 0);  // the destructor waits a moment, through the functions above
  CHECK(*slept < 1'500'000);
}

TEST_CASE("a communicator over a network is freed once all of its ranks wait in tutti") {
  const Gate dropped;
  const Gate checked;
  on_network(Network::hosts_of_two, 10, [&](Comm& world) {  // the tree has three levels
    // A loaded machine can keep a rank from a vote, and then the next one frees it.
    const auto frees_all_but_the_world = [&] {
      for (int vote = 0; vote < 20; ++vote) {
        static_cast<void>(world.split(0));
        if (tutti::all_reduce_value(world, static_cast<int>(live_communicators()), tutti::max) == 1)
          return true;
      }
      return false;
    };
    CHECK(frees_all_but_the_world());

    std::optional<Comm> child = world.split(0);
    if (world.rank() == 9) dropped.await(9);
    child.reset();
    dropped.arrive();
    dropped.await(10);
    CHECK(live_communicators() == 2);
    checked.meet(10);
    CHECK(frees_all_but_the_world());
  });
}

TEST_CASE("shrink frees a communicator over a network that a dead rank never left", "[faults]") {
  const Gate dropped;
  const auto body = [&](Comm& world) {
    std::optional<Comm> child = world.split(0);
    if (world.rank() == 2) {
      dropped.await(2);
      std::raise(SIGKILL);
    }
    child.reset();
    dropped.arrive();
    check_throws<tutti::PeerError>([&] { tutti::barrier(world); }, {"rank 2"});
    world = world.shrink();
    CHECK(eventually([] { return live_communicators() == 1; }));
  };
  on_network(Network::hosts_of_two, 3, body, {.casualties = {2}});
}

TEST_CASE("a communicator over a network is freed after the ranks that kept it have aborted it", "[faults]") {
  const Gate dropped;
  on_network(Network::hosts_of_two, 3, [&](Comm& world) {
    std::optional<Comm> child = world.split(0);
    if (world.rank() != 0) dropped.await(1);
    if (world.rank() == 2) child->abort("enough");
    if (world.rank() == 1) check_fails_soon<tutti::PeerError>(*child, {"enough"});
    child.reset();
    dropped.arrive();
    const Comm next = world.split(0);
    CHECK(eventually([] { return live_communicators() == 2; }));
  });
}
