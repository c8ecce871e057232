#pragma once

#include <cstddef>
#include <span>

#include <tutti/backend/cpu/reduce.hpp>

namespace tutti::detail::cpu {

/// The ScaledKernel of a floating-point dtype. Like a plain sum it goes in rank order, and computes floats
/// narrower than 32 bits in 32, so neither the factor nor a product is rounded to them.
template <DType dtype>
class ScaledSumKernel {
 public:
  using Sources = std::span<const std::byte* const>;

  static void run(double factor, Sources sources, std::byte* out, std::byte* copy, std::size_t bytes) {
    const DefaultFloatMode mode;
    asm volatile("" : "+m"(factor));  // so that it is rounded in that mode
    auto* vectorised = portable;
#if defined(__x86_64__)
    if (widest_vectors() != VectorWidth::portable) vectorised = avx2;
#endif
    steps<0>(factor, sources, out, copy, vectorised(factor, sources, out, copy, bytes), bytes);
  }

 private:
  /// Sums as many whole steps as lie in [offset, bytes), and returns where it stopped.
  template <std::size_t width>
  [[gnu::always_inline]] static std::size_t steps(double factor, Sources sources, std::byte* out,
                                                  std::byte* copy, std::size_t offset, std::size_t bytes) {
    using L = Lanes<dtype, width>;
    // Subtracting zero gives each lane the factor, and keeps the sign of a factor of zero.
    const typename L::Value multiplier = static_cast<typename L::Scalar>(factor) - typename L::Value{};
    const std::size_t start = offset;
    NanWatch<dtype, width> nans;
    for (; offset + L::step <= bytes; offset += L::step) {
      typename L::Value total[2];
      typename L::Value next[2];
      L::load(total, sources[0] + offset);
      multiply(total[0], multiplier);
      if constexpr (L::count == 2) multiply(total[1], multiplier);
      for (const std::byte* source : sources.subspan(1)) {
        L::load(next, source + offset);
        multiply(next[0], multiplier);
        add(total[0], next[0]);
        if constexpr (L::count == 2) {
          multiply(next[1], multiplier);
          add(total[1], next[1]);
        }
      }
      nans.note(total);
      L::store(out + offset, total);
      if (copy != nullptr) L::store(copy + offset, total);
    }
    nans.finish(out, copy, start, offset);
    return offset;
  }

  [[gnu::flatten]] static std::size_t portable(double factor, Sources sources, std::byte* out,
                                               std::byte* copy, std::size_t bytes) {
    return steps<16>(factor, sources, out, copy, 0, bytes);
  }
#if defined(__x86_64__)
  [[gnu::flatten, gnu::target("avx2,f16c")]] static std::size_t avx2(double factor, Sources sources,
                                                                     std::byte* out, std::byte* copy,
                                                                     std::size_t bytes) {
    return steps<32>(factor, sources, out, copy, 0, bytes);
  }
#endif
};

}  // namespace tutti::detail::cpu
