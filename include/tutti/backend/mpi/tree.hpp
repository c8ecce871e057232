#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include <tutti/backend/mpi/placement.hpp>

namespace tutti::detail::mpi {

/// A rank's place in the tree whose top is rank 0. The ranks of each machine form a 4-nomial tree under their
/// leader, and the leaders form another, so only leaders use the network. A rank and then its children's
/// subtrees are in the order of Placement::position_of.
class Tree {
 public:
  /// Whether a communicator uses the tree. In a smaller one, each rank sends to all others in one step.
  static constexpr bool is_used_by(int ranks) { return to_size(ranks) > radix; }

  Tree(int rank, const Placement& placement) {
    join(rank, placement.local_ranks(rank));
    if (is_top()) join(rank, placement.leaders());
  }

  [[nodiscard]] bool is_top() const { return parent < 0; }

  int parent = -1;
  std::vector<int> children;

 private:
  static constexpr std::size_t radix = 4;

  /// Adds the edges of `rank` in the 4-nomial tree of `members`.
  void join(int rank, std::span<const int> members) {
    const auto index = static_cast<std::size_t>(std::ranges::find(members, rank) - members.begin());
    for (std::size_t step = 1; step < members.size(); step *= radix) {
      if (const std::size_t digit = index / step % radix; digit != 0) {
        parent = members[index - digit * step];
        return;
      }
      const std::size_t end = std::min(index + radix * step, members.size());
      for (std::size_t child = index + step; child < end; child += step) children.push_back(members[child]);
    }
  }
};

}  // namespace tutti::detail::mpi
