#pragma once

#include <algorithm>
#include <bit>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>

#include <tutti/core/dtype.hpp>

// The dtypes of the safetensors format, and conversions between the floating-point ones. They work on
// bits, so neither the FPU's mode nor a compiler's flags change a value.
namespace tutti::detail {

static_assert(std::endian::native == std::endian::little, "safetensors files are little-endian");

inline constexpr std::uint32_t float_nan = 0x7FC0'0000;

/// The 8-bit floats that have no infinity, and their only NaN in the place of negative zero.
template <int mantissa_bits, int bias>
constexpr std::uint32_t widen_fnuz(std::uint8_t bits) {
  if (bits == 0x80) return float_nan;
  const std::uint32_t magnitude =
      widen_bits(bits & 0x7FU, {7 - mantissa_bits, mantissa_bits, 0x7F, 0x7F, false});
  const auto extra_bias = static_cast<std::uint32_t>(bias - ((1 << (6 - mantissa_bits)) - 1));
  return magnitude == 0 ? 0 : (bits & 0x80U) << 24 | (magnitude - (extra_bias << 23));
}

/// An exponent alone: the scale of a block of microscaled values. The least is a subnormal `float`.
constexpr std::uint32_t widen_e8m0(std::uint8_t bits) {
  if (bits == 0xFF) return float_nan;
  return bits == 0 ? 0x0040'0000U : std::uint32_t{bits} << 23;
}

template <Reducible T, std::unsigned_integral Bits>
constexpr std::uint32_t widen_narrow_float(Bits bits) {
  return widen_bits(bits, float_format_v<T>);
}

constexpr std::uint64_t widen_float(std::uint32_t bits) {
  const std::uint64_t sign = std::uint64_t{bits >> 31} << 63;
  const std::uint32_t magnitude = bits << 1 >> 1;
  // A subnormal value counts units. The product is exact and no subnormal `double`.
  if (magnitude >> 23 == 0)
    return sign | std::bit_cast<std::uint64_t>(static_cast<int>(magnitude) * 0x1p-149);
  const std::uint64_t rebias = magnitude > float32_format.largest ? 2047 - 255 : 1023 - 127;
  return sign | ((std::uint64_t{magnitude} << 29) + (rebias << 52));
}

template <std::unsigned_integral From, std::unsigned_integral To, To (*widen)(From)>
std::size_t widen_values(const std::byte* from, std::byte* to, std::size_t count) {
  for (std::size_t index = 0; index < count; ++index) {
    From value = 0;
    std::memcpy(&value, from + index * sizeof value, sizeof value);
    const To result = widen(value);
    std::memcpy(to + index * sizeof result, &result, sizeof result);
  }
  return count;
}

/// Rounds to even. It stops at a value that would become infinite or be clamped.
template <FloatBits From, Reducible To>
std::size_t narrow_values(const std::byte* from, std::byte* to, std::size_t count) {
  constexpr FloatFormat format = float_format_v<To>;
  constexpr FloatFormat unclamped{format.exponent_bits, format.mantissa_bits, format.largest,
                                  format.largest + 1, true};
  constexpr auto infinity = static_cast<From>(sizeof(From) == 4 ? 0x7F80'0000U : 0x7FF0'0000'0000'0000U);
  for (std::size_t index = 0; index < count; ++index) {
    From value = 0;
    std::memcpy(&value, from + index * sizeof value, sizeof value);
    const std::uint32_t result = narrow_bits(value, unclamped);
    if ((result & (format.sign() - 1)) > format.largest) [[unlikely]] {
      const From magnitude = value << 1 >> 1;
      if (magnitude < infinity || (magnitude == infinity && !format.has_infinity)) return index;
    }
    std::memcpy(to + index * sizeof(To), &result, sizeof(To));
  }
  return count;
}

/// A dtype of the format. Only the floating-point ones of 8 bits or more have conversions.
struct StoredType {
  /// Returns how many values precede the first that is out of range.
  using Convert = std::size_t (*)(const std::byte* from, std::byte* to, std::size_t count);

  std::string_view name;
  std::size_t bits;
  DType dtype = DType::opaque;
  Convert to_float = nullptr;  ///< exact, so null for `float` and `double`
  Convert from_float = nullptr;
  Convert from_double = nullptr;

  [[nodiscard]] constexpr std::size_t bytes() const { return bits / 8; }
  [[nodiscard]] constexpr bool is_float() const { return to_float != nullptr || can_be_converted_to(); }
  [[nodiscard]] constexpr bool can_be_converted_to() const {
    return from_float != nullptr || from_double != nullptr;
  }
};

template <Reducible T, std::unsigned_integral Bits>
consteval StoredType narrow_float(std::string_view name) {
  return {name,
          8 * sizeof(T),
          dtype_v<T>,
          widen_values<Bits, std::uint32_t, widen_narrow_float<T, Bits>>,
          narrow_values<std::uint32_t, T>,
          narrow_values<std::uint64_t, T>};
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
    {"F8_E8M0", 8, DType::opaque, widen_values<std::uint8_t, std::uint32_t, widen_e8m0>},
    {"F8_E4M3FNUZ", 8, DType::opaque, widen_values<std::uint8_t, std::uint32_t, widen_fnuz<3, 8>>},
    {"F8_E5M2FNUZ", 8, DType::opaque, widen_values<std::uint8_t, std::uint32_t, widen_fnuz<2, 16>>},
    narrow_float<float8_e4m3, std::uint8_t>("F8_E4M3"),
    narrow_float<float8_e5m2, std::uint8_t>("F8_E5M2"),
    narrow_float<float16, std::uint16_t>("F16"),
    narrow_float<bfloat16, std::uint16_t>("BF16"),
    {"F32", 32, DType::float32, nullptr, nullptr, narrow_values<std::uint64_t, float>},
    {"F64", 64, DType::float64, nullptr, widen_values<std::uint32_t, std::uint64_t, widen_float>},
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

/// Converts between two different floating-point types, in blocks, and rounds once. Returns how many values
/// precede the first that is out of range, whose block is not stored.
inline std::size_t convert(const StoredType& from_type, const std::byte* from, const StoredType& to_type,
                           std::byte* to, std::size_t count) {
  if (to_type.dtype == DType::float32 && from_type.to_float != nullptr)
    return from_type.to_float(from, to, count);
  const StoredType::Convert finish =
      from_type.dtype == DType::float64 ? to_type.from_double : to_type.from_float;
  constexpr std::size_t block = 1024;
  std::byte floats[block * sizeof(float)];
  std::byte results[block * sizeof(double)];
  for (std::size_t done = 0; done < count; done += block) {
    const std::size_t length = std::min(block, count - done);
    const std::byte* source = from + done * from_type.bytes();
    if (from_type.to_float != nullptr) {
      from_type.to_float(source, floats, length);
      source = floats;
    }
    if (const std::size_t in_range = finish(source, results, length); in_range != length)
      return done + in_range;
    std::memcpy(to + done * to_type.bytes(), results, length * to_type.bytes());
  }
  return count;
}

/// False if `to` has the range of `from`.
inline bool may_be_out_of_range(const StoredType& from, const StoredType& to) {
  return &from != &to && (to.bits <= from.bits || from.name == "F8_E8M0");
}

/// What `convert` would return. Most weights are below 2, which is in every range, and which a float of 16
/// bits or more shows by a clear top bit in its exponent.
inline std::size_t count_in_range(const StoredType& from_type, const std::byte* from,
                                  const StoredType& to_type, std::size_t count) {
  constexpr std::size_t block = 256;
  std::byte results[block * sizeof(double)];
  const std::size_t bytes = from_type.bytes();
  for (std::size_t done = 0; done < count; done += block) {
    const std::size_t length = std::min(block, count - done);
    const std::byte* source = from + done * bytes;
    std::byte top{};
    for (std::size_t at = bytes - 1; at < length * bytes; at += bytes) top |= source[at];
    if (bytes > 1 && (top & std::byte{0x40}) == std::byte{}) continue;
    if (const std::size_t in_range = convert(from_type, source, to_type, results, length); in_range != length)
      return done + in_range;
  }
  return count;
}

}  // namespace tutti::detail
