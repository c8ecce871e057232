#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include <tutti/core/ranks.hpp>
#include <tutti/parallel/mesh.hpp>

namespace tutti::detail {

/// The ranks of a group, as ranks of a mesh, seen from `own`, which is one of them.
class MeshMembers {
 public:
  MeshMembers(const Mesh& mesh, int own, std::vector<int> ranks)
      : own_{own}, ranks_{std::move(ranks)}, is_member_(static_cast<std::size_t>(ranks_in(mesh))) {
    for (const int rank : ranks_) {
      is_member_[to_size(rank)] = true;
      for (const Axis axis : all_axes)
        along_[axis_index(axis)] +=
            moved_along(mesh, own, axis, coordinate_of(mesh, rank, axis)) == rank ? 1 : 0;
    }
  }

  /// In the order of the group.
  [[nodiscard]] const std::vector<int>& ranks() const { return ranks_; }
  /// How many of them differ from `own` in nothing but this axis, `own` included.
  [[nodiscard]] int along(Axis axis) const { return along_[axis_index(axis)]; }
  /// Whether both groups have a rank other than `own`.
  [[nodiscard]] bool shares_a_peer(const MeshMembers& other) const {
    return std::any_of(other.ranks_.begin(), other.ranks_.end(),
                       [&](int rank) { return rank != own_ && is_member_[to_size(rank)]; });
  }

 private:
  int own_;
  std::vector<int> ranks_;
  std::vector<bool> is_member_;
  int along_[axis_count]{};
};

}  // namespace tutti::detail
