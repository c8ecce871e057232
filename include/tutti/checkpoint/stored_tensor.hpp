#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include <tutti/sharding/slice.hpp>

namespace tutti::detail {

struct StoredType;

/// A file as it was when its header was read. It is not kept open, as a checkpoint may have thousands.
struct FileVersion {
  std::string path;
  std::uint64_t stamp = 0;  ///< from `File::stamp`
};

/// One row-major array in a file, and the boxes of the whole tensor that it holds.
struct StoredShard {
  std::shared_ptr<const FileVersion> file;
  std::uint64_t offset = 0;  ///< of its first byte in the file
  Shape shape{};
  std::vector<SlicesPair> pairs{};
  std::size_t writer = 0;  ///< in a save's plan, the rank that writes it
};

struct StoredTensor {
  const StoredType* type = nullptr;
  Shape shape{};
  std::vector<StoredShard> shards{};
};

/// A checkpoint's tensors by name.
using Catalog = std::map<std::string, StoredTensor, std::less<>>;

}  // namespace tutti::detail
