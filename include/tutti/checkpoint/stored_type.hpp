#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <span>
#include <string_view>

#include <tutti/core/dtype.hpp>

// The dtypes of the safetensors format, and conversions between the floating-point ones.
namespace tutti::detail {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

/// The 8-bit floats that have no infinity, and their only NaN in the place of negative zero.
template <int mantissa_bits, int bias>
struct Float8Fnuz {
  explicit operator float() const {
    if (bits == 0x80) return std::numeric_limits<float>::quiet_NaN();
    const int exponent = (bits & 0x7F) >> mantissa_bits;
    const int significand = (bits & ((1 << mantissa_bits) - 1)) | (exponent == 0 ? 0 : 1 << mantissa_bits);
    return std::ldexp(static_cast<float>(bits > 0x80 ? -significand : significand),
                      std::max(exponent, 1) - bias - mantissa_bits);
  }
  std::uint8_t bits;
};

/// An exponent alone: the scale of a block of microscaled values.
struct Float8E8m0 {
  explicit operator float() const {
    return bits == 0xFF ? std::numeric_limits<float>::quiet_NaN() : std::ldexp(1.0F, bits - 127);
  }
  std::uint8_t bits;
};

template <Transferable From, Transferable To>
void convert_values(const std::byte* from, std::byte* to, std::size_t count) {
  for (std::size_t index = 0; index < count; ++index) {
    From value;
    std::memcpy(&value, from + index * sizeof(From), sizeof(From));
    const auto result = static_cast<To>(static_cast<float>(value));
    std::memcpy(to + index * sizeof(To), &result, sizeof(To));
  }
}

/// A dtype of the format. Only the floating-point ones of 8 bits or more have conversions.
struct StoredType {
  using Convert = void (*)(const std::byte* from, std::byte* to, std::size_t count);

  std::string_view name;
  std::size_t bits;
  DType dtype = DType::opaque;
  Convert to_float = nullptr;
  Convert from_float = nullptr;

  [[nodiscard]] constexpr std::size_t bytes() const { return bits / 8; }
};

template <Reducible T>
consteval StoredType floating(std::string_view name) {
  return {name, 8 * sizeof(T), dtype_v<T>, convert_values<T, float>, convert_values<float, T>};
}

inline constexpr StoredType stored_types[] = {
    {"BOOL", 8},
    {"U8", 8, DType::uint8},
    {"I8", 8, DType::int8},
    {"U16", 16},
    {"I16", 16},
    {"U32", 32, DType::uint32},
    {"I32", 32, DType::int32},
    {"U64", 64, DType::uint64},
    {"I64", 64, DType::int64},
    {"F4", 4},
    {"F6_E2M3", 6},
    {"F6_E3M2", 6},
    {"F8_E8M0", 8, DType::opaque, convert_values<Float8E8m0, float>},
    {"F8_E4M3FNUZ", 8, DType::opaque, convert_values<Float8Fnuz<3, 8>, float>},
    {"F8_E5M2FNUZ", 8, DType::opaque, convert_values<Float8Fnuz<2, 16>, float>},
    floating<float8_e4m3>("F8_E4M3"),
    floating<float8_e5m2>("F8_E5M2"),
    floating<float16>("F16"),
    floating<bfloat16>("BF16"),
    floating<float>("F32"),
    floating<double>("F64"),
    {"C64", 64},
};

/// Null if the format has no such dtype.
constexpr const StoredType* stored_type(std::string_view name) {
  for (const StoredType& type : stored_types) {
    if (type.name == name) return &type;
  }
  return nullptr;
}

constexpr const StoredType* stored_type(DType dtype) {
  for (const StoredType& type : stored_types) {
    if (type.dtype == dtype && dtype != DType::opaque) return &type;
  }
  return nullptr;
}

/// Converts between two different floating-point types. `float` holds every value of all but `double`.
inline void convert(const StoredType& from_type, const std::byte* from, const StoredType& to_type,
                    std::byte* to, std::size_t count) {
  if (to_type.dtype == DType::float32) return from_type.to_float(from, to, count);
  if (from_type.dtype == DType::float32) return to_type.from_float(from, to, count);
  constexpr std::size_t block = 1024;
  std::byte floats[block * sizeof(float)];
  for (std::size_t done = 0; done < count; done += block) {
    from_type.to_float(from + done * from_type.bytes(), floats, std::min(block, count - done));
    to_type.from_float(floats, to + done * to_type.bytes(), std::min(block, count - done));
  }
}

}  // namespace tutti::detail
