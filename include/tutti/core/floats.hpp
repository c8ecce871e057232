#pragma once

#include <algorithm>
#include <bit>
#include <concepts>
#include <cstdint>
#include <type_traits>

// The conversions work on bits, so neither the FPU's mode nor a compiler's flags change their results.
namespace tutti {
namespace detail {

/// The bit layout of a floating-point format of up to 32 bits.
struct FloatFormat {
  int exponent_bits;
  int mantissa_bits;
  std::uint32_t largest;   ///< the largest finite value's bits
  std::uint32_t overflow;  ///< the bits that any larger finite number rounds to
  bool has_infinity;

  [[nodiscard]] constexpr int bias() const { return (1 << (exponent_bits - 1)) - 1; }
  [[nodiscard]] constexpr std::uint32_t sign() const { return 1U << (exponent_bits + mantissa_bits); }
};

inline constexpr FloatFormat float32_format{8, 23, 0x7F7F'FFFF, 0x7F80'0000, true};

/// The bits of a `float` or of a `double`.
template <class Word>
concept FloatBits = std::same_as<Word, std::uint32_t> || std::same_as<Word, std::uint64_t>;

/// Rounds to the nearest value of a narrower `format`, ties to even. Infinity stays, if the format has it,
/// and every NaN becomes the one with all bits but the sign set.
template <FloatBits Word>
constexpr std::uint32_t narrow_bits(Word bits, FloatFormat format) {
  constexpr int wide_mantissa_bits = sizeof(Word) == 4 ? 23 : 52;
  constexpr int wide_bias = sizeof(Word) == 4 ? 127 : 1023;
  constexpr Word infinity = Word{2 * wide_bias + 1} << wide_mantissa_bits;
  const Word magnitude = bits << 1 >> 1;
  const std::uint32_t sign = bits != magnitude ? format.sign() : 0;
  if (magnitude >= infinity) [[unlikely]]
    return magnitude > infinity ? format.sign() - 1 : sign | (format.largest + (format.has_infinity ? 1 : 0));

  const int wide_exponent = std::max(static_cast<int>(magnitude >> wide_mantissa_bits), 1);
  const Word significand = magnitude - (static_cast<Word>(wide_exponent - 1) << wide_mantissa_bits);
  const int exponent = wide_exponent - wide_bias + format.bias();
  const int dropped =
      std::min(wide_mantissa_bits - format.mantissa_bits + std::max(1 - exponent, 0), wide_mantissa_bits + 2);
  const Word odd = (significand >> dropped) & 1U;
  const Word kept = (significand + (Word{1} << (dropped - 1)) - 1 + odd) >> dropped;
  // The significand's leading one, and any carry from rounding, add to the exponent.
  const Word result = (static_cast<Word>(std::max(exponent - 1, 0)) << format.mantissa_bits) + kept;
  return sign | (result > format.largest ? format.overflow : static_cast<std::uint32_t>(result));
}

/// The bits of the `float` that has the same value.
constexpr std::uint32_t widen_bits(std::uint32_t bits, FloatFormat format) {
  const int shift = 23 - format.mantissa_bits;
  if (format.exponent_bits == 8) return bits << shift;
  const std::uint32_t sign = (bits & format.sign()) != 0 ? 0x8000'0000U : 0;
  const std::uint32_t magnitude = bits & (format.sign() - 1);
  if (magnitude > format.largest) {
    const bool infinite = format.has_infinity && magnitude == format.largest + 1;
    return sign | (infinite ? 0x7F80'0000U : 0x7FC0'0000U);
  }
  const auto rebias = static_cast<std::uint32_t>(127 - format.bias());
  if (magnitude >> format.mantissa_bits != 0) [[likely]]
    return sign | ((magnitude << shift) + (rebias << 23));
  // A subnormal value counts units. The product is exact and no subnormal `float`, so no mode changes it.
  const auto unit =
      std::bit_cast<float>((rebias + 1 - static_cast<std::uint32_t>(format.mantissa_bits)) << 23);
  return sign | std::bit_cast<std::uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * unit);
}

/// A storage format: it converts to and from `float`, in which all arithmetic happens.
template <std::unsigned_integral Bits, FloatFormat format>
struct NarrowFloat {
  NarrowFloat() = default;

  template <std::convertible_to<float> Number>
  constexpr NarrowFloat(const Number& value) : bits{} {
    FloatFormat saturating = format;
    saturating.has_infinity = format.overflow != format.largest;
    if constexpr (std::is_arithmetic_v<Number> && !std::same_as<Number, float>) {
      bits = static_cast<Bits>(
          narrow_bits(std::bit_cast<std::uint64_t>(static_cast<double>(value)), saturating));
    } else {
      bits =
          static_cast<Bits>(narrow_bits(std::bit_cast<std::uint32_t>(static_cast<float>(value)), saturating));
    }
  }

  constexpr operator float() const { return std::bit_cast<float>(widen_bits(bits, format)); }

  constexpr NarrowFloat& operator+=(float other) { return *this = *this + other; }
  constexpr NarrowFloat& operator-=(float other) { return *this = *this - other; }
  constexpr NarrowFloat& operator*=(float other) { return *this = *this * other; }
  constexpr NarrowFloat& operator/=(float other) { return *this = *this / other; }

  Bits bits;
};

template <std::unsigned_integral Bits, FloatFormat format>
constexpr FloatFormat float_format_of(const NarrowFloat<Bits, format>& /*value*/) {
  return format;
}
constexpr FloatFormat float_format_of(float /*value*/) { return float32_format; }

/// The format of `float`, or of one of the narrow floats.
template <std::convertible_to<float> T>
inline constexpr FloatFormat float_format_v = float_format_of(T{});

/// Whether `value` rounds to a `T` that is neither zero, infinite nor NaN.
template <std::convertible_to<float> T>
constexpr bool is_finite_nonzero_in(const double& value) {
  const std::uint64_t magnitude = std::bit_cast<std::uint64_t>(value) << 1 >> 1;
  if constexpr (std::same_as<T, double>) {
    return magnitude != 0 && magnitude >> 52 != 0x7FF;
  } else {
    const std::uint32_t rounded = narrow_bits(magnitude, float_format_v<T>);
    return rounded != 0 && rounded <= float_format_v<T>.largest;
  }
}

}  // namespace detail

/// The brain float, laid out as `__nv_bfloat16`. It converts to and from `float`.
struct bfloat16 : detail::NarrowFloat<std::uint16_t, detail::FloatFormat{8, 7, 0x7F7F, 0x7F80, true}> {
  using NarrowFloat::NarrowFloat;
};

/// IEEE half precision, laid out as `__half`. It converts to and from `float`.
struct float16 : detail::NarrowFloat<std::uint16_t, detail::FloatFormat{5, 10, 0x7BFF, 0x7C00, true}> {
  using NarrowFloat::NarrowFloat;
};

/// Laid out as `__nv_fp8_e4m3`. Like it, it saturates, at 448.
struct float8_e4m3 : detail::NarrowFloat<std::uint8_t, detail::FloatFormat{4, 3, 0x7E, 0x7E, false}> {
  using NarrowFloat::NarrowFloat;
};

/// Laid out as `__nv_fp8_e5m2`. Like it, it saturates, at 57,344.
struct float8_e5m2 : detail::NarrowFloat<std::uint8_t, detail::FloatFormat{5, 2, 0x7B, 0x7B, true}> {
  using NarrowFloat::NarrowFloat;
};

}  // namespace tutti
