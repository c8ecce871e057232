#pragma once

#include <vector>

namespace tutti::detail::mpi {

/// A rank's place in the 4-nomial tree whose top is rank 0. A subtree is a range of ranks that starts with
/// its top, so a rank and then its children's subtrees are in rank order.
struct Tree {
  static constexpr int radix = 4;

  /// Whether a communicator uses the tree. In a smaller one, each rank sends to all others in one step.
  static constexpr bool is_used_by(int ranks) { return ranks > radix; }

  Tree(int rank, int ranks) {
    for (int step = 1; step < ranks; step *= radix) {
      if (const int digit = rank / step % radix; digit != 0) {
        parent = rank - digit * step;
        return;
      }
      for (int child = rank + step; child < rank + radix * step && child < ranks; child += step)
        children.push_back(child);
    }
  }

  [[nodiscard]] bool is_top() const { return parent < 0; }

  int parent = -1;
  std::vector<int> children;  ///< ascending
};

}  // namespace tutti::detail::mpi
