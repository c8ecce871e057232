// Deadlocks that come from how NCCL and CUDA launch kernels, and not from the order of a program's calls.
#include "fixtures.hpp"
#include "support/double/control.hpp"

using namespace faults;
using namespace support;

TEST_CASE("ranks may name a group's communicators in different orders, though NCCL does not sort them") {
  on_world(3, [](Comm& world) {
    const Comm comms[] = {world.split(0), world.split(0), world.split(0)};
    auto values = upload(world, Ints{1, 2, 3});
    setenv("TUTTI_DOUBLE_NCCL_VERSION", "22501", 1);
    for (int repeat = 0; repeat < 2; ++repeat) {  // As first contact, and once connected.
      tutti::Group group{comms[world.rank()]};
      for (std::size_t step = 0; step < 3; ++step) {
        const std::size_t which = (rank_of(world) + step) % 3;
        tutti::all_reduce(group.with(comms[which]), values.subview(which, 1));
      }
    }
    check_holds(world, values, {9, 18, 27});
  });
}

TEST_CASE("a kernel's first launch does not wait for a pending recv") {
  const Gate launched;
  tutti::on_ranks(2, [&] {
    const Comm world = tutti::init<tutti::Nccl>();  // Not `start`, which sets CUDA_MODULE_LOADING itself.
    auto message = upload(world, Ints{world.rank()});
    connect(world);
    if (world.rank() == 0) {
      const tutti::Work received = tutti::recv(world.async(), message, 1);
      const doubled::HostKernel kernel = [](dim3, dim3, void**) -> std::function<void()> { return [] {}; };
      const Stream stream;
      REQUIRE(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), {}, {}, nullptr, 0, stream.get()) ==
              cudaSuccess);
      launched.arrive();
    } else {
      launched.await(1);
      tutti::send(world, message, 0);
    }
    check_holds(world, message, {1});
  });
}
