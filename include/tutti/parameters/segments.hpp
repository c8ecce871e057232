#pragma once

#include <vector>

#include <tutti/parameters/parameter_set.hpp>
#include <tutti/parameters/placement.hpp>
#include <tutti/sharding/overlap.hpp>

namespace tutti::detail {

/// A box of this rank's shard whose elements all have their copies on the same ranks. A parameter's segments
/// make up its shard without the padding.
template <Backend B>
struct Segment {
  const ParameterState<B>* parameter;
  const Placement* placement;
  SlicesPair pair;                       ///< with explicit stops
  const SharedBox<B>* shared = nullptr;  ///< null unless other ranks of the shard group hold it too

  /// How many ranks of the world hold it.
  [[nodiscard]] int copies() const {
    return placement->copies() * (shared != nullptr ? shared->holders->size() : 1);
  }
};

template <Backend B>
void add_segments(std::vector<Segment<B>>& segments, const ParameterState<B>& parameter,
                  const Placement& placement) {
  const std::vector<SlicesPair> pairs = canonical_pairs(parameter.sharding ? ShardedInfo{*parameter.sharding}
                                                                           : whole_as_shard(parameter.shape));
  std::vector<Slices> boxes;
  for (const SlicesPair& pair : pairs) boxes.push_back(pair.global_slices);
  for (const SharedBox<B>& shared : parameter.peers.shared_boxes) {
    segments.push_back({&parameter, &placement, shared.pair, &shared});
    boxes.push_back(shared.pair.global_slices);
  }
  for (const Cell& cell : cells_of(boxes)) {
    if (cell.inside.size() != 1) continue;
    segments.push_back(
        {&parameter, &placement,
         *overlap_of(pairs[cell.inside[0]], {cell.box, cell.box}, parameter.unsharded_shape())});
  }
}

}  // namespace tutti::detail
