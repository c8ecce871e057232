#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <tuple>
#include <type_traits>

#include <tutti/core/op.hpp>

// One reduction loop, compiled once for each vector width. Every width gives the same bits: each
// element is folded in rank order, and floats narrower than 32 bits are widened, then rounded once.
// Vectors pass by reference only, since by value their ABI would depend on the instruction set.
namespace tutti::detail::cpu {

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

/// g++ 12 compares wider vectors an element at a time, unless the whole file is compiled for AVX-512.
inline constexpr std::size_t widest_comparison = 32;

/// The same bits in a type that wraps around, as signed overflow is undefined.
template <Number Scalar, Object Value>
struct Wrapping {
  using Type = Value;
};
template <Number Scalar, Object Value>
  requires std::integral<Scalar>
struct Wrapping<Scalar, Value> {
  using Type =
      std::conditional_t<Number<Value>, std::uint64_t, Vector<std::make_unsigned_t<Scalar>, sizeof(Value)>>;
};

template <Number Scalar, Object Value>
inline void combine(Reduction reduction, Value& total, const Value& next) {
  using Wraps = typename Wrapping<Scalar, Value>::Type;
  // A value that differs from itself is a NaN, which loses, as it does in NCCL.
  // NOLINTBEGIN(misc-redundant-expression, bugprone-signed-char-misuse)
  if (reduction == Reduction::sum || reduction == Reduction::avg) [[likely]] {
    total = Value(Wraps(total) + Wraps(next));
  } else if (reduction == Reduction::prod) {
    total = Value(Wraps(total) * Wraps(next));
  } else if constexpr (sizeof(Value) <= widest_comparison) {
    if (reduction == Reduction::min) total = next < total ? next : total == total ? total : next;
    if (reduction == Reduction::max) total = next > total ? next : total == total ? total : next;
  }
  // NOLINTEND(misc-redundant-expression, bugprone-signed-char-misuse)
}

/// How far ahead a kernel asks for its sources. Lines from another core come too slowly for the processor's
/// own prefetcher.
inline constexpr std::size_t lookahead = 2048;

/// Reduces as many whole steps as lie in [offset, bytes), and returns where it stopped.
template <DType dtype, std::size_t width>
inline std::size_t reduce_steps(Reduction reduction, std::span<const std::byte* const> sources,
                                std::byte* out, std::byte* copy, std::size_t offset, std::size_t bytes) {
  using L = Lanes<dtype, width>;
  using Scalar = typename L::Scalar;
  const std::byte* const first = sources[0];
  for (; offset + L::step <= bytes; offset += L::step) {
    typename L::Value total[2];
    typename L::Value next[2];
    const std::size_t ahead = width != 0 && offset + lookahead < bytes ? offset + lookahead : offset;
    __builtin_prefetch(first + ahead);
    L::load(total, first + offset);
    for (std::size_t source = 1; source < sources.size(); ++source) {
      __builtin_prefetch(sources[source] + ahead);
      L::load(next, sources[source] + offset);
      combine<Scalar>(reduction, total[0], next[0]);
      if constexpr (L::count == 2) combine<Scalar>(reduction, total[1], next[1]);
    }
    if constexpr (std::is_floating_point_v<Scalar>) {
      if (reduction == Reduction::avg) {
        total[0] /= static_cast<Scalar>(sources.size());
        if constexpr (L::count == 2) total[1] /= static_cast<Scalar>(sources.size());
      }
    } else if constexpr (width == 0) {
      using Wide = std::conditional_t<std::is_signed_v<Scalar>, std::int64_t, std::uint64_t>;
      if (reduction == Reduction::avg)
        total[0] = static_cast<Scalar>(total[0] / static_cast<Wide>(sources.size()));
    }
    L::store(out + offset, total);
    if (copy != nullptr) L::store(copy + offset, total);
  }
  return offset;
}

/// The commonest case, with no choice left in its loop, since narrow floats are bound by instructions.
template <DType dtype, std::size_t width>
inline std::size_t sum_two(const std::byte* first, const std::byte* second, std::byte* out, std::byte* copy,
                           std::size_t bytes) {
  using L = Lanes<dtype, width>;
  constexpr std::size_t stride = L::step > 64 ? L::step : 64;
  std::size_t offset = 0;
  for (; offset + stride <= bytes; offset += stride) {
    const std::size_t ahead = offset + lookahead < bytes ? offset + lookahead : offset;
    __builtin_prefetch(first + ahead);
    __builtin_prefetch(second + ahead);
    for (std::size_t step = 0; step < stride; step += L::step) {
      typename L::Value total[2];
      typename L::Value next[2];
      L::load(total, first + offset + step);
      L::load(next, second + offset + step);
      combine<typename L::Scalar>(Reduction::sum, total[0], next[0]);
      combine<typename L::Scalar>(Reduction::sum, total[1], next[1]);
      L::store(out + offset + step, total);
      if (copy != nullptr) L::store(copy + offset + step, total);
    }
  }
  return offset;
}

template <DType dtype, std::size_t width>
inline std::size_t reduce_vectors(Reduction reduction, std::span<const std::byte* const> sources,
                                  std::byte* out, std::byte* copy, std::size_t bytes) {
  std::size_t done = 0;
  if constexpr (Lanes<dtype, width>::count == 2) {
    if (reduction == Reduction::sum && sources.size() == 2)
      done = sum_two<dtype, width>(sources[0], sources[1], out, copy, bytes);
  }
  return reduce_steps<dtype, width>(reduction, sources, out, copy, done, bytes);
}

/// The widest vectors that a kernel can use, in bytes.
enum class Width : std::size_t { portable = 16, avx2 = 32, avx512 = 64 };

template <DType dtype>
struct Kernels {
  using Sources = std::span<const std::byte* const>;

  [[gnu::flatten]] static std::size_t portable(Reduction reduction, Sources sources, std::byte* out,
                                               std::byte* copy, std::size_t bytes) {
    return reduce_steps<dtype, 16>(reduction, sources, out, copy, 0, bytes);
  }
#if defined(__x86_64__)
  [[gnu::flatten, gnu::target("avx2,f16c")]] static std::size_t avx2(Reduction reduction, Sources sources,
                                                                     std::byte* out, std::byte* copy,
                                                                     std::size_t bytes) {
    return reduce_vectors<dtype, 32>(reduction, sources, out, copy, bytes);
  }
  [[gnu::flatten, gnu::target("avx512f,avx512bw,avx512dq,f16c")]] static std::size_t avx512(
      Reduction reduction, Sources sources, std::byte* out, std::byte* copy, std::size_t bytes) {
    return reduce_vectors<dtype, 64>(reduction, sources, out, copy, bytes);
  }
#endif

  [[gnu::flatten]] static void with(Width width, Reduction reduction, Sources sources, std::byte* out,
                                    std::byte* copy, std::size_t bytes) {
    if (bytes >= 32 || reduction != Reduction::sum || sources.size() != 2)
      return in_general(width, reduction, sources, out, copy, bytes);
    const std::byte* const two[]{sources[0], sources[1]};
    reduce_steps<dtype, 0>(Reduction::sum, two, out, copy, 0, bytes);
  }

  [[gnu::noinline]] static void in_general([[maybe_unused]] Width width, Reduction reduction, Sources sources,
                                           std::byte* out, std::byte* copy, std::size_t bytes) {
    std::size_t done = 0;
    // No processor divides integer vectors.
    if (bytes >= 32 && !(std::is_integral_v<Stored<dtype>> && reduction == Reduction::avg)) {
      for (const std::byte* source : sources) {
        for (std::size_t at = 0; at < bytes && at < lookahead; at += 64) __builtin_prefetch(source + at);
      }
      auto* vectorised = portable;
#if defined(__x86_64__)
      const bool compares = reduction == Reduction::min || reduction == Reduction::max;
      if (width != Width::portable) vectorised = width == Width::avx512 && !compares ? avx512 : avx2;
#endif
      done = vectorised(reduction, sources, out, copy, bytes);
    }
    reduce_steps<dtype, 0>(reduction, sources, out, copy, done, bytes);
  }
};

inline Width widest() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) return Width::avx512;
  if (__builtin_cpu_supports("avx2")) return Width::avx2;
#endif
  return Width::portable;
}

/// The Kernel of a dtype, with the widest vectors that this processor has.
template <DType dtype>
void reduce(Reduction reduction, std::span<const std::byte* const> sources, std::byte* out, std::byte* copy,
            std::size_t bytes) {
  Kernels<dtype>::with(widest(), reduction, sources, out, copy, bytes);
}

}  // namespace tutti::detail::cpu
