// tutti's calls between a program's own ncclGroupStart and ncclGroupEnd.
#include "fixtures.hpp"

using namespace support;

namespace {

/// Runs `calls` two levels deep in NCCL's group.
void in_raw_group(const Comm& comm, const std::function<void()>& calls) {
  for (int level = 0; level < 2; ++level) REQUIRE(ncclGroupStart() == ncclSuccess);
  calls();
  REQUIRE(ncclGroupEnd() == ncclSuccess);
  REQUIRE(completed(comm, ncclGroupEnd()) == ncclSuccess);
}

}  // namespace

TEST_CASE("calls along a dimension are right inside NCCL's own group") {
  on_world(2, [](Comm& world) {
    const auto column = upload(world, counting(3, 10 * world.rank()));
    const auto rows = upload(world, counting(4, 0));
    auto gathered = unwritten(world, 6);
    auto scattered = unwritten(world, 2);
    auto raw = upload(world, Ints(2, 1));
    in_raw_group(world, [&] {
      tutti::all_gather(world, tutti::view(column, {3, 1}), gathered, tutti::Dim{1});
      REQUIRE(ncclAllReduce(raw.data(), raw.data(), 2, ncclInt32, ncclSum, world.native_handle(),
                            cudaStreamLegacy) == ncclSuccess);
      tutti::Group group{world};
      tutti::reduce_scatter(group, tutti::view(rows, {2, 2}), scattered, tutti::Dim{1});
    });
    check_holds(world, gathered, {0, 10, 1, 11, 2, 12});
    check_holds(world, scattered, world.rank() == 0 ? Ints{0, 4} : Ints{2, 6});
    check_holds(world, raw, {2, 2});
  });
}

TEST_CASE("sends and receives inside NCCL's own group progress together") {
  on_world(2, [](Comm& world) {
    constexpr std::size_t count = std::size_t{1} << 19;
    const auto own = upload(world, Ints(count, world.rank()));
    auto other = unwritten(world, count);
    in_raw_group(world, [&] {
      tutti::send(world, own, 1 - world.rank());
      tutti::recv(world, other, 1 - world.rank());
    });
    check_holds(world, other, Ints(count, 1 - world.rank()));
  });
}

TEST_CASE("asynchronous and blocking calls are refused inside NCCL's own group") {
  on_world(2, [](Comm& world) {
    auto values = upload(world, Ints(4, 1));
    const std::function<void()> calls[] = {
        [&] { tutti::all_reduce(world.async(), values).wait(); },
        [&] { world.synchronize(); },
        [&] { tutti::barrier(world); },
        [&] { static_cast<void>(download(world, values)); },
        [&] { static_cast<void>(tutti::all_reduce_value(world, 1)); },
        [&] { static_cast<void>(world.split(0)); },
        [&] { static_cast<void>(tutti::allocate_symmetric<int>(world, 4)); },
    };
    in_raw_group(world, [&] {
      for (const auto& call : calls) {
        CAPTURE(&call - calls);
        check_throws<tutti::ArgumentError>(call, {"ncclGroupStart"});
      }
    });
    tutti::all_reduce(world, values);
    check_holds(world, values, Ints(4, 2));
  });
}

TEST_CASE("an array that is dropped inside NCCL's own group outlives the group's calls") {
  on_world(2, [](Comm& world) {
    const auto own = upload(world, Ints(2, world.rank()));
    auto sums = upload(world, Ints(2, 1));
    in_raw_group(world, [&] {
      tutti::Group group{world};
      static_cast<void>(tutti::all_gather(group, own));
      tutti::all_reduce(group, sums);
    });
    check_holds(world, sums, {2, 2});
  });
}

TEST_CASE("an unchecked communicator's calls join NCCL's own group, and match a peer's raw calls") {
  on_world(2, [](Comm& world) {
    const Comm borrowed = tutti::borrow_unchecked(world.native_handle());
    auto sums = upload(world, Ints(2, 1));
    auto maxima = upload(world, Ints(2, 5 + world.rank()));
    auto gathered = unwritten(world, 4);
    const auto raw = [&](Array<int>& values, ncclRedOp_t reduction) {
      REQUIRE(ncclAllReduce(values.data(), values.data(), 2, ncclInt32, reduction, world.native_handle(),
                            cudaStreamLegacy) == ncclSuccess);
    };
    in_raw_group(world, [&] {
      world.rank() == 0 ? tutti::all_reduce(borrowed, sums) : raw(sums, ncclSum);
      raw(maxima, ncclMax);
      check_throws<tutti::ArgumentError>(
          [&] { tutti::all_gather(borrowed, tutti::view(sums, {2, 1}), gathered, tutti::Dim{1}); },
          {"ncclGroupStart"});
    });
    check_holds(world, sums, {2, 2});
    check_holds(world, maxima, {6, 6});
  });
}
