#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <tuple>
#include <type_traits>

#include <tutti/backend/cpu/strict_float.hpp>
#include <tutti/core/dtype.hpp>

// How the kernels load each dtype into SIMD lanes, and store it again. `width` is a vector's size in bytes,
// or 0 for scalar code.
namespace tutti::detail::cpu {

/// The C++ type of a dtype's elements.
template <DType dtype>
using Stored = std::tuple_element_t<
    static_cast<std::size_t>(dtype),
    std::tuple<std::int8_t, std::uint8_t, std::int32_t, std::uint32_t, std::int64_t, std::uint64_t, float16,
               float, double, bfloat16, float8_e4m3, float8_e5m2>>;

/// The bits of the `float` for each 8-bit float.
template <DType dtype>
inline constexpr std::array<std::uint32_t, 256> widened_float8 = [] {
  std::array<std::uint32_t, 256> table{};
  for (std::uint32_t bits = 0; bits < table.size(); ++bits)
    table[bits] = widen_bits(bits, float_format_v<Stored<dtype>>);
  return table;
}();

/// How `step` bytes of a dtype become `count` values to compute with, and back. This one is for any dtype,
/// an element at a time.
template <DType dtype, std::size_t width>
struct Lanes {
  using Scalar = std::conditional_t<Number<Stored<dtype>>, Stored<dtype>, float>;
  using Value = Scalar;
  static constexpr std::size_t count = 1;
  static constexpr std::size_t step = sizeof(Stored<dtype>);

  [[gnu::always_inline]] static void load(Value* values, const std::byte* from) {
    if constexpr (Number<Stored<dtype>>) {
      std::memcpy(values, from, step);
    } else {
      Stored<dtype> element;
      std::memcpy(&element, from, step);
      std::uint32_t bits = 0;
      if constexpr (is_float8(dtype)) {
        bits = widened_float8<dtype>[element.bits];
      } else {
        bits = widen_bits(element.bits, float_format_v<Stored<dtype>>);
      }
      hide(bits);
      std::memcpy(values, &bits, sizeof bits);
    }
  }

  /// A NaN is stored as the canonical one.
  [[gnu::always_inline]] static void store(std::byte* to, const Value* values) {
    if constexpr (Number<Stored<dtype>>) {
      std::memcpy(to, values, step);
      if constexpr (std::is_floating_point_v<Value>) {
        if (has_nan<Value>(*values)) [[unlikely]]
          std::memcpy(to, &BitsOf<Value>::magnitude, step);
      }
    } else {
      std::uint32_t bits = 0;
      std::memcpy(&bits, values, sizeof bits);
      hide(bits);
      const auto element =
          static_cast<decltype(Stored<dtype>::bits)>(narrow_bits(bits, float_format_v<Stored<dtype>>));
      std::memcpy(to, &element, step);
    }
  }

  /// Replaces each NaN in [first, last) of `out` and, unless it is null, of `copy`, which is equal to it.
  [[gnu::noinline]] static void make_nans_canonical(std::byte* out, std::byte* copy, std::size_t first,
                                                    std::size_t last) {
    for (; first < last; first += step) {
      Value value;
      load(&value, out + first);
      if (!has_nan<Value>(value)) continue;
      store(out + first, &value);
      if (copy != nullptr) store(copy + first, &value);
    }
  }
};

template <DType dtype, std::size_t width>
  requires(width != 0 && Number<Stored<dtype>>)
struct Lanes<dtype, width> {
  using Scalar = Stored<dtype>;
  using Value = Vector<Scalar, width>;
  static constexpr std::size_t count = 2;
  static constexpr std::size_t step = 2 * width;

  static void load(Value* values, const std::byte* from) {
    std::memcpy(&values[0], from, width);
    std::memcpy(&values[1], from + width, width);
  }
  static void store(std::byte* to, const Value* values) {
    std::memcpy(to, &values[0], width);
    std::memcpy(to + width, &values[1], width);
  }
};

/// Rounds floats to bfloat16, ties to even, and interleaves them. A NaN needs no case of its own: one that
/// comes of bfloat16 values has no low bits to carry from.
template <Object Words>
[[gnu::always_inline]] inline void round_to_pairs(Words& pairs, const Words& even, const Words& odd) {
  pairs = (even + 0x7FFFU + (even >> 16 & 1U)) >> 16 | ((odd + 0x7FFFU + (odd >> 16 & 1U)) & 0xFFFF'0000U);
}

#if defined(__x86_64__)
/// Rounds the high halves of floats by their low halves, ties to even.
[[gnu::target("avx2,f16c")]] inline void round_halves(Vector<std::uint16_t, 32>& kept,
                                                      const Vector<std::uint16_t, 32>& dropped) {
  Vector<std::uint16_t, 32> rest;
  // It saturates at 0, so the top bit is then set above a half, and at a half if `kept` is odd.
  asm("vpsubusw {%2, %1, %0|%0, %1, %2}" : "=x"(rest) : "x"(dropped), "x"(~kept & 1));
  kept += rest >> 15;
}

/// `round_to_pairs` in fewer instructions: it interleaves first, and rounds all at once.
[[gnu::target("avx2,f16c")]] inline void round_to_pairs(Vector<std::uint32_t, 32>& pairs,
                                                        const Vector<std::uint32_t, 32>& even,
                                                        const Vector<std::uint32_t, 32>& odd) {
  using Halves = Vector<short, 32>;
  using Unsigned = Vector<std::uint16_t, 32>;
  auto kept = reinterpret_cast<Unsigned>(
      __builtin_ia32_pblendw256(reinterpret_cast<Halves>(even >> 16), reinterpret_cast<Halves>(odd), 0xAA));
  const auto dropped = reinterpret_cast<Unsigned>(
      __builtin_ia32_pblendw256(reinterpret_cast<Halves>(even), reinterpret_cast<Halves>(odd << 16), 0xAA));
  round_halves(kept, dropped);
  pairs = reinterpret_cast<Vector<std::uint32_t, 32>>(kept);
}
#elif defined(__aarch64__)
/// The same steps as with AVX2.
[[gnu::always_inline]] inline void round_to_pairs(Vector<std::uint32_t, 16>& pairs,
                                                  const Vector<std::uint32_t, 16>& even,
                                                  const Vector<std::uint32_t, 16>& odd) {
  Vector<std::uint16_t, 16> kept, dropped;
  asm("trn2 %0.8h, %1.8h, %2.8h" : "=w"(kept) : "w"(even), "w"(odd));
  asm("trn1 %0.8h, %1.8h, %2.8h" : "=w"(dropped) : "w"(even), "w"(odd));
  asm("uqsub %0.8h, %0.8h, %1.8h" : "+w"(dropped) : "w"(~kept & 1));
  pairs = reinterpret_cast<Vector<std::uint32_t, 16>>(kept + (dropped >> 15));
}
#endif

/// The even and the odd elements are widened apart, which takes no shuffle.
template <std::size_t width>
  requires(width != 0)
struct Lanes<DType::bfloat16, width> {
  using Scalar = float;
  using Value = Vector<float, width>;
  using Words = Vector<std::uint32_t, width>;
  static constexpr std::size_t count = 2;
  static constexpr std::size_t step = width;

  static void load(Value* values, const std::byte* from) {
    Words pairs;
    std::memcpy(&pairs, from, width);
    values[0] = reinterpret_cast<Value>(pairs << 16);
    values[1] = reinterpret_cast<Value>(pairs & 0xFFFF'0000U);
  }
  [[gnu::always_inline]] static void store(std::byte* to, const Value* values) {
    Words pairs;
    round_to_pairs(pairs, reinterpret_cast<Words>(values[0]), reinterpret_cast<Words>(values[1]));
    std::memcpy(to, &pairs, width);
  }
};

#if defined(__x86_64__)
/// F16C, which every processor with AVX2 has. <immintrin.h> would double the time to compile a program.
template <std::size_t width>
  requires(width >= 32)
struct Lanes<DType::float16, width> {
  using Scalar = float;
  using Value = Vector<float, 32>;
  using Halves = Vector<short, 16>;
  static constexpr std::size_t count = 2;
  static constexpr std::size_t step = 32;

  [[gnu::target("avx2,f16c")]] static void load(Value* values, const std::byte* from) {
    Halves first, second;
    std::memcpy(&first, from, 16);
    std::memcpy(&second, from + 16, 16);
    values[0] = __builtin_ia32_vcvtph2ps256(first);
    values[1] = __builtin_ia32_vcvtph2ps256(second);
  }
  [[gnu::target("avx2,f16c")]] static void store(std::byte* to, const Value* values) {
    constexpr int to_nearest_even = 0;
    const Halves first = __builtin_ia32_vcvtps2ph256(values[0], to_nearest_even);
    const Halves second = __builtin_ia32_vcvtps2ph256(values[1], to_nearest_even);
    std::memcpy(to, &first, 16);
    asm("" : "+r"(to));  // or g++ spends an instruction to join the two stores
    std::memcpy(to + 16, &second, 16);
  }
};
#elif defined(__aarch64__)
/// The conversions follow the FPU's mode, so they need a DefaultFloatMode.
template <>
struct Lanes<DType::float16, 16> {
  using Scalar = float;
  using Value = Vector<float, 16>;
  using Halves = Vector<std::uint16_t, 16>;
  static constexpr std::size_t count = 2;
  static constexpr std::size_t step = 16;

  static void load(Value* values, const std::byte* from) {
    Halves halves;
    std::memcpy(&halves, from, step);
    asm("fcvtl %0.4s, %1.4h" : "=w"(values[0]) : "w"(halves));
    asm("fcvtl2 %0.4s, %1.8h" : "=w"(values[1]) : "w"(halves));
  }
  static void store(std::byte* to, const Value* values) {
    Halves halves;
    asm("fcvtn %0.4h, %1.4s" : "=w"(halves) : "w"(values[0]));
    asm("fcvtn2 %0.8h, %1.4s" : "+w"(halves) : "w"(values[1]));
    std::memcpy(to, &halves, step);
  }
};
#endif

}  // namespace tutti::detail::cpu
