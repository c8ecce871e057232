#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <tutti/checkpoint/safetensors.hpp>
#include <tutti/sharding/overlap.hpp>

namespace tutti::detail {

/// A file as it was when its header was read. It is not kept open, as a checkpoint may have thousands.
struct KnownFile {
  std::string path;
  std::uint64_t version = 0;
};

/// One row-major array in a file, and the boxes of the whole tensor that it holds.
struct StoredShard {
  std::shared_ptr<const KnownFile> file;
  std::uint64_t offset = 0;
  Shape shape{};
  std::vector<SlicesPair> pairs{};
};

struct StoredTensor {
  const StoredType* type = nullptr;
  Shape shape{};
  std::vector<StoredShard> shards{};
};

using Catalog = std::map<std::string, StoredTensor, std::less<>>;

/// A file with its header.
struct OpenedFile {
  explicit OpenedFile(const File& file)
      : known{std::make_shared<KnownFile>(KnownFile{file.path(), file.version()})},
        header{read_header(file)} {}

  [[nodiscard]] StoredShard shard(const Header::Tensor& tensor, const SlicesPairs& pairs) const {
    return {known, header.data_start + tensor.begin, tensor.shape, {pairs.begin(), pairs.end()}};
  }

  [[nodiscard]] StoredTensor whole(const Header::Tensor& tensor) const {
    return {tensor.type, tensor.shape, {shard(tensor, whole_as_shard(tensor.shape).slices_pairs)}};
  }

  std::shared_ptr<const KnownFile> known;
  Header header;
};

/// Drops the pairs that are empty or repeat an earlier box, as replicated heads do. The rest must make up
/// the tensor.
inline void settle_shards(const std::string& name, StoredTensor& tensor) {
  std::vector<std::pair<SlicesPair, const KnownFile*>> kept;
  std::size_t covered = 0;
  std::string repeats;
  for (StoredShard& shard : tensor.shards) {
    for (const SlicesPair& pair : std::exchange(shard.pairs, {})) {
      const Slices box = closed(pair.global_slices, tensor.shape);
      std::size_t count = element_count(extents_of(box, tensor.shape));
      for (const auto& [earlier, file] : kept) {
        if (!overlap_of(pair, earlier, tensor.shape)) continue;
        const std::string overlap = text({"the slices ", to_string(box), " of ", in_quotes(shard.file->path),
                                          " overlap those of ", in_quotes(file->path)});
        if (box != closed(earlier.global_slices, tensor.shape))
          throw Failure{ErrorKind::argument, text({"tensor ", excerpt(name), ": ", overlap})};
        repeats = ", and " + overlap;
        count = 0;
      }
      if (count == 0) continue;
      covered += count;
      kept.emplace_back(pair, shard.file.get());
      shard.pairs.push_back(pair);
    }
  }
  if (covered == element_count(tensor.shape)) return;
  throw Failure{
      ErrorKind::argument,
      text({"a shard of tensor ", excerpt(name), " is missing: ", in_quotes(tensor.shards[0].file->path),
            " and the ", tensor.shards.size() - 1, " beside it hold ", covered, " of the ",
            element_count(tensor.shape), " elements of ", to_string(tensor.shape), repeats})};
}

}  // namespace tutti::detail
