#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

#include <tutti/core/floats.hpp>
#include <tutti/core/holds_address.hpp>

// Declared here so that CUDA's element types work on every back end, with or without CUDA's headers.
// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
struct __half;
struct __half2;
struct __nv_bfloat16;
struct __nv_bfloat162;
struct __nv_fp8_e4m3;
struct __nv_fp8_e5m2;
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

namespace tutti {

/// The element types that can be reduced: NCCL's. Anything else travels as `opaque` bytes.
enum class DType : std::uint8_t {
  int8,
  uint8,
  int32,
  uint32,
  int64,
  uint64,
  float16,
  float32,
  float64,
  bfloat16,
  float8_e4m3,
  float8_e5m2,
  opaque,
};

/// The dtype's name, as messages print it.
constexpr const char* name_of(DType dtype) {
  constexpr const char* names[] = {"int8",        "uint8",       "int32",   "uint32",  "int64",
                                   "uint64",      "float16",     "float32", "float64", "bfloat16",
                                   "float8_e4m3", "float8_e5m2", "bytes"};
  return names[static_cast<std::size_t>(dtype)];
}

namespace detail {
inline constexpr std::uint8_t dtype_sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1, 1};
}

/// The bytes in one value of the dtype.
constexpr std::size_t size_of(DType dtype) { return detail::dtype_sizes[static_cast<std::size_t>(dtype)]; }

namespace detail {

constexpr bool is_float8(DType dtype) { return dtype == DType::float8_e4m3 || dtype == DType::float8_e5m2; }

template <class T, class... Choices>
concept OneOf = (std::same_as<T, Choices> || ...);

template <Object T>
consteval DType builtin_dtype() {
  if constexpr (std::integral<T> && !std::same_as<T, bool>) {
    constexpr bool is_signed = std::is_signed_v<T>;
    if (sizeof(T) == 1) return is_signed ? DType::int8 : DType::uint8;
    if (sizeof(T) == 4) return is_signed ? DType::int32 : DType::uint32;
    if (sizeof(T) == 8) return is_signed ? DType::int64 : DType::uint64;
  }
  if (std::same_as<T, float>) return DType::float32;
  if (std::same_as<T, double>) return DType::float64;
  if (OneOf<T, float16, __half>) return DType::float16;
  if (OneOf<T, bfloat16, __nv_bfloat16>) return DType::bfloat16;
  if (OneOf<T, float8_e4m3, __nv_fp8_e4m3>) return DType::float8_e4m3;
  if (OneOf<T, float8_e5m2, __nv_fp8_e5m2>) return DType::float8_e5m2;
  return DType::opaque;
}

}  // namespace detail

/// Specialise this to register an element type that consists of one or more values of a dtype. For one that
/// only checkpoints know, add `static constexpr const char* stored_dtype`, like "F8_E8M0" or "F4".
template <detail::Object T>
struct dtype_traits {
  /// The dtype of the values that a `T` consists of; `opaque` if it has none.
  static constexpr DType value = detail::builtin_dtype<T>();
};

/// The dtype of `T`; `opaque` if it has none.
template <detail::Object T>
inline constexpr DType dtype_v = dtype_traits<std::remove_cv_t<T>>::value;

/// An element type that has a dtype, and so can be reduced.
template <class T>
concept Reducible = dtype_v<T> != DType::opaque && sizeof(T) % size_of(dtype_v<T>) == 0;

namespace detail {

/// What a checkpoint calls elements that have no DType.
struct StoredAs {
  const char* declared = nullptr;     ///< the name in safetensors that their type implies, if any
  bool is_byte = false;               ///< they take any dtype as it is stored
  mutable std::string_view loaded{};  ///< the dtype of the tensor that a parameter was last loaded from
};

template <class T>
concept ComplexFloat = requires(const T number) {
  { number.imag() } -> std::same_as<float>;
};

template <Object Element>
constexpr StoredAs stored_as() {
  using T = std::remove_cv_t<Element>;
  if constexpr (requires { dtype_traits<T>::stored_dtype; }) return {dtype_traits<T>::stored_dtype};
  if constexpr (std::same_as<T, bool>) return {"BOOL"};
  if constexpr (std::integral<T> && sizeof(T) == 2) return {std::is_signed_v<T> ? "I16" : "U16"};
  if constexpr (ComplexFloat<T>) return {"C64"};
  return {.is_byte = std::same_as<T, std::byte>};
}

}  // namespace detail

/// An element type that can travel between ranks as its bytes: trivially copyable, and holding no pointer.
template <class T>
concept Transferable = Reducible<T> || detail::OneOf<std::remove_cv_t<T>, __half2, __nv_bfloat162> ||
                       (std::is_trivially_copyable_v<T> && !detail::holds_address_v<T>);

}  // namespace tutti
