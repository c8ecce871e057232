#include "support/targets.hpp"

using namespace support;

namespace {

/// The elements of a [2, 7, 3] tensor of `counting` whose index along `axis` is in [first, first + count).
Ints part_of(std::size_t axis, int first, int count, int factor = 1) {
  Ints part;
  for (int index = 0; index < 42; ++index) {
    const int indices[] = {index / 21, index / 3 % 7, index % 3};
    if (indices[axis] >= first && indices[axis] < first + count) part.push_back(index * factor);
  }
  return part;
}

}  // namespace

TEST_CASE("uneven parts are gathered and scattered along any dimension") {
  on_world(GENERATE_RANKS(1, 2, 4), [](Comm& world) {
    const tutti::Shape shape{2, 7, 3};
    const auto whole = upload(world, counting(42, 0));
    for (const int dim : {0, 1, -1}) {
      CAPTURE(dim);
      const auto axis = static_cast<std::size_t>((dim + 3) % 3);
      const auto extent = static_cast<int>(shape[axis]);
      Ints counts;
      for (int rank = 0; rank < world.size(); ++rank)
        counts.push_back(extent / world.size() + (rank < extent % world.size() ? 1 : 0));
      const int first = std::accumulate(counts.begin(), counts.begin() + world.rank(), 0),
                count = counts[rank_of(world)];
      tutti::Shape own_shape = shape;
      own_shape[axis] = count;
      const auto own = upload(world, part_of(axis, first, count));

      for (const TargetKind kind : std::span{target_kinds, dim == 0 ? 3U : 1U}) {
        auto gathered = unwritten(world, 42), scattered = unwritten(world, own.size());
        call_in(kind, world, [&](auto& to) {
          return tutti::all_gather_v(to, tutti::view(own, own_shape), gathered, counts, tutti::Dim{dim});
        });
        call_in(kind, world, [&](auto& to) {
          return tutti::reduce_scatter_v(to, tutti::view(whole, shape), scattered, counts, tutti::Dim{dim});
        });
        check_holds(world, gathered, counting(42, 0));
        check_holds(world, scattered, part_of(axis, first, count, world.size()));
      }

      const auto [values, extents] = tutti::all_gather_v(world, tutti::view(own, own_shape), tutti::Dim{dim});
      CHECK(values.shape() == shape);
      CHECK(Ints(extents.begin(), extents.end()) == counts);
      check_holds(world, values, counting(42, 0));
      auto scattered = tutti::allocate<int>(world, own_shape);
      tutti::reduce_scatter_v(world, values, scattered, tutti::Dim{dim});
      check_holds(world, scattered, part_of(axis, first, count, world.size()));
      tutti::reduce_scatter_v(world, values, scattered, counts, tutti::max, tutti::Dim{dim});
      check_holds(world, scattered, part_of(axis, first, count));
    }
  });
}

TEST_CASE("uneven calls along a dimension refuse wrong counts, shapes and targets") {
  on_world(2, [](Comm& world) {
    using tutti::ArgumentError, tutti::Dim;
    auto whole = tutti::allocate<int>(world, {2, 7, 3}),
         own = tutti::allocate<int>(world, {2, 4 - world.rank(), 3});
    tutti::copy(world, counting(42, 0), whole);
    tutti::reduce_scatter_v(world, whole, own, {4, 3}, tutti::Dim{1});  // 7 tokens of [batch, 7, hidden]
    check_holds(world, own, part_of(1, 4 * world.rank(), 4 - world.rank(), 2));

    check_throws<ArgumentError>([&] { tutti::all_gather_v(world, own, whole, {3, 4}, Dim{1}); },
                                {"this rank's count is"});
    check_throws<ArgumentError>([&] { tutti::reduce_scatter_v(world, whole, own, {4, 4}, Dim{1}); },
                                {"add up to 8"});
    check_throws<ArgumentError>([&] { tutti::reduce_scatter_v(world, whole, own, {8, -1}, Dim{1}); },
                                {"is -1"});
    check_throws<ArgumentError>([&] { tutti::reduce_scatter_v(world, whole, own, {3, 4}, Dim{1}); },
                                {"the output is"});
    check_throws<ArgumentError>([&] { tutti::all_gather_v(world, own, whole, {4, 3}, Dim{3}); },
                                {"no dimension 3"});
    check_throws<ArgumentError>(
        [&] { tutti::all_gather_v(world.async(), own, whole, {4, 3}, Dim{1}).wait(); },
        {"cannot be asynchronous"});
  });
}

TEST_CASE("ranks whose uneven parts differ in another dimension get a MismatchError", "[faults]") {
  on_world(2, [](Comm& world) {
    const tutti::Shape shape = world.rank() == 0 ? tutti::Shape{2, 1, 3} : tutti::Shape{3, 1, 2};
    auto own = tutti::allocate<int>(world, shape), whole = tutti::allocate<int>(world, 12);
    check_throws<tutti::MismatchError>(
        [&] {
          tutti::all_gather_v(world, own, whole, {1, 1}, tutti::Dim{1});
          world.synchronize();
        },
        {"[2, 2, 3]", "[3, 2, 2]"});
  });
}
