#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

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

/// The name in safetensors of an element type that has no DType; empty if there is none.
template <Object T>
constexpr std::string_view stored_name_of() {
  if constexpr (std::same_as<T, bool>) return "BOOL";
  if constexpr (std::integral<T> && sizeof(T) == 2) return std::is_signed_v<T> ? "I16" : "U16";
  if constexpr (ComplexFloat<T>) return "C64";
  return {};
}

/// The buffer that a load fills, without its type.
struct LoadBuffer {
  Region region;
  Shape shape;
  std::size_t element_bytes;
  DType dtype;
  std::string_view stored_name{};  ///< it overrides `dtype` unless it is empty
  bool is_raw = false;             ///< it takes any dtype as it is stored
  bool is_contiguous = true;
};

template <Buffer T>
LoadBuffer load_buffer_of(T& buffer) {
  using Element = ElementOf<T>;
  return {.region = region_of(buffer),
          .shape = shape_of(buffer),
          .element_bytes = sizeof(Element),
          .dtype = dtype_v<Element>,
          .stored_name = stored_name_of<Element>(),
          .is_raw = std::same_as<Element, std::byte>,
          .is_contiguous = is_contiguous(buffer)};
}

/// A load of one tensor whose arguments have been checked.
struct LoadRequest {
  std::string_view name;
  const StoredTensor* tensor;
  const ShardedInfo* info;  ///< null for the whole tensor
  std::byte* data;
  const StoredType* type;  ///< the buffer's
};

}  // namespace detail
}  // namespace tutti
