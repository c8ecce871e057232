#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <span>
#include <type_traits>

#include <tutti/backend/cpu/cache.hpp>
#include <tutti/backend/cpu/lanes.hpp>
#include <tutti/backend/cpu/nan_watch.hpp>
#include <tutti/backend/cpu/narrow_sum.hpp>
#include <tutti/backend/cpu/vector_width.hpp>
#include <tutti/core/float_mode.hpp>
#include <tutti/core/op.hpp>

// One reduction loop, compiled once for each vector width. Every width, build and FPU mode gives the same
// bits: each element is reduced in rank order, and floats narrower than 32 bits are widened, then rounded
// once.
namespace tutti::detail::cpu {

/// g++ 12 compares wider vectors an element at a time, unless the whole file is compiled for AVX-512.
inline constexpr std::size_t widest_comparison = 32;

template <std::integral Scalar, Object Value>
[[gnu::always_inline]] inline void combine(Reduction reduction, Value& total, const Value& next) {
  // The same bits in a type that wraps around, as signed overflow is undefined.
  using Wraps =
      std::conditional_t<Number<Value>, std::uint64_t, Vector<std::make_unsigned_t<Scalar>, sizeof(Value)>>;
  // NOLINTBEGIN(bugprone-signed-char-misuse)
  if (reduction == Reduction::sum || reduction == Reduction::avg) [[likely]] {
    total = Value(Wraps(total) + Wraps(next));
  } else if (reduction == Reduction::prod) {
    total = Value(Wraps(total) * Wraps(next));
  } else if constexpr (sizeof(Value) <= widest_comparison) {
    if (reduction == Reduction::min) total = next < total ? next : total;
    if (reduction == Reduction::max) total = next > total ? next : total;
  }
  // NOLINTEND(bugprone-signed-char-misuse)
}

template <std::floating_point Scalar, Object Value>
[[gnu::always_inline]] inline void combine(Reduction reduction, Value& total, const Value& next) {
  if (reduction == Reduction::sum) [[likely]] {
    add(total, next);
  } else if (reduction == Reduction::prod) {
    multiply(total, next);
  } else if constexpr (sizeof(Value) <= widest_comparison) {
    reduction == Reduction::min ? keep_extreme<Scalar, true>(total, next)
                                : keep_extreme<Scalar, false>(total, next);
  }
}

/// Averages the elements in [offset, end), some of whose sums are not finite. Such an element's values are
/// first divided by a power of two that exceeds their number, so the average of finite values is finite.
template <DType dtype>
[[gnu::noinline, gnu::cold]] void average_large_values(std::span<const std::byte* const> sources,
                                                       std::byte* out, std::byte* copy, std::size_t offset,
                                                       std::size_t end) {
  using L = Lanes<dtype, 0>;
  using Scalar = typename L::Scalar;
  const auto ranks = static_cast<Scalar>(sources.size());
  const auto power = static_cast<Scalar>(std::bit_floor(2 * sources.size()));
  for (; offset < end; offset += L::step) {
    Scalar total;
    L::load(&total, sources[0] + offset);
    Scalar scaled = total;
    divide<Scalar>(scaled, power);
    for (const std::byte* source : sources.subspan(1)) {
      Scalar next;
      L::load(&next, source + offset);
      add(total, next);
      divide<Scalar>(next, power);
      add(scaled, next);
    }
    const bool overflows = !is_finite<Scalar>(total);
    Scalar& average = overflows ? scaled : total;
    divide<Scalar>(average, ranks);
    if (overflows) multiply(average, power);
    L::store(out + offset, &average);
    if (copy != nullptr) L::store(copy + offset, &average);
  }
}

/// Combines one step of all sources into `total`.
template <DType dtype, std::size_t width>
[[gnu::always_inline]] inline void combine_sources(Reduction reduction,
                                                   std::span<const std::byte* const> sources,
                                                   const std::byte* first, std::size_t offset,
                                                   std::size_t bytes,
                                                   typename Lanes<dtype, width>::Value* total) {
  using L = Lanes<dtype, width>;
  const std::size_t ahead =
      width != 0 && offset + prefetch_distance < bytes ? offset + prefetch_distance : offset;
  __builtin_prefetch(first + ahead);
  L::load(total, first + offset);
  for (std::size_t source = 1; source < sources.size(); ++source) {
    typename L::Value next[2];
    __builtin_prefetch(sources[source] + ahead);
    L::load(next, sources[source] + offset);
    combine<typename L::Scalar>(reduction, total[0], next[0]);
    if constexpr (L::count == 2) combine<typename L::Scalar>(reduction, total[1], next[1]);
  }
}

/// `reduce_steps` for an average of floats.
template <DType dtype, std::size_t width>
[[gnu::always_inline]] inline std::size_t average_steps(std::span<const std::byte* const> sources,
                                                        std::byte* out, std::byte* copy, std::size_t offset,
                                                        std::size_t bytes) {
  using L = Lanes<dtype, width>;
  using Scalar = typename L::Scalar;
  using Value = typename L::Value;
  // Multiplying by the reciprocal of a power of two is faster than dividing, and gives the same bits.
  const bool multiplies = std::has_single_bit(sources.size());
  const auto ranks = static_cast<Scalar>(static_cast<int>(sources.size()));
  Scalar reciprocal = 1;
  divide<Scalar>(reciprocal, ranks);
  const Value operand = Value{} + (multiplies ? reciprocal : ranks);
  const std::byte* const first = sources[0];
  for (; offset + L::step <= bytes; offset += L::step) {
    Value total[2];
    combine_sources<dtype, width>(Reduction::sum, sources, first, offset, bytes, total);
    Value both = total[0];
    if constexpr (L::count == 2) add(both, total[1]);
    if (!is_finite<Scalar>(both)) [[unlikely]] {
      average_large_values<dtype>(sources, out, copy, offset, offset + L::step);
      continue;
    }
    multiplies ? multiply(total[0], operand) : divide<Scalar>(total[0], operand);
    if constexpr (L::count == 2) multiplies ? multiply(total[1], operand) : divide<Scalar>(total[1], operand);
    L::store(out + offset, total);
    if (copy != nullptr) L::store(copy + offset, total);
  }
  return offset;
}

/// Reduces as many whole steps as lie in [offset, bytes), and returns where it stopped.
template <DType dtype, std::size_t width>
[[gnu::always_inline]] inline std::size_t reduce_steps(Reduction reduction,
                                                       std::span<const std::byte* const> sources,
                                                       std::byte* out, std::byte* copy, std::size_t offset,
                                                       std::size_t bytes) {
  using L = Lanes<dtype, width>;
  using Scalar = typename L::Scalar;
  if (offset + L::step > bytes) return offset;
  if constexpr (std::is_floating_point_v<Scalar>) {
    if (reduction == Reduction::avg) return average_steps<dtype, width>(sources, out, copy, offset, bytes);
  }
  const std::byte* const first = sources[0];
  const std::size_t start = offset;
  NanWatch<dtype, width> nans;
  for (; offset + L::step <= bytes; offset += L::step) {
    typename L::Value total[2];
    combine_sources<dtype, width>(reduction, sources, first, offset, bytes, total);
    if constexpr (std::is_integral_v<Scalar> && width == 0) {
      using Wide = std::conditional_t<std::is_signed_v<Scalar>, std::int64_t, std::uint64_t>;
      if (reduction == Reduction::avg)
        total[0] = static_cast<Scalar>(total[0] / static_cast<Wide>(sources.size()));
    }
    nans.note(total);
    L::store(out + offset, total);
    if (copy != nullptr) L::store(copy + offset, total);
  }
  nans.finish(out, copy, start, offset);
  return offset;
}

/// The commonest case, with no branch left in its loop, since narrow floats are bound by instructions.
template <DType dtype, std::size_t width>
[[gnu::always_inline]] inline std::size_t sum_two(const std::byte* first, const std::byte* second,
                                                  std::byte* out, std::byte* copy, std::size_t bytes) {
  using L = Lanes<dtype, width>;
  constexpr std::size_t stride = L::step > cache_line ? L::step : cache_line;
  std::size_t offset = 0;
  NanWatch<dtype, width> nans;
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
      nans.note(total);
      L::store(out + offset + step, total);
      if (copy != nullptr) L::store(copy + offset + step, total);
    }
  }
  nans.finish(out, copy, 0, offset);
  return offset;
}

#if defined(__x86_64__)
template <DType dtype, std::size_t width>
  requires(sizeof(Stored<dtype>) == 2 && sizeof(typename Lanes<dtype, width>::Value) == 32)
[[gnu::always_inline]] inline std::size_t sum_two(const std::byte* first, const std::byte* second,
                                                  std::byte* out, std::byte* copy, std::size_t bytes) {
  return NarrowSum<dtype>::run(first, second, out, copy, bytes);
}
#endif

template <DType dtype, std::size_t width>
[[gnu::always_inline]] inline std::size_t reduce_vectors(Reduction reduction,
                                                         std::span<const std::byte* const> sources,
                                                         std::byte* out, std::byte* copy, std::size_t bytes) {
  if constexpr (Lanes<dtype, width>::count == 2) {
    if (reduction == Reduction::sum) {
      const std::size_t done =
          sources.size() == 2 ? sum_two<dtype, width>(sources[0], sources[1], out, copy, bytes) : 0;
      return reduce_steps<dtype, width>(Reduction::sum, sources, out, copy, done, bytes);
    }
  }
  return reduce_steps<dtype, width>(reduction, sources, out, copy, 0, bytes);
}

/// Prefetches what the loops do not. Of two ranks, each next writes to the buffer that it has read, so it
/// takes ownership of a small one at once.
inline void prefetch_operands(std::span<const std::byte* const> sources, const std::byte* out,
                              std::size_t bytes) {
  const bool is_small_pair = sources.size() == 2 && bytes <= prefetch_distance;
  for (const std::byte* source : sources) {
    if (!is_small_pair) {
      prefetch_start(source, bytes, prefetch_distance);
    } else if (source != out) {
      for (std::size_t at = 0; at < bytes; at += cache_line) prefetch_for_write(source + at);
    }
  }
}

/// The reduction of one dtype, for each instruction set.
template <DType dtype>
struct ReduceKernel {
  using Sources = std::span<const std::byte* const>;

  [[gnu::flatten]] static std::size_t portable(Reduction reduction, Sources sources, std::byte* out,
                                               std::byte* copy, std::size_t bytes) {
#if defined(__aarch64__)
    return reduce_vectors<dtype, 16>(reduction, sources, out, copy, bytes);
#else
    return reduce_steps<dtype, 16>(reduction, sources, out, copy, 0, bytes);
#endif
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
    struct AnyMode {};
    [[maybe_unused]] const std::conditional_t<std::is_integral_v<Stored<dtype>>, AnyMode, DefaultFloatMode>
        mode{};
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
      prefetch_operands(sources, out, bytes);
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

}  // namespace tutti::detail::cpu
