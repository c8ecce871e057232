#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include <tutti/core/dtype.hpp>

// IEEE arithmetic under any compiler flags. The program's own flags compile these headers, and may let the
// compiler reorder sums, fuse a product into a sum, estimate a quotient, or assume that there is no NaN.
// So each result passes through `hide`, an empty `asm` statement that costs no instruction but that the
// optimiser cannot see through, and values are classified by their bits. Values pass by reference only:
// by value, clang would assume a float to be finite, and a vector's ABI would depend on the instruction set.
namespace tutti::detail::cpu {

template <class T>
concept Number = std::is_arithmetic_v<T>;

template <Number T, std::size_t width>
struct VectorOf {
  // NOLINTNEXTLINE(modernize-use-using): g++ drops the attribute from an alias
  typedef T Type __attribute__((vector_size(width)));
};

template <Number T, std::size_t width>
using Vector = typename VectorOf<T, width>::Type;

/// The bits of `Value`, which is a `Scalar` or a vector of them.
template <std::floating_point Scalar, Object Value = Scalar>
struct BitsOf {
  using Word = std::conditional_t<sizeof(Scalar) == 4, std::int32_t, std::int64_t>;
  using Words = std::conditional_t<Number<Value>, Word, Vector<Word, sizeof(Value)>>;

  /// All bits but the sign, which is also the one NaN that reductions give.
  static constexpr Word magnitude = static_cast<Word>(sizeof(Scalar) == 4 ? INT32_MAX : INT64_MAX);
  static constexpr Word infinity =
      static_cast<Word>(sizeof(Scalar) == 4 ? 0x7F80'0000 : 0x7FF0'0000'0000'0000);
};

template <Object Value>
[[gnu::always_inline]] inline void hide(Value& value) {
  if constexpr (std::integral<Value>) {
    asm("" : "+r"(value));
  } else {
#if defined(__x86_64__)
    asm("" : "+x"(value));
#elif defined(__aarch64__)
    asm("" : "+w"(value));
#else
    asm("" : "+m"(value));
#endif
  }
}

#if defined(__x86_64__)
// Only a function that is compiled for an instruction set can name its registers.
template <Object Value>
  requires(sizeof(Value) == 32)
[[gnu::target("avx2,f16c")]] inline void hide(Value& value) {
  asm("" : "+x"(value));
}

template <Object Value>
  requires(sizeof(Value) == 64)
[[gnu::target("avx512f,avx512bw,avx512dq,f16c")]] inline void hide(Value& value) {
  asm("" : "+v"(value));
}
#endif

template <Object Words, Object Value>
[[gnu::always_inline]] inline void read_bits(Words& bits, const Value& value) {
  std::memcpy(&bits, &value, sizeof bits);
  hide(bits);
}

template <Object Value>
[[gnu::always_inline]] inline void add(Value& total, const Value& next) {
  total += next;
  hide(total);
}

template <Object Value>
[[gnu::always_inline]] inline void subtract(Value& total, const Value& next) {
  total -= next;
  hide(total);
}

template <Object Value>
[[gnu::always_inline]] inline void multiply(Value& total, const Value& next) {
  total *= next;
  hide(total);
}

template <std::floating_point Scalar, Object Value>
[[gnu::always_inline]] inline void divide(Value& total, const Value& divisor) {
#if defined(__x86_64__)
  // Compilers replace even one division of floats with an estimate.
  if constexpr (std::same_as<Value, float>) {
    // The quotient of doubles rounds to the same float. This is also inlined into AVX code, where an SSE
    // instruction in an `asm` statement would stall for hundreds of cycles.
    double wide = total;
    hide(wide);
    divide<double, double>(wide, divisor);
    total = static_cast<float>(wide);
    return hide(total);
  } else if constexpr (std::same_as<Scalar, float>) {
#ifdef __AVX__
    asm("vdivps {%1, %0, %0|%0, %0, %1}" : "+x"(total) : "x"(divisor));
#else
    asm("divps {%1, %0|%0, %1}" : "+x"(total) : "x"(divisor));
#endif
    return;
  }
#endif
  Value hidden = divisor;
  asm volatile("" : "+m"(hidden));  // anew each time, so that no reciprocal is reused
  total /= hidden;
  hide(total);
}

/// Keeps the lesser value, or the greater. A NaN loses, as it does in NCCL, and `total` wins a tie.
template <std::floating_point Scalar, bool lesser, Object Value>
[[gnu::always_inline]] inline void keep_extreme(Value& total, const Value& next) {
  using Bits = BitsOf<Scalar, Value>;
  using Words = typename Bits::Words;
  Words wins = lesser ? next < total : next > total;
  hide(wins);
  Words kept, offered;
  read_bits(kept, total);
  read_bits(offered, next);
  wins =
      (wins & ((offered & Bits::magnitude) <= Bits::infinity)) | ((kept & Bits::magnitude) > Bits::infinity);
  kept = wins ? offered : kept;
  std::memcpy(&total, &kept, sizeof total);
}

/// Makes a lane of `marks` a NaN if that of `first` or `second` is one. It may mark other lanes too.
template <std::floating_point Scalar, Object Value>
[[gnu::always_inline]] inline void mark_nans(Value& marks, const Value& first, const Value& second) {
  Value both = first;
  add(both, second);
  add(marks, both);
}

/// Whether the sign bit of any lane is set.
template <std::floating_point Scalar, Object Words>
[[gnu::always_inline]] inline bool has_sign(const Words& bits) {
  if constexpr (Number<Words>) {
    return bits < 0;
  } else {
    Vector<std::uint64_t, 16> parts[sizeof bits / 16];
    std::memcpy(parts, &bits, sizeof bits);
    if constexpr (sizeof bits == 64) parts[0] |= parts[1] | parts[2] | parts[3];
    constexpr std::uint64_t signs = sizeof(Scalar) == 4 ? 0x8000'0000'8000'0000 : 0x8000'0000'0000'0000;
    return ((parts[0][0] | parts[0][1]) & signs) != 0;
  }
}

#if defined(__x86_64__)
// The same in the instructions of AVX2, and where the portable code cannot serve, of AVX-512.
template <std::floating_point Scalar, Object Value>
  requires(sizeof(Value) == 32)
[[gnu::target("avx2,f16c")]] inline void divide(Value& total, const Value& divisor) {
  if constexpr (sizeof(Scalar) == 4) asm("vdivps {%1, %0, %0|%0, %0, %1}" : "+x"(total) : "x"(divisor));
  if constexpr (sizeof(Scalar) == 8) asm("vdivpd {%1, %0, %0|%0, %0, %1}" : "+x"(total) : "x"(divisor));
}

template <std::floating_point Scalar, Object Value>
  requires(sizeof(Value) == 64)
[[gnu::target("avx512f,avx512bw,avx512dq,f16c")]] inline void divide(Value& total, const Value& divisor) {
  if constexpr (sizeof(Scalar) == 4) asm("vdivps {%1, %0, %0|%0, %0, %1}" : "+v"(total) : "v"(divisor));
  if constexpr (sizeof(Scalar) == 8) asm("vdivpd {%1, %0, %0|%0, %0, %1}" : "+v"(total) : "v"(divisor));
}

/// Sets all bits of each lane in which `first` or `second` is a NaN, and clears the others.
template <std::floating_point Scalar, Object Value>
[[gnu::target("avx2,f16c")]] inline void find_nans(Value& mask, const Value& first, const Value& second) {
  if constexpr (sizeof(Scalar) == 4)
    asm("vcmpunordps {%2, %1, %0|%0, %1, %2}" : "=x"(mask) : "x"(first), "x"(second));
  if constexpr (sizeof(Scalar) == 8)
    asm("vcmpunordpd {%2, %1, %0|%0, %1, %2}" : "=x"(mask) : "x"(first), "x"(second));
}

template <std::floating_point Scalar, bool lesser, Object Value>
  requires(sizeof(Value) == 32)
[[gnu::target("avx2,f16c")]] inline void keep_extreme(Value& total, const Value& next) {
  Value was_nan;
  find_nans<Scalar>(was_nan, total, total);
  // These keep `total` in a tie, and if either value is a NaN.
  if constexpr (sizeof(Scalar) == 4 && lesser)
    asm("vminps {%0, %1, %0|%0, %1, %0}" : "+x"(total) : "x"(next));
  if constexpr (sizeof(Scalar) == 8 && lesser)
    asm("vminpd {%0, %1, %0|%0, %1, %0}" : "+x"(total) : "x"(next));
  if constexpr (sizeof(Scalar) == 4 && !lesser)
    asm("vmaxps {%0, %1, %0|%0, %1, %0}" : "+x"(total) : "x"(next));
  if constexpr (sizeof(Scalar) == 8 && !lesser)
    asm("vmaxpd {%0, %1, %0|%0, %1, %0}" : "+x"(total) : "x"(next));
  asm("vblendvps {%2, %1, %0, %0|%0, %0, %1, %2}" : "+x"(total) : "x"(next), "x"(was_nan));
}

template <std::floating_point Scalar, Object Value>
  requires(sizeof(Value) == 32)
[[gnu::target("avx2,f16c")]] inline void mark_nans(Value& marks, const Value& first, const Value& second) {
  Value found;
  find_nans<Scalar>(found, first, second);
  asm("vorps {%1, %0, %0|%0, %0, %1}" : "+x"(marks) : "x"(found));
}

template <std::floating_point Scalar, Object Words>
  requires(sizeof(Words) == 32)
[[gnu::target("avx2,f16c")]] inline bool has_sign(const Words& bits) {
  constexpr int signs = sizeof(Scalar) == 4 ? 0xFF : 0xAA;
  Vector<float, 32> floats;
  std::memcpy(&floats, &bits, sizeof floats);
  return (__builtin_ia32_movmskps256(floats) & signs) != 0;
}
#elif defined(__aarch64__)
// The same in the instructions of NEON. Here g++ can estimate any quotient, also of doubles.
template <std::floating_point Scalar, Object Value>
  requires(sizeof(Value) <= 16)
[[gnu::always_inline]] inline void divide(Value& total, const Value& divisor) {
  if constexpr (std::same_as<Value, float>) {
    asm("fdiv %s0, %s1, %s2" : "=w"(total) : "w"(total), "w"(divisor));
  } else if constexpr (std::same_as<Value, double>) {
    asm("fdiv %d0, %d1, %d2" : "=w"(total) : "w"(total), "w"(divisor));
  } else if constexpr (sizeof(Scalar) == 4) {
    asm("fdiv %0.4s, %1.4s, %2.4s" : "=w"(total) : "w"(total), "w"(divisor));
  } else {
    asm("fdiv %0.2d, %1.2d, %2.2d" : "=w"(total) : "w"(total), "w"(divisor));
  }
}

/// Not `fminnm` or `fmaxnm`, which order the two zeros, and let a signalling NaN win.
template <std::floating_point Scalar, bool lesser, Object Value>
  requires(sizeof(Value) == 16)
[[gnu::always_inline]] inline void keep_extreme(Value& total, const Value& next) {
  typename BitsOf<Scalar, Value>::Words wins, is_number;
  const Value& high = lesser ? total : next;
  const Value& low = lesser ? next : total;
  if constexpr (sizeof(Scalar) == 4) {
    asm("fcmgt %0.4s, %1.4s, %2.4s" : "=w"(wins) : "w"(high), "w"(low));
    asm("fcmeq %0.4s, %1.4s, %1.4s" : "=w"(is_number) : "w"(total));
  } else {
    asm("fcmgt %0.2d, %1.2d, %2.2d" : "=w"(wins) : "w"(high), "w"(low));
    asm("fcmeq %0.2d, %1.2d, %1.2d" : "=w"(is_number) : "w"(total));
  }
  asm("bit %0.16b, %1.16b, %2.16b" : "+w"(total) : "w"(next), "w"(wins | ~is_number));
}

/// `fmax` gives a NaN if an operand is one, and only then.
template <std::floating_point Scalar, Object Value>
  requires(sizeof(Value) == 16)
[[gnu::always_inline]] inline void mark_nans(Value& marks, const Value& first, const Value& second) {
  Value both;
  if constexpr (sizeof(Scalar) == 4) {
    asm("fmax %0.4s, %1.4s, %2.4s" : "=w"(both) : "w"(first), "w"(second));
    asm("fmax %0.4s, %0.4s, %1.4s" : "+w"(marks) : "w"(both));
  } else {
    asm("fmax %0.2d, %1.2d, %2.2d" : "=w"(both) : "w"(first), "w"(second));
    asm("fmax %0.2d, %0.2d, %1.2d" : "+w"(marks) : "w"(both));
  }
}
#endif

/// Whether any lane's magnitude has greater bits than `limit`.
template <std::floating_point Scalar, Object Value>
[[gnu::always_inline]] inline bool has_above(const Value& value, typename BitsOf<Scalar>::Word limit) {
  typename BitsOf<Scalar, Value>::Words bits;
  read_bits(bits, value);
  bits = limit - (bits & BitsOf<Scalar>::magnitude);
  return has_sign<Scalar>(bits);
}

template <std::floating_point Scalar, Object Value>
[[gnu::always_inline]] inline bool has_nan(const Value& value) {
  return has_above<Scalar>(value, BitsOf<Scalar>::infinity);
}

template <std::floating_point Scalar, Object Value>
[[gnu::always_inline]] inline bool is_finite(const Value& value) {
  return !has_above<Scalar>(value, BitsOf<Scalar>::infinity - 1);
}

}  // namespace tutti::detail::cpu
