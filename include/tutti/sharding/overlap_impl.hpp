#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <tutti/sharding/overlap.hpp>

namespace tutti::detail {

/// Cuts `cell` along its next dimension, wherever a box that it is inside starts or stops.
inline void cut_into(std::vector<Cell>& cells, const Cell& cell, std::span<const Slices> boxes) {
  const std::size_t axis = cell.box.size();
  std::vector<std::int64_t> cuts;
  for (const std::size_t index : cell.inside) {
    cuts.push_back(boxes[index][axis].start);
    cuts.push_back(boxes[index][axis].stop);
  }
  std::sort(cuts.begin(), cuts.end());
  cuts.erase(std::unique(cuts.begin(), cuts.end()), cuts.end());

  std::vector<std::vector<std::size_t>> inside(cuts.size());
  for (const std::size_t index : cell.inside) {
    const Slice slice = boxes[index][axis];
    for (auto cut = std::lower_bound(cuts.begin(), cuts.end(), slice.start); *cut < slice.stop; ++cut)
      inside[static_cast<std::size_t>(cut - cuts.begin())].push_back(index);
  }
  for (std::size_t cut = 0; cut < cuts.size(); ++cut) {
    if (inside[cut].empty()) continue;
    cells.push_back({cell.box, std::move(inside[cut])});
    cells.back().box.push_back(Slice{cuts[cut], cuts[cut + 1]});
  }
}

TUTTI_INLINE std::vector<Cell> cells_of(std::span<const Slices> boxes) {
  if (boxes.empty()) return {};
  std::vector<Cell> cells(1);
  for (std::size_t index = 0; index < boxes.size(); ++index) cells[0].inside.push_back(index);
  for (std::size_t axis = 0; axis < boxes[0].size(); ++axis) {
    for (const Cell& cell : std::exchange(cells, {})) cut_into(cells, cell, boxes);
  }
  return cells;
}

TUTTI_INLINE std::string gap_error(std::span<const Cell> cells, const Shape& whole) {
  std::size_t covered = 0;
  for (const Cell& cell : cells) covered += element_count(extents_of(cell.box, whole));
  if (covered == element_count(whole)) return {};
  return text(
      {"the shards cover ", covered, " of the ", element_count(whole), " elements of ", to_string(whole)});
}

/// Extends `first` by `second` if that continues it along one dimension, in the shard and in the whole.
constexpr bool join(SlicesPair& first, const SlicesPair& second) {
  for (std::size_t axis = 0; axis < first.local_slices.size(); ++axis) {
    SlicesPair next = first;
    next.local_slices[axis] = {first.local_slices[axis].stop, second.local_slices[axis].stop};
    next.global_slices[axis] = {first.global_slices[axis].stop, second.global_slices[axis].stop};
    if (next != second) continue;
    first.local_slices[axis].stop = second.local_slices[axis].stop;
    first.global_slices[axis].stop = second.global_slices[axis].stop;
    return true;
  }
  return false;
}

TUTTI_INLINE std::vector<SlicesPair> canonical_pairs(const ShardedInfo& info) {
  const auto starts_before = [](const SlicesPair& left, const SlicesPair& right) {
    std::size_t axis = 0;
    while (axis + 1 < max_dimensions && left.local_slices[axis].start == right.local_slices[axis].start)
      ++axis;
    return left.local_slices[axis].start < right.local_slices[axis].start;
  };
  std::vector<SlicesPair> pairs;
  for (const SlicesPair& given : info.slices_pairs) {
    const SlicesPair pair{with_explicit_stops(given.local_slices, info.local_shape),
                          with_explicit_stops(given.global_slices, info.unsharded_shape)};
    if (element_count(extents_of(pair.local_slices, info.local_shape)) != 0)
      pairs.insert(std::upper_bound(pairs.begin(), pairs.end(), pair, starts_before), pair);
  }
  for (std::size_t count = 0; std::exchange(count, pairs.size()) != pairs.size();) {
    for (auto first = pairs.begin(); first != pairs.end(); ++first) {
      for (auto second = first + 1; second != pairs.end();)
        second = join(*first, *second) ? pairs.erase(second) : second + 1;
    }
  }
  return pairs;
}

TUTTI_INLINE std::string coverage_error(std::span<const ShardedInfo> shards) {
  const Shape& whole = shards.front().unsharded_shape;
  std::vector<Slices> boxes;
  for (const ShardedInfo& shard : shards) {
    for (const SlicesPair& pair : shard.slices_pairs)
      boxes.push_back(with_explicit_stops(pair.global_slices, whole));
  }
  return gap_error(cells_of(boxes), whole);
}

}  // namespace tutti::detail
