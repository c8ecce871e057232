#pragma once

// What the tests of Mpi share.

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

#include "faults/faults.hpp"
#include "support/mpirun.hpp"

namespace support {

/// For a rank, before it makes a communicator.
inline void disable_shared_memory() {
  join_mpirun();
  setenv("TUTTI_SHM_DISABLE", "1", 1);
}

/// `on_world`, with ranks that talk as those of several machines do.
inline void on_messages(int ranks, const std::function<void(Comm&)>& body,
                        const tutti::Options& options = {}) {
  tutti::on_ranks(ranks, [&] {
    disable_shared_memory();
    Comm world = start_with_long_init(options);
    body(world);
  });
}

/// Its period is no power of two, so a chunk in the wrong place shows.
inline std::uint8_t pattern(int rank, std::size_t index) {
  return static_cast<std::uint8_t>(index % 251 + 3 * static_cast<std::size_t>(rank));
}

/// Reduces, broadcasts and sends `count` bytes in one buffer.
inline void check_calls_of(Comm& world, std::size_t count) {
  constexpr std::size_t period = 251 * 256;
  auto buffer = tutti::allocate<std::uint8_t>(world, count);
  const auto period_of = [](int first_rank, int last_rank) {
    std::vector<std::uint8_t> sums(period);
    for (std::size_t i = 0; i < period; ++i) {
      for (int rank = first_rank; rank <= last_rank; ++rank) sums[i] += pattern(rank, i);
    }
    return sums;
  };
  const auto fill = [&, own = period_of(world.rank(), world.rank())] {
    for (std::size_t at = 0; at < count; at += period)
      std::memcpy(buffer.data() + at, own.data(), std::min(period, count - at));
  };
  const auto holds = [&](const std::vector<std::uint8_t>& want) {
    for (std::size_t at = 0; at < count; at += period) {
      if (std::memcmp(buffer.data() + at, want.data(), std::min(period, count - at)) != 0) return false;
    }
    return true;
  };
  CAPTURE(count);
  fill();
  tutti::all_reduce(world, buffer);
  CHECK(holds(period_of(0, world.size() - 1)));
  fill();
  tutti::reduce(world, buffer, 1);
  CHECK(holds(world.rank() == 1 ? period_of(0, world.size() - 1) : period_of(world.rank(), world.rank())));
  fill();
  tutti::broadcast(world, buffer, 1);
  CHECK(holds(period_of(1, 1)));
  fill();
  if (world.rank() == 0) tutti::send(world, buffer, 1);
  if (world.rank() == 1) tutti::recv(world, buffer, 0);
  if (world.rank() <= 1) CHECK(holds(period_of(0, 0)));
}

/// The collectives with parts, of `part` elements each.
inline void check_parts_of(const Comm& world, std::size_t part) {
  CAPTURE(part);
  const int size = world.size();
  const auto first = static_cast<int>(part) * world.rank();
  const std::vector<int> own = counting(part, first);
  const std::vector<int> all = counting(part * ranks_of(world), 0);
  std::vector<int> joined(all.size());
  tutti::gather(world, own, joined, size - 2);
  CHECK((joined == (world.rank() == size - 2 ? all : std::vector<int>(all.size()))));
  tutti::all_gather(world, own, joined);
  CHECK((joined == all));
  std::vector<int> piece(part);
  tutti::scatter(world, all, piece, size - 1);
  CHECK((piece == own));
  tutti::reduce_scatter(world, all, piece);
  CHECK(std::ranges::equal(piece, own, [&](int sum, int value) { return sum == size * value; }));
  tutti::all_to_all(world, joined);
  CHECK(std::ranges::equal(std::span{joined}.last(part), own));
}

/// Cuts two rows into two columns for each rank, and joins them again.
inline void check_columns(const Comm& world) {
  const int width = 2 * world.size();
  auto rows = tutti::allocate<int>(world, {2, width});
  auto columns = tutti::allocate<int>(world, {2, 2});
  std::iota(rows.data(), rows.data() + rows.size(), 0);
  tutti::reduce_scatter(world, rows, columns, tutti::max, tutti::Dim{1});
  const int first = 2 * world.rank();
  CHECK(download(world, columns) == std::vector{first, first + 1, first + width, first + width + 1});
  std::fill_n(rows.data(), rows.size(), 0);
  tutti::all_gather(world, columns, rows, tutti::Dim{1});
  CHECK(download(world, rows) == counting(rows.size(), 0));
}

/// Sums values whose result depends on the order, and on when it is rounded.
inline void check_rank_order(const Comm& world) {
  for (const std::size_t count : {100U, 50'000U}) {
    std::vector<tutti::bfloat16> own;
    std::vector<float> sums(count);
    for (int rank = 0; rank < world.size(); ++rank) {
      std::mt19937 random{static_cast<unsigned>(rank)};
      for (float& sum : sums) {
        const tutti::bfloat16 value{std::lognormal_distribution<float>{0, 5}(random)};
        sum += value;
        if (rank == world.rank()) own.push_back(value);
      }
    }
    tutti::all_reduce(world, own);
    CHECK(std::ranges::equal(own, sums, [](float got, float sum) { return got == tutti::bfloat16{sum}; }));
  }
}

}  // namespace support
