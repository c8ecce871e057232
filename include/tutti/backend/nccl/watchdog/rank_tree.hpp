#pragma once

#include <algorithm>
#include <vector>

#include <tutti/core/comm_info.hpp>

namespace tutti::detail::nccl {

/// A rank's place in a tree over its communicator, whose root is rank 0.
struct RankTree {
  static constexpr int fan_out = 8;

  explicit RankTree(const CommInfo& info) : parent{info.rank == 0 ? -1 : (info.rank - 1) / fan_out} {
    for (int child = info.rank * fan_out + 1; child < std::min(info.size, (info.rank + 1) * fan_out + 1);
         ++child)
      children.push_back(child);
  }

  [[nodiscard]] bool is_root() const { return parent < 0; }

  [[nodiscard]] std::vector<int> neighbours() const {
    std::vector<int> ranks = children;
    if (!is_root()) ranks.push_back(parent);
    return ranks;
  }

  int parent;
  std::vector<int> children;
};

}  // namespace tutti::detail::nccl
