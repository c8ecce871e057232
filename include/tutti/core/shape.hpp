#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include <tutti/core/error.hpp>
#include <tutti/core/inline_vector.hpp>

namespace tutti {

/// The most dimensions that a tensor can have.
inline constexpr std::size_t max_dimensions = 8;

/// The extents of a row-major tensor, outermost first. `Shape{}` is a scalar. It is built from any
/// integers or a range of them, and has `size`, `empty`, `[]`, `push_back`, `begin`, `end` and `==`.
struct Shape : detail::InlineVector<std::int64_t, max_dimensions> {
  using InlineVector::InlineVector;
};

/// The dimension along which a collective joins or cuts. A negative one counts from the end.
struct Dim {
  int index = 0;  ///< 0 is the outermost, and -1 the innermost
};

/// The shape as "[2, 3]".
inline std::string to_string(const Shape& shape) {
  std::string out;
  for (const std::int64_t extent : shape) detail::append(out, {out.empty() ? "" : ", ", extent});
  return detail::text({"[", out, "]"});
}

/// How many elements a tensor of this shape has. A negative extent or an overflow is an ArgumentError.
constexpr std::size_t element_count(const Shape& shape, Site site = Site::current()) {
  std::int64_t count = 1;
  for (const std::int64_t extent : shape) {
    if (extent < 0) detail::refuse("a shape", site, {to_string(shape), " has a negative extent"});
    if ((count | extent) > INT32_MAX && extent != 0 && count > INT64_MAX / extent) {  // seldom divides
      detail::refuse("a shape", site, {to_string(shape), " has more than 2^63 elements"});
    }
    count *= extent;
  }
  return static_cast<std::size_t>(count);
}

namespace detail {

constexpr bool has_dimension(const Shape& shape, int dim) {
  const auto dimensions = static_cast<int>(shape.size());
  return -dimensions <= dim && dim < dimensions;
}

/// `dim`, which the shape must have, counted from the front.
constexpr std::size_t axis_of(const Shape& shape, int dim) {
  return static_cast<std::size_t>(dim < 0 ? dim + static_cast<int>(shape.size()) : dim);
}

}  // namespace detail
}  // namespace tutti
