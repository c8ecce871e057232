// NCCL's variables that change how it must be called.
#include "fixtures.hpp"

using namespace faults;
using namespace support;

namespace {

void with_variable(const char* name, const char* value, int ranks, const std::function<void(Comm&)>& body) {
  tutti::on_ranks(ranks, [&] {
    setenv(name, value, 1);
    Comm world = start();
    body(world);
  });
}

}  // namespace

TEST_CASE("with NCCL_COMM_BLOCKING=0, calls that stay in progress and long runs of calls work") {
  with_variable("NCCL_COMM_BLOCKING", "0", 2, [](Comm& world) {
    auto values = upload(world, Ints(4, world.rank()));
    // Rank 0's first call stays in progress while its watchdog wakes several times.
    if (world.rank() == 1) std::this_thread::sleep_for(700ms);
    for (int call = 0; call < 30'000; ++call) tutti::all_reduce(world, values, tutti::max);
    check_holds(world, values, Ints(4, 1));
  });
}

TEST_CASE("with NCCL_COMM_BLOCKING=0, a call may follow a split or a registration at once") {
  with_variable("NCCL_COMM_BLOCKING", "0", 3, [](Comm& world) {
    const Comm child = world.split(0);
    const auto own = upload(child, Ints(2, child.rank()));
    for (int repeat = 0; repeat < 3; ++repeat) {
      auto symmetric = tutti::allocate_symmetric<int>(child, 6);
      tutti::all_gather(child.async(), tutti::view(own, {2, 1}), symmetric, tutti::Dim{1}).wait();
      check_holds(child, symmetric, {0, 1, 2, 0, 1, 2});
      const tutti::Registration registered = tutti::register_buffer(world, own);
      CHECK(tutti::all_reduce_value(world, repeat) == 3 * repeat);
    }
  });
}

TEST_CASE("with NCCL_CHECK_POINTERS=1, ranks may leave out the buffers that only the root uses") {
  with_variable("NCCL_CHECK_POINTERS", "1", 3, [](Comm& world) {
    const bool is_root = world.rank() == 1;
    auto own = upload(world, Ints{world.rank()});
    auto all = unwritten(world, is_root ? 3 : 0);
    auto sum = unwritten(world, is_root ? 1 : 0);
    auto part = unwritten(world, 1);
    tutti::gather(world, own, all, 1);
    tutti::scatter(world, all, part, 1);
    tutti::reduce(world, own, sum, 1);
    tutti::broadcast(world, own, 1);
    tutti::all_reduce(world, own.subview(0, 0));
    tutti::barrier(world);
    check_holds(world, all, is_root ? Ints{0, 1, 2} : Ints{});
    check_holds(world, part, {world.rank()});
    check_holds(world, sum, is_root ? Ints{3} : Ints{});
    check_holds(world, own, {1});
  });
}
