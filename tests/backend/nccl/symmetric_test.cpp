// NCCL's kernels for windows and registered buffers assume that every rank's buffer is at the same offset.
#include <optional>

#include "fixtures.hpp"

using namespace faults;
using namespace support;

namespace {

Array<int> symmetric_ones(const Comm& comm, std::size_t count) {
  auto array = tutti::allocate_symmetric<int>(comm, count);
  tutti::copy(comm, Ints(count, 1), array);
  return array;
}

/// `prepare` is collective. It hands its argument the buffer to all-reduce, which must be refused.
void refuses(const std::function<void(Comm&, const std::function<void(std::span<int>)>&)>& prepare,
             tutti::Site site = tutti::Site::current()) {
  for (const Network network : {Network::shared_memory, Network::sockets}) {
    const Gate ready;
    const Gate refused;
    const auto body = [&](Comm& world) {
      prepare(world, [&](std::span<int> buffer) {
        ready.meet(2);
        const auto reduce = [&] {
          tutti::all_reduce(world, buffer);
          static_cast<void>(download(world, buffer));
        };
        check_throws<tutti::MismatchError>(reduce, {"all_reduce sum of 8 int32", "symmetric_test.cpp:"},
                                           site);
        refused.meet(2);
      });
    };
    on_network(network, 2, body, {}, site);
  }
}

}  // namespace

TEST_CASE("symmetric buffers at different offsets, or on only some ranks, are refused", "[faults]") {
  refuses([](Comm& world, const auto& reduce) {
    auto array = symmetric_ones(world, 16);
    reduce({array.data() + 8 * world.rank(), 8});
  });
  refuses([](Comm& world, const auto& reduce) {
    Array<int> arrays[] = {symmetric_ones(world, 8), symmetric_ones(world, 8)};
    reduce({arrays[world.rank()].data(), 8});
  });
  refuses([](Comm& world, const auto& reduce) {
    Array<int> arrays[] = {symmetric_ones(world, 8), upload(world, Ints(8, 1))};
    reduce({arrays[world.rank()].data(), 8});
  });
}

TEST_CASE("registered buffers at different offsets, or on only some ranks, are refused", "[faults]") {
  refuses([](Comm& world, const auto& reduce) {
    auto array = upload(world, Ints(16, 1));
    const tutti::Registration registered = tutti::register_buffer(world, array);
    reduce({array.data() + 8 * world.rank(), 8});
  });
  refuses([](Comm& world, const auto& reduce) {
    auto array = upload(world, Ints(8, 1));
    const auto registered = world.rank() == 0 ? tutti::register_buffer(world, array) : tutti::Registration{};
    reduce({array.data(), 8});
  });
}

TEST_CASE("a rank that was stopped while its peer's call threw launches nothing on their symmetric array",
          "[faults]") {
  SKIP_UNLESS(count_devices() > 1,
              "ranks that share a GPU use the network, so none writes to its peer's array");
  const Network network = GENERATE(Network::shared_memory, Network::sockets);
  CAPTURE(network);
  const Gate ready;
  const Gate refused;
  tutti::on_ranks(2, [&] {
    use(network);
    Comm world = start_with_long_init(with_short_timeout());
    auto array = symmetric_ones(world, 8);
    connect(world);
    const auto stopped = static_cast<pid_t>(tutti::all_reduce_value(world, world.rank() * ::getpid()));
    ready.meet(2);
    if (world.rank() == 1) {
      std::raise(SIGSTOP);
      check_throws<tutti::TimeoutError>([&] { tutti::all_reduce(world, array); });
    } else {
      check_throws<tutti::TimeoutError>([&] {
        tutti::all_reduce(world, array);
        world.synchronize();
      });
      ::kill(stopped, SIGCONT);
    }
    refused.meet(2);
  });
}

TEST_CASE("a call on a symmetric array throws only once a late peer's kernel has left its stream",
          "[faults]") {
  SKIP_UNLESS(tutti::detail::nccl::can_interrupt, "this NCCL cannot tell when its kernels have stopped");
  const Gate enqueued;
  const Gate released;
  const Gate thrown;
  const Shared<std::atomic<bool>> is_released;
  on_network(GENERATE(Network::shared_memory, Network::sockets), 2, [&](Comm& world) {
    auto array = symmetric_ones(world, 8);
    connect(world);
    tutti::all_reduce(world, array);
    world.synchronize();
    if (world.rank() == 1) hold_until(released, cudaStreamLegacy);
    tutti::all_reduce(world, array);
    enqueued.meet(2);
    if (world.rank() == 1) {
      std::this_thread::sleep_for(2s);  // past the wait for rank 0's own kernels
      *is_released = true;
      released.arrive();
    } else {
      world.abort("enough");
      check_throws<tutti::Error>([&] { world.synchronize(); }, {"enough"});
      CHECK(is_released->load());
    }
    thrown.meet(2);
  });
}

TEST_CASE("in-place and rooted calls on a symmetric array use each rank's own part") {
  on_world(2, [](Comm& world) {
    auto whole = symmetric_ones(world, 8);
    const auto part = whole.subview(4 * rank_of(world), 4);
    tutti::reduce_scatter(world, whole, part);
    tutti::all_gather(world, part, whole);
    check_holds(world, whole, Ints(8, 2));
    tutti::reduce(world, whole, 1);
    tutti::broadcast(world, whole, 1);
    check_holds(world, whole, Ints(8, 4));
  });
}

TEST_CASE("a symmetric array is right whichever earlier ones each rank has freed") {
  on_network(GENERATE(Network::shared_memory, Network::sockets), 3, [](Comm& world) {
    constexpr std::size_t large = std::size_t{1} << 20;
    const auto check_sum = [&](Array<int>& array) {
      tutti::all_reduce(world, array);
      check_holds(world, array, Ints(array.size(), 3));
    };
    std::vector<Array<int>> earlier;
    for (const std::size_t count : {large, std::size_t{8}, std::size_t{8}})
      earlier.push_back(symmetric_ones(world, count));
    if (world.rank() < 2) earlier[rank_of(world)] = {};
    auto next = symmetric_ones(world, 8);
    check_sum(next);
    check_sum(earlier[2]);
    earlier.clear();
    auto last = symmetric_ones(world, large);
    check_sum(last);
  });
}
