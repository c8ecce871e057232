#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include <tutti/core/ranks.hpp>

namespace tutti::detail::mpi {

/// Which ranks share a machine. Machines are numbered in the order of their lowest ranks, their leaders.
class Placement {
 public:
  /// `machine_ids` has one for each rank.
  explicit Placement(std::span<const std::uint64_t> machine_ids) : positions_(machine_ids.size()) {
    std::map<std::uint64_t, std::size_t> numbers;
    for (int rank = 0; const std::uint64_t id : machine_ids) {
      const auto [entry, is_new] = numbers.try_emplace(id, machines_.size());
      if (is_new) {
        machines_.emplace_back();
        leaders_.push_back(rank);
      }
      machine_of_.push_back(entry->second);
      machines_[entry->second].push_back(rank++);
    }
    for (const std::vector<int>& ranks : machines_) {
      most_local_ranks_ = std::max(most_local_ranks_, static_cast<int>(ranks.size()));
      for (const int rank : ranks) {
        positions_[to_size(rank)] = static_cast<int>(by_position_.size());
        by_position_.push_back(rank);
      }
    }
  }

  static Placement on_one_machine(int ranks) { return Placement{std::vector<std::uint64_t>(to_size(ranks))}; }

  /// Ascending.
  [[nodiscard]] std::span<const int> leaders() const { return leaders_; }

  /// The ranks of `rank`'s machine, ascending.
  [[nodiscard]] std::span<const int> local_ranks(int rank) const {
    return machines_[machine_of_[to_size(rank)]];
  }

  [[nodiscard]] int most_local_ranks() const { return most_local_ranks_; }

  [[nodiscard]] bool share_machine(int one, int other) const {
    return machine_of_[to_size(one)] == machine_of_[to_size(other)];
  }

  /// A rank's index when all are sorted by machine, and then by rank.
  [[nodiscard]] int position_of(int rank) const { return positions_[to_size(rank)]; }
  [[nodiscard]] int rank_at(int position) const { return by_position_[to_size(position)]; }

 private:
  std::vector<std::vector<int>> machines_;
  std::vector<int> leaders_;
  std::vector<std::size_t> machine_of_;
  std::vector<int> positions_;
  std::vector<int> by_position_;
  int most_local_ranks_ = 0;
};

}  // namespace tutti::detail::mpi
