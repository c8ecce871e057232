#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

#include <tutti/checkpoint/loader.hpp>

// Questions about the values of stored tensors, answered in bounded memory.
namespace tutti::detail {

/// Cuts a tensor into blocks, and stops at the first for which `holds` is false.
inline bool all_blocks(const Shape& shape, const std::function<bool(const ShardedInfo&)>& holds) {
  if (element_count(shape) == 0) return true;
  Shape step = shape;
  std::int64_t room = staging_bytes / 2 / sizeof(double);
  for (std::size_t axis = shape.size(); axis-- > 0; room /= step[axis])
    step[axis] = std::min(shape[axis], room);
  for (Slices box = full_box(shape);;) {
    std::size_t axis = 0;
    for (; axis < shape.size(); ++axis) box[axis].stop = std::min(box[axis].start + step[axis], shape[axis]);
    if (!holds(box_as_shard(box, shape))) return false;
    for (; axis > 0 && box[axis - 1].stop == shape[axis - 1]; --axis) box[axis - 1].start = 0;
    if (axis == 0) return true;
    box[axis - 1].start = box[axis - 1].stop;
  }
}

inline std::string read_block(const StoredTensor& tensor, const ShardedInfo& block, const StoredType& type) {
  std::string bytes(element_count(block.local_shape) * type.bits / 8, '\0');
  const Loader::ProgressCallback no_progress;
  Loader{{}, no_progress, 0}.load(
      {{}, &tensor, &block, {reinterpret_cast<std::byte*>(bytes.data()), bytes.size()}, &type});
  return bytes;
}

/// Floating-point tensors may be equal in different dtypes.
inline bool have_same_values(const StoredTensor& left, const StoredTensor& right) {
  const bool converts = left.type != right.type;
  if (left.shape != right.shape || (converts && !(left.type->is_float() && right.type->is_float())))
    return false;
  if (left.shards[0].file->path == right.shards[0].file->path &&
      left.shards[0].offset == right.shards[0].offset)
    return true;
  const StoredType& type = converts ? *stored_type(DType::float64) : *left.type;
  return all_blocks(left.shape, [&](const ShardedInfo& block) {
    return is_whole_bytes(left, block) && is_whole_bytes(right, block) &&
           read_block(left, block, type) == read_block(right, block, type);
  });
}

inline bool is_all_ones(const StoredTensor& tensor) {
  return tensor.type->is_float() && all_blocks(tensor.shape, [&](const ShardedInfo& block) {
           const std::string values = read_block(tensor, block, *stored_type(DType::float64));
           const double one = 1;
           for (std::size_t at = 0; at < values.size(); at += sizeof one) {
             if (values.compare(at, sizeof one, reinterpret_cast<const char*>(&one), sizeof one) != 0)
               return false;
           }
           return true;
         });
}

}  // namespace tutti::detail
