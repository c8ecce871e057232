// A context costs a device's memory, and CUDA makes one on device 0 for a thread that has chosen no device.
#include <future>
#include <optional>

#include "fixtures.hpp"
#include "support/double/control.hpp"

using namespace faults;
using namespace support;

TEST_CASE("calls from new threads touch only their rank's device") {
  const bool blocking = GENERATE(true, false);
  tutti::on_ranks(2, [&] {
    if (!blocking) setenv("NCCL_COMM_BLOCKING", "0", 1);
    const int device = 3 + tutti::detail::JobConfig{{}}.rank;
    std::optional<Comm> started = start({.device = device});
    const Comm& world = *started;
    auto values = upload(world, Ints(4, 1));
    auto columns = unwritten(world, 8);
    const void* scratch = nullptr;
    const std::function<void()> calls[] = {
        [&] { tutti::all_reduce(world, values); },
        [&] { tutti::all_gather(world, tutti::view(values, {4, 1}), columns, tutti::Dim{1}); },
        [&] { tutti::all_reduce(world.async(), values).synchronize(); },
        [&] { world.rank() == 0 ? tutti::send(world, values, 1) : tutti::recv(world, values, 0); },
        [&] {
          tutti::Group group{world};
          tutti::all_reduce(group, values);
          tutti::barrier(group);
        },
        [&] { static_cast<void>(tutti::all_reduce_value(world, 1)); },
        [&] { static_cast<void>(download(world, values)); },
        [&] { world.synchronize(); },
        [&] { world.check(); },
        [&] { static_cast<void>(tutti::allocate<int>(world, 4)); },
        [&] { static_cast<void>(tutti::allocate_symmetric<int>(world, 4)); },
        [&] { static_cast<void>(tutti::register_buffer(world, values)); },
        [&] { static_cast<void>(world.split(0)); },
        [&] { scratch = tutti::MemoryBuffer<Backend>::instance().get("scratch", {4}).data(); },
        [&] { started.reset(); },
    };
    for (const auto& call : calls) {
      CAPTURE(&call - calls);
      std::async(std::launch::async, call).get();
      CHECK(doubled::devices_with_context() == std::vector{device});
    }
    CHECK(eventually([] { return doubled::live().communicators == 0; }));
    CHECK(doubled::devices_with_context() == std::vector{device});
    cudaPointerAttributes where{};
    REQUIRE(cudaPointerGetAttributes(&where, scratch) == cudaSuccess);
    CHECK(where.device == device);
  });
}

TEST_CASE("a call leaves a thread on the device that it has chosen") {
  on_world(2, [](Comm& world) {
    auto values = upload(world, Ints(4, 1));
    REQUIRE(cudaSetDevice(6) == cudaSuccess);
    tutti::all_reduce(world, values);
    check_holds(world, values, Ints(4, 2));
    int device = -1;
    REQUIRE(cudaGetDevice(&device) == cudaSuccess);
    CHECK(device == 6);
  });
}
