#include <chrono>
#include <type_traits>

#include "support/suite.hpp"

using namespace support;
using namespace std::chrono_literals;
using tutti::ArgumentError;

static_assert(std::is_nothrow_move_constructible_v<Comm> && !std::is_copy_constructible_v<Comm> &&
              !std::is_default_constructible_v<Comm>);

namespace {

/// The world ranks of the members, as the communicator itself gathers them.
std::vector<int> gather_world_ranks(const Comm& comm, int world_rank) {
  const auto own = upload(comm, std::vector{world_rank});
  return download(comm, tutti::all_gather(comm, own));
}

}  // namespace

TEST_CASE("the world holds all ranks in order") {
  const int ranks = GENERATE_RANKS(1, 2, 3, 4, 8);
  on_world(ranks, [&](Comm& world) {
    CHECK(world.size() == ranks);
    CHECK(world.name() == "world");
    CHECK(world.timeout() == 10min);
    CHECK(world.global_ranks() == counting(ranks_of(world), 0));
    CHECK(gather_world_ranks(world, world.rank()) == world.global_ranks());
  });
}

TEST_CASE("split groups by color and orders by key, again and again") {
  on_world(GENERATE_RANKS(8),
           [](Comm& world) {
             const int rank = world.rank();
             const Comm half = world.split(rank % 2 * 1000, -rank, {.name = "half"});
             std::vector<int> members;
             for (int other = rank % 2; other < world.size(); other += 2)
               members.insert(members.begin(), other);
             CHECK(half.global_ranks() == members);
             CHECK(gather_world_ranks(half, rank) == members);
             CHECK(half.global_rank(half.rank()) == rank);
             CHECK(half.group_rank(members[1]) == 1);
             CHECK(half.timeout() == 77s);
             check_throws<ArgumentError>([&] { static_cast<void>(half.group_rank(rank ^ 1)); },
                                         {"not a member", "\"half\""});
             check_throws<ArgumentError>([&] { static_cast<void>(half.global_rank(half.size())); },
                                         {"no rank " + std::to_string(members.size())});

             const Comm pair = half.split(half.rank() / 2, 0, {.timeout = 33s});
             const auto first = members.begin() + (world.size() - 1 - rank) / 4 * 2;
             CHECK(gather_world_ranks(pair, rank) ==
                   std::vector(first, first + std::min<std::ptrdiff_t>(2, members.end() - first)));
             CHECK(pair.timeout() == 33s);
             CHECK(gather_world_ranks(pair.split(pair.rank()), rank) == std::vector{rank});
           },
           {.timeout = 77s});
}

TEST_CASE("a split's timeout counts as given even if it equals the default") {
  on_world(2,
           [](Comm& world) {
             CHECK(world.split(0).timeout() == 77s);
             CHECK(world.split(0, 0, {.timeout = 10min}).timeout() == 10min);
             CHECK(world.new_group({1, 0}, {.timeout = 10min}).value().timeout() == 10min);
           },
           {.timeout = 77s});
}

TEST_CASE("a mismatch names a function that only the peer has called", "[faults]") {
  on_world(2, [](Comm& world) {
    const auto call = [&] {
      if (world.rank() == 0) static_cast<void>(tutti::all_reduce_value(world, 1));
      tutti::barrier(world);
    };
    check_throws<tutti::MismatchError>(call, {"all_reduce sum of 1 int32 (for all_reduce_value)"});
  });
}

TEST_CASE("new_group keeps the order given, and is empty on the other ranks") {
  on_world(GENERATE_RANKS(4), [](Comm& world) {
    const auto group = world.new_group({3, 1});
    REQUIRE(group.has_value() == (world.rank() == 1 || world.rank() == 3));
    if (group) CHECK(gather_world_ranks(*group, world.rank()) == std::vector{3, 1});

    check_throws<ArgumentError>([&] { static_cast<void>(world.new_group({})); }, {"empty"});
    check_throws<ArgumentError>([&] { static_cast<void>(world.new_group({1, 2, 1})); },
                                {"rank 1 is listed twice"});
    check_throws<ArgumentError>(
        [&] { static_cast<void>(world.new_group(std::vector<std::size_t>{0, ranks_of(world)})); },
        {"no rank " + std::to_string(world.size())});
    check_throws<ArgumentError>([&] { static_cast<void>(world.split(-1)); }, {"color is -1"});
    check_throws<ArgumentError>([&] { static_cast<void>(world.split(0, 0, {.timeout = 0s})); },
                                {"Options::timeout"});
    check_throws<tutti::MismatchError>(
        [&] { static_cast<void>(world.new_group({0, world.rank() == 2 ? 2 : 1})); }, {"different lists"});
  });
}

TEST_CASE("a root is a rank of the communicator in the call") {
  on_world(GENERATE_RANKS(4), [](Comm& world) {
    const auto upper = world.new_group({2, 3});
    if (!upper) return;
    const auto own = upload(*upper, std::vector{world.rank()});
    auto out = upload(*upper, std::vector{-1, -1});
    check_throws<ArgumentError>([&] { tutti::gather(*upper, own, out, 2); }, {"root 2", "world ranks 2,3"});
    tutti::gather(*upper, own, out, 0);
    CHECK(download(*upper, out) == (world.rank() == 2 ? std::vector{2, 3} : std::vector{-1, -1}));
  });
}

TEST_CASE("a communicator can be moved, and outlive its parent") {
  tutti::on_ranks(2, [] {
    Comm child = start().split(0);
    const auto target = child.async();
    const Comm moved = std::move(child);
    tutti::barrier(target).wait();
    CHECK(tutti::all_reduce_value(moved, 1) == 2);
    // NOLINTNEXTLINE(bugprone-use-after-move)
    check_throws<ArgumentError>([&] { tutti::barrier(child); }, {"moved from"});
  });
}
