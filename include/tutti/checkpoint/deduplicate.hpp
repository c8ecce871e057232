#pragma once

#include <cstddef>
#include <string>
#include <utility>
#include <vector>

#include <tutti/checkpoint/errors.hpp>
#include <tutti/checkpoint/stored_tensor.hpp>
#include <tutti/sharding/overlap.hpp>

namespace tutti::detail {

/// Drops the pairs that are empty or repeat an earlier box, as replicated heads do. The rest must make up
/// the tensor.
inline void deduplicate_shards(const std::string& name, StoredTensor& tensor) {
  std::vector<std::pair<SlicesPair, const FileVersion*>> kept;
  std::size_t covered = 0;
  std::string repeats;
  for (StoredShard& shard : tensor.shards) {
    std::vector<SlicesPair> own;
    for (const SlicesPair& pair : shard.pairs) {
      const Slices box = with_explicit_stops(pair.global_slices, tensor.shape);
      std::size_t count = element_count(extents_of(box, tensor.shape));
      for (const auto& [earlier, file] : kept) {
        if (!overlap_of(pair, earlier, tensor.shape)) continue;
        const std::string overlap = text({"the slices ", to_string(box), " of ", in_quotes(shard.file->path),
                                          " overlap those of ", in_quotes(file->path)});
        if (box != with_explicit_stops(earlier.global_slices, tensor.shape))
          throw Failure{ErrorKind::argument, text({"tensor ", excerpt(name), ": ", overlap})};
        repeats = ", and " + overlap;
        count = 0;
      }
      if (count == 0) continue;
      covered += count;
      kept.emplace_back(pair, shard.file.get());
      own.push_back(pair);
    }
    shard.pairs = StoredPairs{own};
  }
  if (covered == element_count(tensor.shape)) return;
  throw Failure{
      ErrorKind::argument,
      text({"a shard of tensor ", excerpt(name), " is missing: ", in_quotes(tensor.shards[0].file->path),
            " and the ", tensor.shards.size() - 1, " beside it hold ", covered, " of the ",
            element_count(tensor.shape), " elements of ", to_string(tensor.shape), repeats})};
}

}  // namespace tutti::detail
