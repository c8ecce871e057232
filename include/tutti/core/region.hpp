#pragma once

#include <cstddef>
#include <cstdint>

#include <tutti/core/buffer.hpp>
#include <tutti/core/config.hpp>

namespace tutti::detail {

/// A buffer without its type. If it holds a part for each rank, and the call is along an inner dimension, the
/// parts interleave: it has `rows` rows, each with a piece of every part in rank order.
struct Region {
  std::byte* data = nullptr;
  std::size_t bytes = 0;
  std::size_t rows = 1;

  [[nodiscard]] TUTTI_FORCE_INLINE bool overlaps(const Region& other) const {
    return bytes != 0 && other.bytes != 0 && first() < other.last() && other.first() < last();
  }
  [[nodiscard]] bool contains(const Region& other) const {
    return first() <= other.first() && other.last() <= last();
  }
  [[nodiscard]] std::uintptr_t first() const { return reinterpret_cast<std::uintptr_t>(data); }
  [[nodiscard]] std::uintptr_t last() const { return first() + bytes; }
};

/// It drops const: the concepts have already ensured that only writable buffers are written.
template <Buffer T>
Region region_of(T& buffer) {
  static_assert(!RunTimeTyped<T>, "tutti: this call needs the element type; give it tutti::view<T>(tensor)");
  return {static_cast<std::byte*>(const_cast<void*>(static_cast<const void*>(data_of(buffer)))),
          count_of(buffer) * sizeof(ElementOf<T>)};
}

}  // namespace tutti::detail
