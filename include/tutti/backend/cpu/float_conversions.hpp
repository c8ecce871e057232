#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include <tutti/backend/cpu/lanes.hpp>
#include <tutti/backend/cpu/strict_float.hpp>
#include <tutti/core/row_kernel.hpp>

// Loads and stores between a `Part`, which is a float or a vector of them, and elements of any KernelFloat.
// Unlike those of lanes.hpp they keep the elements' order, so that a kernel can mix dtypes. A store leaves
// the rounded values in the part.
namespace tutti::detail::cpu {

/// As many `T` as a Part has floats.
template <Number T, Object Part>
struct LanesOf {
  using Type = Vector<T, sizeof(Part) / sizeof(float) * sizeof(T)>;
};

template <Number T>
struct LanesOf<T, float> {
  using Type = T;
};

template <Number T, Object Part>
using Like = typename LanesOf<T, Part>::Type;

template <Object To, Object From>
[[gnu::always_inline]] inline void convert_lanes(To& to, const From& from) {
  if constexpr (Number<To>) {
    to = static_cast<To>(from);
  } else {
    to = __builtin_convertvector(from, To);
  }
}

template <Object Part>
inline void from_float16(Part& part, const Like<std::uint16_t, Part>& halves) {
  std::uint16_t narrow[sizeof halves / 2];
  std::uint32_t wide[sizeof halves / 2];
  std::memcpy(narrow, &halves, sizeof halves);
  for (std::size_t lane = 0; lane < sizeof halves / 2; ++lane)
    wide[lane] = widen_bits(narrow[lane], float_format_v<float16>);
  std::memcpy(&part, wide, sizeof part);
  hide(part);
}

template <Object Part>
inline void to_float16(Like<std::uint16_t, Part>& halves, const Part& part) {
  std::uint16_t narrow[sizeof halves / 2];
  std::uint32_t wide[sizeof halves / 2];
  std::memcpy(wide, &part, sizeof part);
  for (std::size_t lane = 0; lane < sizeof halves / 2; ++lane) {
    hide(wide[lane]);
    narrow[lane] = static_cast<std::uint16_t>(narrow_bits(wide[lane], float_format_v<float16>));
  }
  std::memcpy(&halves, narrow, sizeof halves);
}

#if defined(__x86_64__)
// g++ 12 would widen each half of a vector apart.
[[gnu::target("avx2,f16c")]] inline void convert_lanes(Vector<std::uint32_t, 32>& to,
                                                       const Vector<std::uint16_t, 16>& from) {
  asm("vpmovzxwd {%1, %0|%0, %1}" : "=x"(to) : "x"(from));
}

[[gnu::target("avx2,f16c")]] inline void from_float16(Vector<float, 32>& part,
                                                      const Vector<std::uint16_t, 16>& halves) {
  asm("vcvtph2ps {%1, %0|%0, %1}" : "=x"(part) : "x"(halves));
}

[[gnu::target("avx2,f16c")]] inline void to_float16(Vector<std::uint16_t, 16>& halves,
                                                    const Vector<float, 32>& part) {
  asm("vcvtps2ph {$0, %1, %0|%0, %1, 0}" : "=x"(halves) : "x"(part));
}

[[gnu::target("avx512f,avx512bw,avx512dq,f16c")]] inline void convert_lanes(
    Vector<std::uint32_t, 64>& to, const Vector<std::uint16_t, 32>& from) {
  asm("vpmovzxwd {%1, %0|%0, %1}" : "=v"(to) : "x"(from));
}

[[gnu::target("avx512f,avx512bw,avx512dq,f16c")]] inline void convert_lanes(
    Vector<std::uint16_t, 32>& to, const Vector<std::uint32_t, 64>& from) {
  asm("vpmovdw {%1, %0|%0, %1}" : "=x"(to) : "v"(from));
}

[[gnu::target("avx512f,avx512bw,avx512dq,f16c")]] inline void from_float16(
    Vector<float, 64>& part, const Vector<std::uint16_t, 32>& halves) {
  asm("vcvtph2ps {%1, %0|%0, %1}" : "=v"(part) : "x"(halves));
}

[[gnu::target("avx512f,avx512bw,avx512dq,f16c")]] inline void to_float16(Vector<std::uint16_t, 32>& halves,
                                                                         const Vector<float, 64>& part) {
  asm("vcvtps2ph {$0, %1, %0|%0, %1, 0}" : "=x"(halves) : "v"(part));
}
#elif defined(__aarch64__)
// g++ 12 would convert an element at a time.
inline void convert_lanes(Vector<std::uint32_t, 16>& to, const Vector<std::uint16_t, 8>& from) {
  asm("uxtl %0.4s, %1.4h" : "=w"(to) : "w"(from));
}

inline void convert_lanes(Vector<std::uint16_t, 8>& to, const Vector<std::uint32_t, 16>& from) {
  asm("xtn %0.4h, %1.4s" : "=w"(to) : "w"(from));
}

inline void from_float16(Vector<float, 16>& part, const Vector<std::uint16_t, 8>& halves) {
  asm("fcvtl %0.4s, %1.4h" : "=w"(part) : "w"(halves));
}

inline void to_float16(Vector<std::uint16_t, 8>& halves, const Vector<float, 16>& part) {
  asm("fcvtn %0.4h, %1.4s" : "=w"(halves) : "w"(part));
}
#endif

template <Object Part>
[[gnu::always_inline]] inline void load_part(Part& part, const float* from) {
  std::memcpy(&part, from, sizeof part);
}

template <Object Part>
[[gnu::always_inline]] inline void store_part(float* to, Part& part) {
  std::memcpy(to, &part, sizeof part);
}

template <Object Part>
[[gnu::always_inline]] inline void load_part(Part& part, const bfloat16* from) {
  Like<std::uint16_t, Part> halves;
  Like<std::uint32_t, Part> words;
  std::memcpy(&halves, from, sizeof halves);
  convert_lanes(words, halves);
  words <<= 16;
  std::memcpy(&part, &words, sizeof part);
}

template <Object Part>
[[gnu::always_inline]] inline void store_part(bfloat16* to, Part& part) {
  Like<std::uint32_t, Part> words, is_nan;
  Like<std::int32_t, Part> bits;
  Like<std::uint16_t, Part> halves;
  read_bits(words, part);
  std::memcpy(&bits, &words, sizeof bits);
  bits = (0x7F80'0000 - (bits & 0x7FFF'FFFF)) >> 31;
  std::memcpy(&is_nan, &bits, sizeof bits);
  words = ((words + 0x7FFFU + (words >> 16 & 1U)) | is_nan) >> 16;
  convert_lanes(halves, words);
  std::memcpy(static_cast<void*>(to), &halves, sizeof halves);
  words <<= 16;
  std::memcpy(&part, &words, sizeof part);
}

#if defined(__x86_64__)
[[gnu::target("avx2,f16c")]] inline void load_part(Vector<float, 32>& part, const bfloat16* from) {
  constexpr Vector<char, 32> widen{-1, -1, 0, 1, -1, -1, 2,  3,  -1, -1, 4,  5,  -1, -1, 6,  7,
                                   -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15};
  Vector<char, 32> twice;
  asm("vbroadcasti128 {%1, %0|%0, %1}" : "=x"(twice) : "m"(*reinterpret_cast<const char(*)[16]>(from)));
  part = reinterpret_cast<Vector<float, 32>>(__builtin_ia32_pshufb256(twice, widen));
}

/// The same bits in half the instructions, with masks.
[[gnu::target("avx512f,avx512bw,avx512dq,f16c")]] inline void store_part(bfloat16* to,
                                                                         Vector<float, 64>& part) {
  using Words = Vector<std::uint32_t, 64>;
  constexpr Vector<std::uint16_t, 64> odd{1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
  Words words;
  read_bits(words, part);
  Words rounded = words + 0x7FFFU;
  rounded = (words & 0x1'0000U) != 0 ? words + 0x8000U : rounded;
  rounded = (words & 0x7FFF'FFFFU) > 0x7F80'0000U ? ~Words{} : rounded;
  Vector<std::uint16_t, 64> halves;
  asm("vpermw {%1, %2, %0|%0, %2, %1}" : "=v"(halves) : "v"(rounded), "v"(odd));
  std::memcpy(static_cast<void*>(to), &halves, sizeof halves / 2);
  rounded &= 0xFFFF'0000U;
  std::memcpy(&part, &rounded, sizeof part);
}
#endif

template <Object Part>
[[gnu::always_inline]] inline void load_part(Part& part, const float16* from) {
  Like<std::uint16_t, Part> halves;
  std::memcpy(&halves, from, sizeof halves);
  from_float16(part, halves);
}

template <Object Part>
[[gnu::always_inline]] inline void store_part(float16* to, Part& part) {
  Like<std::uint16_t, Part> halves;
  to_float16(halves, part);
  std::memcpy(static_cast<void*>(to), &halves, sizeof halves);
  from_float16(part, halves);
}

/// Stores neighbouring parts.
template <KernelFloat T, Object Part, std::same_as<Part>... Rest>
[[gnu::always_inline]] inline void store_parts(T* to, Part& first, Rest&... rest) {
  [[maybe_unused]] constexpr std::size_t lanes = sizeof(Like<std::uint8_t, Part>);
  store_part(to, first);
  (store_part(to += lanes, rest), ...);
}

#if defined(__x86_64__)
/// Rounds two parts with no NaN in 16-bit lanes, which takes half the instructions.
[[gnu::target("avx2,f16c")]] inline void store_without_nans(bfloat16* to, Vector<float, 32>& first,
                                                            Vector<float, 32>& second) {
  using Halves = Vector<std::uint16_t, 32>;
  constexpr Vector<char, 32> low_halves_first{0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15,
                                              0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
  const auto left = __builtin_ia32_pshufb256(reinterpret_cast<Vector<char, 32>>(first), low_halves_first);
  const auto right = __builtin_ia32_pshufb256(reinterpret_cast<Vector<char, 32>>(second), low_halves_first);
  Halves kept, dropped, in_order;
  asm("vpunpckhqdq {%2, %1, %0|%0, %1, %2}" : "=x"(kept) : "x"(left), "x"(right));
  asm("vpunpcklqdq {%2, %1, %0|%0, %1, %2}" : "=x"(dropped) : "x"(left), "x"(right));
  round_halves(kept, dropped);
  asm("vpermq {$0xD8, %1, %0|%0, %1, 0xD8}" : "=x"(in_order) : "x"(kept));
  std::memcpy(static_cast<void*>(to), &in_order, sizeof in_order);
  asm("vpunpcklwd {%2, %1, %0|%0, %1, %2}" : "=x"(first) : "x"(Halves{}), "x"(kept));
  asm("vpunpckhwd {%2, %1, %0|%0, %1, %2}" : "=x"(second) : "x"(Halves{}), "x"(kept));
}

[[gnu::target("avx2,f16c")]] inline void store_parts(bfloat16* to, Vector<float, 32>& a, Vector<float, 32>& b,
                                                     Vector<float, 32>& c, Vector<float, 32>& d) {
  Vector<float, 32> nans;
  find_nans<float>(nans, a, b);
  mark_nans<float>(nans, c, d);
  if (has_sign<float>(nans)) [[unlikely]]
    return store_part(to, a), store_part(to + 8, b), store_part(to + 16, c), store_part(to + 24, d);
  store_without_nans(to, a, b);
  store_without_nans(to + 16, c, d);
}
#endif

}  // namespace tutti::detail::cpu
