#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <tuple>
#include <type_traits>

#include <tutti/core/dtype.hpp>

// How the kernels load each dtype into SIMD lanes, and store it again. `width` is a vector's size in bytes,
// or 0 for scalar code. Vectors pass by reference only, since by value their ABI would depend on the
// instruction set.
namespace tutti::detail::cpu {

/// The C++ type of a dtype's elements.
template <DType dtype>
using Stored = std::tuple_element_t<
    static_cast<std::size_t>(dtype),
    std::tuple<std::int8_t, std::uint8_t, std::int32_t, std::uint32_t, std::int64_t, std::uint64_t, float16,
               float, double, bfloat16, float8_e4m3, float8_e5m2>>;

template <class T>
concept Number = std::is_arithmetic_v<T>;

template <Number T, std::size_t width>
struct VectorOf {
  // NOLINTNEXTLINE(modernize-use-using): g++ drops the attribute from an alias
  typedef T Type __attribute__((vector_size(width)));
};

template <Number T, std::size_t width>
using Vector = typename VectorOf<T, width>::Type;

/// How `step` bytes of a dtype become `count` values to compute with, and back. This one is for any dtype,
/// an element at a time.
template <DType dtype, std::size_t width>
struct Lanes {
  using Scalar = std::conditional_t<Number<Stored<dtype>>, Stored<dtype>, float>;
  using Value = Scalar;
  static constexpr std::size_t count = 1;
  static constexpr std::size_t step = sizeof(Stored<dtype>);

  static void load(Value* values, const std::byte* from) {
    Stored<dtype> element;
    std::memcpy(&element, from, step);
    *values = element;
  }
  static void store(std::byte* to, const Value* values) {
    const Stored<dtype> element = *values;
    std::memcpy(to, &element, step);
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
  // A NaN needs no case of its own: one that comes of bfloat16 values has no low bits to carry from.
  static void store(std::byte* to, const Value* values) {
    const auto even = reinterpret_cast<Words>(values[0]);
    const auto odd = reinterpret_cast<Words>(values[1]);
    const Words pairs =
        (even + 0x7FFFU + (even >> 16 & 1U)) >> 16 | ((odd + 0x7FFFU + (odd >> 16 & 1U)) & 0xFFFF'0000U);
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
    std::memcpy(to + 16, &second, 16);
  }
};
#endif

}  // namespace tutti::detail::cpu
