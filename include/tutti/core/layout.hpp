#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include <tutti/core/buffer.hpp>
#include <tutti/core/shape.hpp>

// What a tensor class tells of its shape and strides, in the spellings that such classes commonly have.
namespace tutti {
namespace detail {

/// In place of a number or a Shape that the class does not state.
struct Unstated {};

template <class T>
concept HasNdimFunction = requires(T& tensor) { +tensor.ndim(); };
template <class T>
concept HasDimFunction = requires(T& tensor) { +tensor.dim(); };
template <class T>
concept HasRankFunction = requires(T& tensor) { +tensor.rank(); };
template <class T>
concept HasNdimMember = requires(T& tensor) { +tensor.ndim; };
template <class T>
concept HasIsContiguous = requires(T& tensor) { bool{tensor.is_contiguous()}; };
template <class T>
concept HasOneStride = requires(T& tensor) { tensor.stride() == 1; };
template <class T>
concept HasStridedMapping = requires(const T& span) { span.mapping().stride(0); };

template <Buffer T>
constexpr auto dimensions_of([[maybe_unused]] T& buffer) {
  if constexpr (HasNdimFunction<T>) {
    return buffer.ndim();
  } else if constexpr (HasDimFunction<T>) {
    return buffer.dim();
  } else if constexpr (HasRankFunction<T>) {
    return buffer.rank();
  } else if constexpr (HasNdimMember<T>) {
    return buffer.ndim;
  } else {
    return Unstated{};
  }
}

/// A generic lambda that reads extents or strides in one spelling, and is callable on the classes that have
/// it.
template <class Read>
concept Spelling = std::copy_constructible<Read>;

template <class Read, class T>
concept ReadsPointer = requires(Read& read, T& tensor) { std::int64_t{read(tensor)[0] > 0}; } &&
                       !requires(Read& read, T& tensor) { read(tensor).size(); };
template <class Read, class T>
concept ReadsList = requires(Read& read, T& tensor) { Shape{read(tensor)}; } &&
                    !requires(Read& read, T& tensor) { read(tensor) + 1; };
template <class Read, class T, class Count>
concept ReadsOneAxis = requires(Read& read, T& tensor, Count& axis) { +read(tensor, axis); };

/// The numbers that the first fitting spelling gives: as a list, a pointer or one for each axis.
template <Buffer T, Object Count, Spelling Read, Spelling... Others>
constexpr auto read_axes([[maybe_unused]] T& buffer, [[maybe_unused]] Count axes, [[maybe_unused]] Read read,
                         Others... others) {
  if constexpr (std::integral<Count> && ReadsPointer<Read, T>) {
    Shape numbers;
    for (Count axis = 0; axis != axes; ++axis) numbers.push_back(read(buffer)[axis]);
    return numbers;
  } else if constexpr (ReadsList<Read, T>) {
    return Shape{read(buffer)};
  } else if constexpr (std::integral<Count> && ReadsOneAxis<Read, T, Count>) {
    Shape numbers;
    for (Count axis = 0; axis != axes; ++axis) numbers.push_back(read(buffer, axis));
    return numbers;
  } else if constexpr (sizeof...(Others) != 0) {
    return read_axes(buffer, axes, others...);
  } else {
    return Unstated{};
  }
}

template <Buffer T>
constexpr auto stated_shape(T& buffer) {
  return read_axes(
      buffer, dimensions_of(buffer),
      []<Buffer B>(B& b) -> decltype(TraitsOf<B>::shape(b)) { return TraitsOf<B>::shape(b); },
      [](Buffer auto& b) -> decltype(b.shape()) { return b.shape(); },
      [](Buffer auto& b) -> decltype(b.sizes()) { return b.sizes(); },
      [](Buffer auto& b) -> decltype((b.shape)) { return b.shape; },
      [](Buffer auto& b, std::integral auto axis) -> decltype(b.extent(axis)) { return b.extent(axis); },
      [](Buffer auto& b, std::integral auto axis) -> decltype(b.shape(axis)) { return b.shape(axis); },
      [](Buffer auto& b, std::integral auto axis) -> decltype(b.size(axis)) { return b.size(axis); },
      [](Buffer auto& b) -> decltype(Shape{b.rows(), b.cols()}) { return {b.rows(), b.cols()}; });
}

template <Buffer T>
constexpr auto stated_strides(T& buffer, std::uint8_t axes) {
  return read_axes(
      buffer, axes, [](Buffer auto& b) -> decltype(b.strides()) { return b.strides(); },
      [](Buffer auto& b) -> decltype((b.strides)) { return b.strides; },
      [](Buffer auto& b, std::integral auto axis) -> decltype(b.stride(axis)) { return b.stride(axis); },
      [](Buffer auto& b, std::integral auto axis) -> decltype(b.strides(axis)) { return b.strides(axis); },
      [](Buffer auto& b) -> decltype(Shape{b.rowStride(), b.colStride()}) {
        return {b.rowStride(), b.colStride()};
      });
}

template <class T>
concept Shaped = std::same_as<decltype(stated_shape(std::declval<T&>())), Shape>;

template <class T>
concept Strided = std::same_as<decltype(stated_strides(std::declval<T&>(), 0)), Shape>;

}  // namespace detail

/// The buffer's shape, from its traits or its members. Without any, it is flat.
template <Buffer T>
constexpr Shape shape_of(T&& buffer) {
  if constexpr (detail::Shaped<T>) {
    return detail::stated_shape(buffer);
  } else {
    return Shape{detail::count_of(buffer)};
  }
}

namespace detail {

/// Whether these strides, in elements, walk `shape` in row-major order without gaps.
constexpr bool is_row_major(const Shape& shape, const Shape& strides) {
  if (element_count(shape) == 0) return true;
  if (strides.size() != shape.size()) return false;
  std::int64_t expected = 1;
  for (std::size_t axis = shape.size(); axis-- > 0; expected *= shape[axis]) {
    if (shape[axis] != 1 && strides[axis] != expected) return false;
  }
  return true;
}

template <Mdspan T>
constexpr bool is_row_major(const T& span) {
  if (span.size() == 0) return true;
  // A layout may also leave room before its first element.
  if (static_cast<std::size_t>(span.mapping().required_span_size()) != span.size()) return false;
  if constexpr (T::rank() == 0) {
    return true;
  } else if constexpr (HasStridedMapping<T>) {
    if (!span.is_strided()) return false;
    std::size_t expected = 1;
    for (std::size_t axis = T::rank(); axis-- > 0; expected *= static_cast<std::size_t>(span.extent(axis))) {
      if (span.extent(axis) != 1 && static_cast<std::size_t>(span.stride(axis)) != expected) return false;
    }
    return true;
  } else {
    return false;
  }
}

/// False if the type exposes strides, and they show gaps or a transposition.
template <Buffer T>
constexpr bool is_contiguous([[maybe_unused]] T& buffer) {
  if constexpr (HasIsContiguous<T>) {
    return buffer.is_contiguous();
  } else if constexpr (PlainMdspan<T>) {
    return is_row_major(buffer);
  } else if constexpr (Strided<T>) {
    static_assert(
        Shaped<T>,
        "tutti: this class has strides but no shape to check them with; add shape to its buffer_traits");
    const Shape shape = shape_of(buffer);
    return is_row_major(shape, stated_strides(buffer, static_cast<std::uint8_t>(shape.size())));
  } else if constexpr (HasOneStride<T>) {
    // One stride is that of a vector's elements, or of a matrix's rows.
    const Shape shape = shape_of(buffer);
    return is_row_major(shape, shape.size() == 2 ? Shape{buffer.stride(), 1} : Shape{buffer.stride()});
  } else {
    return true;
  }
}

inline constexpr const char* strided_buffer =
    "the buffer is strided or transposed; copy it into contiguous memory first";

}  // namespace detail
}  // namespace tutti
