#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include <tutti/core/dtype.hpp>
#include <tutti/core/shape.hpp>

namespace tutti {

/// The most entries of a dictionary that is broadcast.
inline constexpr std::size_t max_dict_entries = 65'536;
/// The most bytes in all of its tensors.
inline constexpr std::size_t max_dict_tensor_bytes = std::size_t{1} << 40;

namespace detail {

/// One entry of a dictionary's manifest, which is broadcast before its tensors: an encoded value, or a
/// tensor's dtype and shape.
struct ManifestEntry {
  std::string name{};
  std::string value_type{};  ///< empty for a tensor
  std::string value{};
  DType dtype = DType::opaque;
  std::uint64_t element_bytes = 1;
  Shape shape{0};

  [[nodiscard]] bool is_tensor() const { return value_type.empty(); }

  /// The bytes of its tensor, or more than `max_dict_tensor_bytes` if the shape is too large or negative.
  [[nodiscard]] std::size_t tensor_bytes() const {
    constexpr std::size_t too_many = max_dict_tensor_bytes + 1;
    std::size_t bytes = element_bytes;
    bool empty = false;
    for (const std::int64_t extent : shape) {
      empty = empty || extent == 0;
      if (extent < 0 || (extent > 0 && bytes > max_dict_tensor_bytes / static_cast<std::size_t>(extent)))
        return too_many;
      if (extent > 0) bytes *= static_cast<std::size_t>(extent);
    }
    return empty ? 0 : bytes;
  }
};

}  // namespace detail
}  // namespace tutti
