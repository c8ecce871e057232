// The collectives that only move data, and sends and receives.
#include <array>
#include <cstdint>

#include "support/suite.hpp"

using namespace support;

namespace {

/// Elements [first, first + count) of what a rank has.
std::vector<int> held_by(int rank, std::size_t count, std::size_t first = 0) {
  return counting(count, 10'000'000 * (rank + 1) + static_cast<int>(first));
}

/// Those of every rank, in rank order.
std::vector<int> held_by_all(const Comm& comm, std::size_t count, std::size_t first = 0) {
  std::vector<int> all;
  for (int rank = 0; rank < comm.size(); ++rank)
    std::ranges::copy(held_by(rank, count, first), std::back_inserter(all));
  return all;
}

/// Large vectors are compared outside of CHECK, which would print them.
bool holds(const Comm& comm, tutti::View<int, Backend::memory> buffer, const std::vector<int>& expected) {
  return download(comm, buffer) == expected;
}

void check_broadcast(Comm& comm, std::size_t count, int root) {
  auto buffer = upload(comm, held_by(comm.rank(), count));
  auto out = tutti::allocate<int>(comm, count);
  tutti::broadcast(comm, buffer.subview(0, comm.rank() == root ? count : 0), out, root);
  CHECK(holds(comm, view(out), held_by(root, count)));
  tutti::broadcast(comm, buffer, root);
  CHECK(holds(comm, view(buffer), held_by(root, count)));
}

void check_gathers(Comm& comm, std::size_t count, int root) {
  const std::size_t total = count * ranks_of(comm);
  const std::vector<int> all = held_by_all(comm, count);
  const auto in = upload(comm, held_by(comm.rank(), count));
  const auto with_own_part = [&] {
    auto whole = upload(comm, std::vector<int>(total));
    tutti::copy(comm, in, whole.subview(count * rank_of(comm), count));
    return whole;
  };

  auto out = tutti::allocate<int>(comm, total);
  tutti::all_gather(comm, in, out);
  CHECK(holds(comm, view(out), all));
  out = with_own_part();
  tutti::all_gather(comm, out.subview(count * rank_of(comm), count), out);
  CHECK(holds(comm, view(out), all));

  out = upload(comm, std::vector<int>(comm.rank() == root ? total : 0));
  tutti::gather(comm, in, out, root);
  if (comm.rank() == root) CHECK(holds(comm, view(out), all));
  out = with_own_part();
  const std::vector<int> before = download(comm, out);
  tutti::gather(comm, out.subview(count * rank_of(comm), count), out, root);
  CHECK(holds(comm, view(out), comm.rank() == root ? all : before));
}

void check_cuts(Comm& comm, std::size_t count, int root) {
  const std::size_t total = count * ranks_of(comm);
  const std::size_t own = count * rank_of(comm);
  auto in = upload(comm, held_by(comm.rank(), total));
  auto part = tutti::allocate<int>(comm, count);
  tutti::scatter(comm, in.subview(0, comm.rank() == root ? total : 0), part, root);
  CHECK(holds(comm, view(part), held_by(root, count, own)));

  auto out = tutti::allocate<int>(comm, total);
  tutti::all_to_all(comm, in, out);
  CHECK(holds(comm, view(out), held_by_all(comm, count, own)));
  tutti::all_to_all(comm, out);
  CHECK(holds(comm, view(out), held_by(comm.rank(), total)));

  tutti::scatter(comm, in, in.subview(own, count), root);
  CHECK(holds(comm, in.subview(own, count), held_by(root, count, own)));
}

}  // namespace

TEST_CASE("data moves to the right place on both sides of every threshold") {
  on_world(GENERATE_RANKS(1, 2, 3, 4, 8), [](Comm& world) {
    for (int turn = 0; const std::size_t count : counts_around_thresholds(1, sizeof(int))) {
      CAPTURE(count);
      const int root = turn++ % world.size();
      check_broadcast(world, count, root);
      check_gathers(world, count, root);
      check_cuts(world, count, root);
    }
  });
}

TEST_CASE("an output too large for the cache is right") {
  on_world(2, [](Comm& world) { check_broadcast(world, uncached_bytes / sizeof(int) + 5, 1); });
}

TEST_CASE("sends arrive in order, at any size") {
  on_world(GENERATE_RANKS(2, 3), [](Comm& world) {
    for (const std::size_t count : counts_around_thresholds(2, sizeof(int))) {
      CAPTURE(count);
      auto buffer = upload(world, held_by(world.rank(), count));
      if (world.rank() > 0) tutti::recv(world, buffer, world.rank() - 1);
      if (world.rank() + 1 < world.size()) tutti::send(world, buffer, world.rank() + 1);
      CHECK(holds(world, view(buffer), held_by(0, count)));
    }
  });
}

TEST_CASE("elements without a dtype can be moved") {
  struct Record {
    std::int16_t id;
    std::array<char, 5> tag;
    bool flag;
    bool operator==(const Record&) const = default;
  };
  on_world(2, [](Comm& world) {
    const auto record_of = [](int rank) {
      return Record{static_cast<std::int16_t>(-rank), {'r', 'a', 'n', 'k'}, rank == 1};
    };
    const auto in = upload(world, std::vector{record_of(world.rank())});
    auto out = tutti::allocate<Record>(world, 2);
    tutti::all_gather(world, in, out);
    CHECK(download(world, out) == std::vector{record_of(0), record_of(1)});

    std::array flags{world.rank() == 1, false, true};
    auto moved = tutti::allocate<bool>(world, 3);
    tutti::copy(world, flags, moved);
    tutti::broadcast(world, moved, 1);
    tutti::copy(world, moved, flags);
    CHECK(flags == std::array{true, false, true});
  });
}

TEST_CASE("a barrier holds every rank until the last has come") {
  const int ranks = GENERATE_RANKS(1, 2, 3, 4, 8);
  const Shared<std::atomic<int>> arrivals;
  on_world(ranks, [&](Comm& world) {
    for (int round = 1; round <= 3; ++round) {
      if (world.rank() == round % ranks) std::this_thread::sleep_for(std::chrono::milliseconds{20});
      ++*arrivals;
      tutti::barrier(world);
      CHECK(*arrivals >= round * ranks);
    }
  });
}

TEST_CASE("elements without a dtype must have one size on all ranks", "[faults]") {
  const auto disagree = [](Comm& world) {
    auto shorts = tutti::allocate<std::int16_t>(world, 4);
    auto flags = tutti::allocate<bool>(world, 8);
    const auto call = [&] {
      world.rank() == 0 ? tutti::broadcast(world, shorts, 0) : tutti::broadcast(world, flags, 0);
      tutti::barrier(world);
    };
    check_throws<tutti::MismatchError>(call, {"8 bytes in elements of 2"});
  };
  on_world(2, disagree, {.check = GENERATE(false, true)});
}
