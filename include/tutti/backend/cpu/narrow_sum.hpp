#pragma once

#include <cstddef>

#include <tutti/backend/cpu/cache.hpp>
#include <tutti/backend/cpu/lanes.hpp>

namespace tutti::detail::cpu {

#if defined(__x86_64__)
/// The sum of two buffers of 16-bit floats with AVX2. The vector units bound it, so it takes a cache line at
/// a time, and gives what it can to the multipliers, which are otherwise idle.
template <DType dtype>
class NarrowSum {
 public:
  /// Sums the whole cache lines in `bytes`, and returns where it stopped.
  [[gnu::target("avx2,f16c")]] static std::size_t run(const std::byte* first, const std::byte* second,
                                                      std::byte* out, std::byte* copy, std::size_t bytes) {
    // The products of the results are summed here, which finds any NaN in half the instructions of a
    // NanWatch. Infinities can make one too. They start at 1, since subnormal sums are slow.
    Value marks = ones, more_marks = ones;
    std::size_t offset = 0;
    for (; offset + cache_line <= bytes; offset += cache_line) {
      const std::size_t ahead = offset + prefetch_distance < bytes ? offset + prefetch_distance : offset;
      __builtin_prefetch(first + ahead);
      __builtin_prefetch(second + ahead);
      Value low[2], high[2];
      sum_step(low, first + offset, second + offset);
      sum_step(high, first + offset + L::step, second + offset + L::step);
      add_product(marks, low[0], low[1]);
      add_product(more_marks, high[0], high[1]);
      L::store(out + offset, low);
      L::store(out + offset + L::step, high);
      if (copy == nullptr) continue;
      L::store(copy + offset, low);
      L::store(copy + offset + L::step, high);
    }
    Value nans;
    find_nans<float>(nans, marks, more_marks);
    if (has_sign<float>(nans)) [[unlikely]]
      Lanes<dtype, 0>::make_nans_canonical(out, copy, 0, offset);
    return offset;
  }

 private:
  using L = Lanes<dtype, 32>;
  using Value = typename L::Value;
  static_assert(2 * L::step == cache_line);

  static constexpr Value ones{1, 1, 1, 1, 1, 1, 1, 1};

  [[gnu::target("avx2,f16c")]] static void add_product(Value& total, const Value& left, const Value& right) {
    asm("vfmadd231ps {%2, %1, %0|%0, %1, %2}" : "+x"(total) : "x"(left), "x"(right));
  }

  [[gnu::target("avx2,f16c")]] static void sum_step(Value* total, const std::byte* first,
                                                    const std::byte* second) {
    Value next[2];
    L::load(total, first);
    L::load(next, second);
    if constexpr (dtype == DType::float16) {
      // The same bits as a sum. On AMD's processors the conversions keep the adders busy.
      add_product(total[0], next[0], ones);
      add_product(total[1], next[1], ones);
    } else {
      add(total[0], next[0]);
      add(total[1], next[1]);
    }
  }
};
#endif

}  // namespace tutti::detail::cpu
