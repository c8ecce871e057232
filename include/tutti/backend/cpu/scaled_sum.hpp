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
    auto* vectorised = portable;
#if defined(__x86_64__)
    if (widest_vectors() != VectorWidth::portable) vectorised = avx2;
#endif
    steps<0>(factor, sources, out, copy, vectorised(factor, sources, out, copy, bytes), bytes);
  }

 private:
  /// Sums as many whole steps as lie in [offset, bytes), and returns where it stopped.
  template <std::size_t width>
  static std::size_t steps(double factor, Sources sources, std::byte* out, std::byte* copy,
                           std::size_t offset, std::size_t bytes) {
    using L = Lanes<dtype, width>;
    const auto multiplier = static_cast<typename L::Scalar>(factor);
    for (; offset + L::step <= bytes; offset += L::step) {
      typename L::Value total[L::count];
      typename L::Value next[L::count];
      L::load(total, sources[0] + offset);
      for (auto& value : total) value *= multiplier;
      for (const std::byte* source : sources.subspan(1)) {
        L::load(next, source + offset);
        for (std::size_t lane = 0; lane < L::count; ++lane) total[lane] += next[lane] * multiplier;
      }
      L::store(out + offset, total);
      if (copy != nullptr) L::store(copy + offset, total);
    }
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
