#pragma once

#include <concepts>
#include <cstddef>
#include <type_traits>

#include <tutti/core/buffer.hpp>
#include <tutti/core/layout.hpp>
#include <tutti/core/shape.hpp>

namespace tutti {

/// Borrowed contiguous elements with a shape. It remembers which memory they are in.
template <detail::Object T, Memory memory = Memory::unknown>
class View {
 public:
  constexpr View() = default;
  constexpr View(T* data, const Shape& shape, Site site = Site::current())
      : data_{data}, size_{element_count(shape, site)}, shape_{shape} {}

  /// The first element.
  [[nodiscard]] constexpr T* data() const { return data_; }
  /// The number of elements.
  [[nodiscard]] constexpr std::size_t size() const { return size_; }
  /// Whether it has no elements.
  [[nodiscard]] constexpr bool empty() const { return size_ == 0; }
  /// The extents, outermost first.
  [[nodiscard]] constexpr const Shape& shape() const { return shape_; }
  /// The elements in row-major order. The host cannot read through these in device memory.
  [[nodiscard]] constexpr T* begin() const { return data_; }
  [[nodiscard]] constexpr T* end() const { return data_ + size_; }

  /// The element at a flat index. The host cannot index device memory.
  constexpr T& operator[](std::integral auto index) const
    requires(memory != Memory::device)
  {
    return data_[index];
  }

  /// `count` elements from `offset` on, as a flat view.
  [[nodiscard]] constexpr View subview(std::size_t offset, std::size_t count,
                                       Site site = Site::current()) const {
    if (offset > size_ || count > size_ - offset) {
      detail::refuse("subview", site, {count, " elements from offset ", offset, " do not fit in ", size_});
    }
    return {data_ + offset, Shape{count}};
  }

 private:
  T* data_ = nullptr;
  std::size_t size_ = 0;
  Shape shape_{0};
};

namespace detail {

/// The traits of tutti's own buffers, whose type states their memory.
template <Memory where, bool outlived>
struct OwnBufferTraits {
  static constexpr Memory memory = where;
  static constexpr bool borrowed = outlived;
  static constexpr auto* data(HasDataAndSize auto& buffer) { return buffer.data(); }
  static constexpr std::size_t size(const HasDataAndSize auto& buffer) { return buffer.size(); }
};

constexpr void expect_view_of(std::size_t count, const Shape& shape, const Site& site) {
  if (element_count(shape, site) != count) {
    refuse(
        "view", site,
        {"shape ", to_string(shape), " has ", element_count(shape), " elements, but the buffer has ", count});
  }
}

}  // namespace detail

template <detail::Object T, Memory memory>
struct buffer_traits<View<T, memory>> : detail::OwnBufferTraits<memory, true> {};

/// The buffer's elements under a shape, which must have as many.
template <Buffer T>
  requires detail::BorrowedBuffer<T> && (!detail::RunTimeTyped<T>)
constexpr auto view(T&& buffer, const Shape& shape, Site site = Site::current()) {
  if (!detail::is_contiguous(buffer)) detail::refuse("view", site, {detail::strided_buffer});
  detail::expect_view_of(detail::count_of(buffer), shape, site);
  return View<detail::AccessOf<T>, detail::memory_of<T>()>{detail::data_of(buffer), shape};
}

/// The buffer's elements under the shape that it has.
template <Buffer T>
  requires detail::BorrowedBuffer<T> && (!detail::RunTimeTyped<T>)
constexpr auto view(T&& buffer, Site site = Site::current()) {
  return view(buffer, shape_of(buffer), site);
}

/// The elements at a raw pointer, under a shape or a count.
template <detail::Object T>
  requires(!detail::RunTimeTyped<T*>)
constexpr View<T> view(T* const& data, const Shape& shape, Site site = Site::current()) {
  return {data, shape, site};
}

/// The same at one of Thrust's pointers, whose type tells the memory.
template <detail::FancyPointer Pointer>
  requires std::is_trivially_destructible_v<Pointer> && (!Buffer<Pointer>)
constexpr auto view(const Pointer& data, const Shape& shape, Site site = Site::current()) {
  constexpr Memory memory = detail::DevicePointer<Pointer> ? Memory::device : Memory::unknown;
  return View<std::remove_pointer_t<decltype(data.get())>, memory>{data.get(), shape, site};
}

}  // namespace tutti
