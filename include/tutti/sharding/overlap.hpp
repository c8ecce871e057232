#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <tutti/core/config.hpp>
#include <tutti/sharding/boxes.hpp>

namespace tutti::detail {

/// The elements of a tensor of shape `whole` that two pairs both hold, if any. The result's local slices say
/// where they are in the shard of `first`, and its global slices where they are in the shard of `second`.
constexpr std::optional<SlicesPair> overlap_of(const SlicesPair& first, const SlicesPair& second,
                                               const Shape& whole) {
  SlicesPair common;
  for (std::size_t axis = 0; axis < whole.size(); ++axis) {
    const std::int64_t start = std::max(first.global_slices[axis].start, second.global_slices[axis].start);
    const std::int64_t stop =
        std::min({first.global_slices[axis].stop, second.global_slices[axis].stop, whole[axis]});
    if (start >= stop) return std::nullopt;
    const auto within = [&](const SlicesPair& pair) {
      const std::int64_t shift = pair.local_slices[axis].start - pair.global_slices[axis].start;
      return Slice{start + shift, stop + shift};
    };
    common.local_slices.push_back(within(first));
    common.global_slices.push_back(within(second));
  }
  return common;
}

/// A box of a tensor that lies wholly inside or wholly outside each of some other boxes.
struct Cell {
  Slices box;
  std::vector<std::size_t> inside;  ///< the indices of the boxes that contain it, rising
};

/// Cuts what `boxes` cover of a tensor into cells, none of them empty. The boxes have explicit stops.
TUTTI_INLINE std::vector<Cell> cells_of(std::span<const Slices> boxes);

/// Says how much of a tensor these cells cover, unless that is all of it.
TUTTI_INLINE std::string gap_error(std::span<const Cell> cells, const Shape& whole);

/// The pairs of a valid `info`, sorted, joined where they continue each other, and with no empty ones and no
/// open stops, so that two ways to write one shard compare equal.
TUTTI_INLINE std::vector<SlicesPair> canonical_pairs(const ShardedInfo& info);

/// Why these shards do not cover their whole tensor; empty if they do.
TUTTI_INLINE std::string coverage_error(std::span<const ShardedInfo> shards);

}  // namespace tutti::detail

#if TUTTI_DEFINITIONS
#include <tutti/sharding/overlap_impl.hpp>
#endif
