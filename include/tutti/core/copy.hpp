#pragma once

#include <cstddef>
#include <cstring>

namespace tutti::detail {

/// A strided copy: `rows` runs of `width` bytes. Without a source, it writes zeros.
struct Copy {
  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  std::size_t width = 0;
  std::size_t rows = 1;
  std::size_t to_pitch = width;
  std::size_t from_pitch = width;

  [[nodiscard]] bool is_noop() const { return width == 0 || rows == 0 || to == from; }
};

inline void copy_on_host(const Copy& copy) {
  if (copy.is_noop()) return;
  for (std::size_t row = 0; row < copy.rows; ++row) {
    if (copy.from == nullptr) {
      std::memset(copy.to + row * copy.to_pitch, 0, copy.width);
    } else {
      std::memcpy(copy.to + row * copy.to_pitch, copy.from + row * copy.from_pitch, copy.width);
    }
  }
}

}  // namespace tutti::detail
