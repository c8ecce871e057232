#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include <tutti/sharding/overlap.hpp>

namespace tutti::detail {

TUTTI_INLINE std::string coverage_error(std::span<const ShardedInfo> shards) {
  const Shape& whole = shards.front().unsharded_shape;
  std::size_t covered = 0;
  std::vector<Slices> boxes;
  for (const ShardedInfo& shard : shards) {
    for (const SlicesPair& pair : shard.slices_pairs) {
      const Slices box = with_explicit_stops(pair.global_slices, whole);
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
