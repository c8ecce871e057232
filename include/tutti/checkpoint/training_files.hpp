#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <tutti/checkpoint/folder.hpp>
#include <tutti/checkpoint/safetensors.hpp>
#include <tutti/parameters/shares.hpp>

// What a checkpoint holds besides the weights. It is in a folder within the model's, so that one rename
// replaces all. No parameter's folder has a dot in its name. docs/checkpoints.md describes the files.
namespace tutti::detail::training {

inline constexpr std::string_view folder_name = "training.tutti";
inline constexpr std::string_view metadata_file = "metadata.safetensors";
inline constexpr std::string_view random_file = "random.safetensors";
inline constexpr std::string_view optimizer_prefix = "optimizer-";
inline constexpr const char* mesh_key = "mesh";

inline std::string path_of(std::string_view file) { return text({folder_name, "/", file}); }
inline std::string optimizer_file(std::size_t rank) { return text({optimizer_prefix, rank, ".safetensors"}); }
inline std::string random_tensor(std::size_t rank) { return text({"rank-", rank}); }

inline bool is_optimizer_file(const fs::path& path) {
  return path.filename().native().starts_with(optimizer_prefix) && path.extension() == ".safetensors";
}

/// Whether a save writes a file of this name there.
inline bool is_own_file(const fs::path& model, const fs::path& path) {
  return path.parent_path() == model / folder_name &&
         (path.filename() == metadata_file || path.filename() == random_file || is_optimizer_file(path));
}

inline std::vector<fs::path> files_in(const fs::path& model) {
  std::vector<fs::path> files = entries_of(model / folder_name);
  std::erase_if(files, [&](const fs::path& path) { return !is_own_file(model, path); });
  return files;
}

/// A box of a whole tensor, whose elements are consecutive in the arrays of sharded state.
struct FlatBox {
  Slices box;
  std::size_t offset;
  std::size_t count;
};

/// A share as the fewest boxes: at most two for each dimension.
inline std::vector<FlatBox> boxes_of(const Share& share) {
  const Shape extents = extents_of(share.box, share.unsharded_shape);
  std::vector<FlatBox> boxes;
  for (std::int64_t index = share.begin; index < share.end;) {
    Slices box = share.box;
    auto stride = static_cast<std::int64_t>(element_count(extents));
    std::int64_t taken = 0;  // along the outermost dimension of which the share has a whole step from here
    for (std::size_t axis = 0; axis < extents.size() && taken == 0; ++axis) {
      stride /= extents[axis];
      const std::int64_t place = index / stride % extents[axis];
      if (index % stride == 0) taken = std::min((share.end - index) / stride, extents[axis] - place);
      box[axis].start += place;
      box[axis].stop = box[axis].start + std::max<std::int64_t>(taken, 1);
    }
    const std::size_t count = element_count(extents_of(box, share.unsharded_shape));
    boxes.push_back({box, share.offset + static_cast<std::size_t>(index - share.begin), count});
    index += static_cast<std::int64_t>(count);
  }
  return boxes;
}

/// Reads like "exp_avg/mlp.weight/[8, 0]", which ends in the box's first element.
inline std::string tensor_name(std::string_view state, std::string_view parameter, const Slices& box) {
  Shape start;
  for (const Slice& slice : box) start.push_back(slice.start);
  return text({state, "/", parameter, "/", to_string(start)});
}

}  // namespace tutti::detail::training
