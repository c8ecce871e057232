#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <type_traits>
#include <utility>

#include <tutti/core/dtype.hpp>
#include <tutti/core/shape.hpp>

namespace tutti {

/// Where a buffer's elements are, as far as its type tells.
enum class Memory : std::uint8_t { unknown, host, device };

namespace detail {

template <class Pointer>
concept RawPointer = std::is_pointer_v<Pointer>;

/// Thrust's pointers, which wrap a raw one.
template <class Pointer>
concept FancyPointer = requires(Pointer pointer) {
  { pointer.get() } -> RawPointer;
};

template <class Pointer>
concept AnyPointer = RawPointer<Pointer> || FancyPointer<Pointer>;

template <class T>
concept HasDataAndSize = requires(T& buffer) {
  { std::data(buffer) } -> AnyPointer;
  { std::size(buffer) } -> std::convertible_to<std::size_t>;
};

template <class T>
concept StandardAllocated = std::same_as<typename T::allocator_type, std::allocator<typename T::value_type>>;

/// A class with const elements might also hold them itself, so it must be a known kind of view.
template <class T>
concept KnownView = NonOwning<T> && (std::ranges::enable_borrowed_range<T> || requires(const T& span) { span.subspan(0); } ||
                                       requires(const T& view) { *view.data() = *view.data(); });

/// A pointer that yields a proxy, not a reference, points where the host cannot read.
template <class Pointer>
concept DevicePointer = FancyPointer<Pointer> && !std::is_reference_v<decltype(*std::declval<Pointer>())>;

template <class T>
concept TupleLike = requires { std::tuple_size<T>::value; };

template <HasDataAndSize T>
consteval Memory apparent_memory() {
  if (DevicePointer<decltype(std::data(std::declval<T&>()))>) return Memory::device;
  constexpr bool is_array = std::is_array_v<T> || TupleLike<T>;
  return is_array || StandardAllocated<T> ? Memory::host : Memory::unknown;
}

/// The standard's `mdspan`, or a library's. It is known by its members, so that nobody pays for its header.
template <class T>
concept Mdspan = !HasDataAndSize<T> && requires(T& span) {
  span.data_handle();
  span.accessor();
  span.mapping().required_span_size();
};

/// The accessor that the same library's `mdspan` has by default.
template <template <class...> class Span, Object T, Object Extents, Object... Policies>
typename Span<T, Extents>::accessor_type default_accessor_of(const Span<T, Extents, Policies...>&);

/// One whose elements are simply those at its pointer. An accessor says so by converting to the default one.
template <class T>
concept PlainMdspan =
    Mdspan<T> && std::same_as<typename T::reference, typename T::element_type&> &&
    std::convertible_to<typename T::data_handle_type, typename T::element_type*> &&
    std::convertible_to<typename T::accessor_type, decltype(detail::default_accessor_of(std::declval<T&>()))>;

/// The element of a tensor whose dtype is known only at run time. It passes the checks at compile time, and
/// memory/untyped_tensor.hpp makes them at run time.
enum class Untyped : unsigned char {};

}  // namespace detail

template <>
struct dtype_traits<detail::Untyped> {
  static constexpr DType value = DType::uint8;
};

/// Specialise this to make any class a buffer, or to state where its memory is. It needs static
/// `data(buffer)` and `size(buffer)`. It may add `shape(buffer)`, a `Memory memory`, and `bool borrowed`
/// if the elements outlive the object.
template <detail::Object T>
struct buffer_traits {};

template <detail::Object T>
  requires detail::HasDataAndSize<T>
struct buffer_traits<T> {
  static constexpr Memory memory = detail::apparent_memory<T>();
  static constexpr bool borrowed = detail::KnownView<T>;

  template <detail::HasDataAndSize Self>
  static constexpr auto* data(Self& buffer) {
    if constexpr (detail::FancyPointer<decltype(std::data(buffer))>) {
      return std::data(buffer).get();
    } else {
      return std::data(buffer);
    }
  }

  template <detail::HasDataAndSize Self>
  static constexpr std::size_t size(Self& buffer) {
    return static_cast<std::size_t>(std::size(buffer));
  }
};

template <detail::Object T>
  requires detail::PlainMdspan<T>
struct buffer_traits<T> {
  static constexpr bool borrowed = true;

  static constexpr typename T::element_type* data(const T& span) { return span.data_handle(); }
  static constexpr std::size_t size(const T& span) { return static_cast<std::size_t>(span.size()); }
  static constexpr Shape shape(const T& span) {
    Shape extents;
    for (std::size_t axis = 0; axis != T::rank(); ++axis) extents.push_back(span.extent(axis));
    return extents;
  }
};

/// Contiguous elements: anything with `data()` and `size()`, an `mdspan`, or a class with `buffer_traits`.
template <class T>
concept Buffer = requires(std::remove_reference_t<T>& buffer) {
  { buffer_traits<std::remove_cvref_t<T>>::data(buffer) } -> detail::RawPointer;
  { buffer_traits<std::remove_cvref_t<T>>::size(buffer) } -> std::convertible_to<std::size_t>;
  requires std::is_object_v<
      std::remove_pointer_t<decltype(buffer_traits<std::remove_cvref_t<T>>::data(buffer))>>;
};

namespace detail {

template <Buffer T>
using TraitsOf = buffer_traits<std::remove_cvref_t<T>>;

template <Buffer T>
constexpr auto* data_of(T& buffer) {
  return TraitsOf<T>::data(buffer);
}

template <Buffer T>
constexpr std::size_t count_of(T& buffer) {
  return static_cast<std::size_t>(TraitsOf<T>::size(buffer));
}

/// The element type, const if the buffer cannot be written.
template <Buffer T>
using AccessOf =
    std::remove_pointer_t<decltype(TraitsOf<T>::data(std::declval<std::remove_reference_t<T>&>()))>;

template <class T>
concept StatesMemory = requires { TraitsOf<T>::memory; };

template <Buffer T>
consteval Memory memory_of() {
  if constexpr (StatesMemory<T>) return TraitsOf<T>::memory;
  return Memory::unknown;
}

/// Its elements are still there when the expression that named it has ended.
template <class T>
concept BorrowedBuffer = std::is_lvalue_reference_v<T> || requires { requires TraitsOf<T>::borrowed; };

template <class T>
concept RunTimeTyped = Buffer<T> && std::same_as<std::remove_cv_t<AccessOf<T>>, Untyped>;

}  // namespace detail

/// A buffer's element type, without const.
template <Buffer T>
using ElementOf = std::remove_cv_t<detail::AccessOf<T>>;

/// A buffer whose elements are not const.
template <class T>
concept Writable = Buffer<T> && !std::is_const_v<detail::AccessOf<T>>;

/// Buffers of one element type, or of two names for one dtype, like `long` and `long long`. A dtype that is
/// known only at run time is compared then.
template <class A, class B>
concept SameElement =
    std::same_as<ElementOf<A>, ElementOf<B>> || detail::RunTimeTyped<A> || detail::RunTimeTyped<B> ||
    (Reducible<ElementOf<A>> && dtype_v<ElementOf<A>> == dtype_v<ElementOf<B>> &&
     sizeof(ElementOf<A>) == sizeof(ElementOf<B>));

}  // namespace tutti
