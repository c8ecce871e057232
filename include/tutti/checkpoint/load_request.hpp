#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string_view>

#include <tutti/checkpoint/stored_tensor.hpp>
#include <tutti/core/layout.hpp>
#include <tutti/core/region.hpp>
#include <tutti/sharding/split_config.hpp>

namespace tutti {

/// How far one call of `Checkpoint::load` has come. The bytes are those of this rank's slices, as stored.
struct LoadProgress {
  std::string_view tensor;        ///< the name of the one being read
  std::uint64_t bytes_done = 0;   ///< of all tensors of the call
  std::uint64_t bytes_total = 0;  ///< what `bytes_done` ends at
};

namespace detail {

/// The buffer that a load fills, without its type.
struct LoadBuffer {
  Region region;
  Shape shape;
  std::size_t element_bytes;
  DType dtype;
  StoredAs stored;
  bool is_contiguous = true;
};

template <Buffer T>
LoadBuffer load_buffer_of(T& buffer) {
  using Element = ElementOf<T>;
  return {.region = region_of(buffer),
          .shape = shape_of(buffer),
          .element_bytes = sizeof(Element),
          .dtype = dtype_v<Element>,
          .stored = stored_as<Element>(),
          .is_contiguous = is_contiguous(buffer)};
}

/// A load of one tensor whose arguments have been checked.
struct LoadRequest {
  std::string_view name;
  const StoredTensor* tensor;
  const ShardedInfo* info;  ///< null for the whole tensor
  Region region;
  const StoredType* type;                           ///< the buffer's
  std::unique_ptr<const ShardedInfo> owned_info{};  ///< where `info` is not the caller's own
};

}  // namespace detail
}  // namespace tutti
