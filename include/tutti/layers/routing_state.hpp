#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

#include <tutti/layers/routing_kernels.hpp>
#include <tutti/memory/array.hpp>

namespace tutti::detail {

/// What expert_exchange_rounds.hpp needs of a routing.
struct RoundSchedule {
  /// A token of the rank that has the slot, and the slot or the row that this rank has for it.
  struct Entry {
    std::int64_t token, index;
  };
  static constexpr std::size_t window_sizes = 16;

  std::vector<std::vector<Entry>> slots;  ///< by the rank of their expert, and in order
  std::vector<std::vector<Entry>> rows;   ///< by the rank of their token, and in the order of its slots
  std::int64_t most_tokens = 0;           ///< of any rank
  /// The most rows that any rank sends another for a window of 1, 2, 4 and so on tokens.
  std::array<std::int64_t, window_sizes> most_rows{};
};

/// The contents of a Routing. routing_kernels.hpp defines the terms.
template <Backend B>
struct RoutingState {
  ExpertLayout layout{};
  std::uint64_t comm_id = 0;
  std::uint64_t tag = 0;  ///< differs for each of the communicator's routings, and is the same on all ranks
  std::int64_t tokens = 0, k = 0, rows = 0;
  bool is_routed = false;

  std::vector<std::size_t> counts{};                       ///< the rows of each own expert
  std::vector<std::int64_t> sent_rows{}, received_rows{};  ///< for each rank, with padding
  ArrayOn<std::int64_t, B> slot_positions{}, filled{};
  ArrayOn<std::int64_t, B> row_positions{};  ///< only without rounds
  RoundSchedule schedule{};                  ///< only with them
};

}  // namespace tutti::detail
