#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include <tutti/sharding/slice.hpp>

namespace tutti {

/// Text by key, as the header of a safetensors file holds it.
using Metadata = std::map<std::string, std::string>;

namespace detail {

struct StoredType;

/// A file as it was when its header was read. It is not kept open, as a checkpoint may have thousands.
struct FileVersion {
  std::string path;
  std::uint64_t stamp = 0;  ///< from `File::stamp`
  Metadata metadata{};      ///< if it holds whole tensors
};

/// A shard's slice pairs. A pair is large, and most shards are whole tensors, so those share theirs.
class StoredPairs {
 public:
  StoredPairs() = default;
  explicit StoredPairs(std::span<const SlicesPair> pairs) {
    if (pairs.size() == 1 && pairs[0] == whole_pair(pairs[0].local_slices.size())) {
      whole_ = &whole_pair(pairs[0].local_slices.size());
    } else {
      own_.assign(pairs.begin(), pairs.end());
    }
  }

  [[nodiscard]] const SlicesPair* begin() const { return whole_ != nullptr ? whole_ : own_.data(); }
  [[nodiscard]] const SlicesPair* end() const { return begin() + (whole_ != nullptr ? 1 : own_.size()); }
  [[nodiscard]] bool empty() const { return begin() == end(); }

 private:
  static const SlicesPair& whole_pair(std::size_t dimensions) {
    static const auto all = [] {
      std::array<SlicesPair, max_dimensions + 1> pairs{};
      for (std::size_t count = 0; count < pairs.size(); ++count)
        pairs[count].local_slices.count = pairs[count].global_slices.count = count;
      return pairs;
    }();
    return all[dimensions];
  }

  const SlicesPair* whole_ = nullptr;
  std::vector<SlicesPair> own_;
};

/// One row-major array in a file, and the boxes of the whole tensor that it holds.
struct StoredShard {
  std::shared_ptr<const FileVersion> file;
  std::uint64_t offset = 0;  ///< of its first byte in the file
  Shape shape{};
  StoredPairs pairs{};
  std::size_t writer = 0;  ///< in a save's plan, the rank that writes it
};

struct StoredTensor {
  const StoredType* type = nullptr;
  Shape shape{};
  std::vector<StoredShard> shards{};
  /// Of tensors that shared memory, safetensors' writers keep one. The others, its twins, have its name here.
  std::string kept_name{};

  [[nodiscard]] bool is_twin() const { return !kept_name.empty(); }
};

/// A checkpoint's tensors by name.
using Catalog = std::map<std::string, StoredTensor, std::less<>>;

/// All that opening a checkpoint finds.
struct CheckpointContents {
  Catalog catalog{};
  Metadata metadata{};
  std::vector<FileVersion> training_files{};  ///< whose headers only a resume reads
  std::string obstacle_to_resume{};
};

}  // namespace detail
}  // namespace tutti
