#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include <tutti/memory/elementwise.hpp>
#include <tutti/sharding/slice.hpp>

namespace tutti::detail {

/// A box of a row-major tensor, as a kernel finds its elements. An element's *index* counts within the box,
/// and its *position* within the tensor.
struct StridedBox {
  StridedBox() = default;

  /// `length` consecutive elements.
  explicit StridedBox(std::int64_t length) : count{length}, width{length} {}

  StridedBox(const Slices& box, const Shape& shape) : count{1} {
    std::int64_t stride = 1;
    for (std::size_t axis = shape.size(); axis-- > 0; stride *= shape[axis]) {
      const std::int64_t length = box[axis].length(shape[axis]);
      count *= length;
      first_position += box[axis].start * stride;
      if (depth == 0 && width == stride) {
        width *= length;
      } else if (length != 1) {
        loops[depth++] = {length, stride};
      }
    }
  }

  [[nodiscard]] bool is_contiguous() const { return depth == 0; }

  /// Calls `visit(index, position, length)` for runs of consecutive elements that make up [begin, end).
  template <std::invocable<std::int64_t, std::int64_t, std::int64_t> Visit>
  TUTTI_HOST_DEVICE void for_each_run(std::int64_t begin, std::int64_t end, const Visit& visit) const {
    for (std::int64_t index = begin; index < end;) {
      const std::int64_t column = index % width;
      std::int64_t position = first_position + column;
      for (std::int64_t level = 0, rest = index / width; level < depth; rest /= loops[level++].count)
        position += rest % loops[level].count * loops[level].stride;
      const std::int64_t length = least_of(least_of(width - column, end - index), elements_per_run);
      visit(index, position, length);
      index += length;
    }
  }

  struct Loop {
    std::int64_t count, stride;
  };

  std::int64_t count = 0;
  std::int64_t first_position = 0;
  std::int64_t width = 1;  ///< of its stretches of consecutive elements
  std::int64_t depth = 0;
  Loop loops[max_dimensions - 1]{};  ///< over those, from the innermost
};

}  // namespace tutti::detail
