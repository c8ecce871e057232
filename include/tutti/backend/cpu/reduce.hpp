#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include <tutti/backend/cpu/cache.hpp>
#include <tutti/backend/cpu/lanes.hpp>
#include <tutti/core/op.hpp>

// One reduction loop, compiled once for each vector width. Every width gives the same bits: each
// element is reduced in rank order, and floats narrower than 32 bits are widened, then rounded once.
namespace tutti::detail::cpu {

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
    const std::size_t ahead =
        width != 0 && offset + prefetch_distance < bytes ? offset + prefetch_distance : offset;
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

/// The commonest case, with no branch left in its loop, since narrow floats are bound by instructions.
template <DType dtype, std::size_t width>
inline std::size_t sum_two(const std::byte* first, const std::byte* second, std::byte* out, std::byte* copy,
                           std::size_t bytes) {
  using L = Lanes<dtype, width>;
  constexpr std::size_t stride = L::step > cache_line ? L::step : cache_line;
  std::size_t offset = 0;
  for (; offset + stride <= bytes; offset += stride) {
    const std::size_t ahead = offset + prefetch_distance < bytes ? offset + prefetch_distance : offset;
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
enum class VectorWidth : std::size_t { portable = 16, avx2 = 32, avx512 = 64 };

/// The reduction of one dtype, for each instruction set.
template <DType dtype>
struct ReduceKernel {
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

  /// A sum of two tiny buffers, whose latency matters most, skips the dispatch.
  [[gnu::flatten]] static void run(VectorWidth width, Reduction reduction, Sources sources, std::byte* out,
                                   std::byte* copy, std::size_t bytes) {
    if (bytes >= 32 || reduction != Reduction::sum || sources.size() != 2)
      return dispatch(width, reduction, sources, out, copy, bytes);
    const std::byte* const two[]{sources[0], sources[1]};
    reduce_steps<dtype, 0>(Reduction::sum, two, out, copy, 0, bytes);
  }

  [[gnu::noinline]] static void dispatch([[maybe_unused]] VectorWidth width, Reduction reduction,
                                         Sources sources, std::byte* out, std::byte* copy,
                                         std::size_t bytes) {
    std::size_t done = 0;
    // No processor divides integer vectors.
    if (bytes >= 32 && !(std::is_integral_v<Stored<dtype>> && reduction == Reduction::avg)) {
      for (const std::byte* source : sources) {
        for (std::size_t at = 0; at < bytes && at < prefetch_distance; at += cache_line)
          __builtin_prefetch(source + at);
      }
      auto* vectorised = portable;
#if defined(__x86_64__)
      const bool compares = reduction == Reduction::min || reduction == Reduction::max;
      if (width != VectorWidth::portable)
        vectorised = width == VectorWidth::avx512 && !compares ? avx512 : avx2;
#endif
      done = vectorised(reduction, sources, out, copy, bytes);
    }
    reduce_steps<dtype, 0>(reduction, sources, out, copy, done, bytes);
  }
};

inline VectorWidth widest_vectors() {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) return VectorWidth::avx512;
  if (__builtin_cpu_supports("avx2")) return VectorWidth::avx2;
#endif
  return VectorWidth::portable;
}

}  // namespace tutti::detail::cpu
