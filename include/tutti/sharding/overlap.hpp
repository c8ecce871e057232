#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <tutti/sharding/boxes.hpp>

namespace tutti::detail {

/// The elements of a tensor of shape `whole` that two pairs both hold, if any. The result's local slices say
/// where they are in the shard of `near`, and its global slices where they are in the shard of `far`.
constexpr std::optional<SlicesPair> overlap_of(const SlicesPair& near, const SlicesPair& far,
                                               const Shape& whole) {
  SlicesPair common;
  for (std::size_t axis = 0; axis < whole.size(); ++axis) {
    const std::int64_t start = std::max(near.global_slices[axis].start, far.global_slices[axis].start);
    const std::int64_t stop =
        std::min({near.global_slices[axis].stop, far.global_slices[axis].stop, whole[axis]});
    if (start >= stop) return std::nullopt;
    const auto within = [&](const SlicesPair& pair) {
      const std::int64_t shift = pair.local_slices[axis].start - pair.global_slices[axis].start;
      return Slice{start + shift, stop + shift};
    };
    common.local_slices.push_back(within(near));
    common.global_slices.push_back(within(far));
  }
  return common;
}

/// Why these shards do not make up their whole tensor, or nothing.
inline std::string flaw_in_cover(std::span<const ShardedInfo> shards) {
  const Shape& whole = shards.front().unsharded_shape;
  std::size_t covered = 0;
  std::vector<Slices> boxes;
  for (const ShardedInfo& shard : shards) {
    for (const SlicesPair& pair : shard.slices_pairs) {
      const Slices box = closed(pair.global_slices, whole);
      bool is_new = true;
      for (const Slices& earlier : boxes) {
        if (earlier != box && overlap_of({earlier, earlier}, {box, box}, whole))
          return text({"the slices ", to_string(earlier), " and ", to_string(box), " overlap in part"});
        is_new = is_new && earlier != box;
      }
      if (!is_new) continue;
      boxes.push_back(box);
      covered += element_count(extents_of(box, whole));
    }
  }
  if (covered == element_count(whole)) return {};
  return text(
      {"the shards cover ", covered, " of the ", element_count(whole), " elements of ", to_string(whole)});
}

}  // namespace tutti::detail
