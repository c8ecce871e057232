#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#include <tutti/backend/cpu/float_batch.hpp>
#include <tutti/backend/cpu/vector_width.hpp>
#include <tutti/core/float_mode.hpp>

// Runs the kernels of core/row_kernel.hpp, compiled once for each vector width. A batch has 32 lanes at every
// width, and sums take them in one order, so all widths give the same bits.
namespace tutti::detail::cpu {

using OneColumn = ColumnBatch<sizeof(float), 0>;

/// The ThreadGroup of a CPU. It takes a row in batches, and then the rest a column at a time.
template <Columns Batch>
class SimdGroup {
 public:
  using Float = OneColumn::Values;

  static std::int64_t thread() { return 0; }
  static std::int64_t threads() { return 1; }
  static void sync() {}
  static std::uint64_t reduce(std::uint64_t word, const std::copy_constructible auto& /*combine*/) {
    return word;
  }
  static void publish(std::uint64_t* word, std::uint64_t value) { *word = value; }
  static OneColumn column(std::int64_t index) { return {index}; }

  template <std::invocable<OneColumn> Function>
  [[gnu::always_inline]] static void for_each(std::int64_t count, const Function& function) {
    std::int64_t index = 0;
    for (; index + Values::lanes <= count; index += Values::lanes) function(Batch{index});
    for (; index < count; ++index) function(OneColumn{index});
  }

  template <std::invocable<OneColumn> Function>
  [[gnu::always_inline]] static Float sum(std::int64_t count, const Function& function) {
    Values sums = 0.0F;
    std::int64_t index = 0;
    for (; index + Values::lanes <= count; index += Values::lanes) sums = sums + function(Batch{index});
    Float total = add_lanes(sums);
    for (; index < count; ++index) total = total + function(OneColumn{index});
    return total;
  }

  template <std::invocable<OneColumn> Function>
  [[gnu::always_inline]] static std::int32_t greatest(std::int64_t count, const Function& function) {
    typename Values::Words orders{};
    orders += INT32_MIN;  // nvcc 13 crashes on this sum in an initialiser
    std::int64_t index = 0;
    for (; index + Values::lanes <= count; index += Values::lanes)
      function(Batch{index}).raise_orders(orders);
    std::int32_t order = INT32_MIN;
    for (std::size_t lane = 0; lane < Values::part_lanes; ++lane)
      keep_greater<std::int32_t>(order, +orders[lane]);
    for (; index < count; ++index) function(OneColumn{index}).raise_orders(order);
    return order;
  }

  static std::int32_t bits_of(const Float& value) {
    std::int32_t bits = 0;
    read_bits(bits, value.parts[0]);
    return bits;
  }

  static Float from_bits(std::int32_t bits) {
    Float value;
    hide(bits);
    std::memcpy(value.parts, &bits, sizeof bits);
    return value;
  }

  // In double precision, for which compilers substitute no estimate, apart from g++ for a root on AArch64.
  static Float sqrt(const Float& value) {
#if defined(__aarch64__)
    double root = 0;
    asm("fsqrt %d0, %d1" : "=w"(root) : "w"(widen(value)));
    return narrow(root);
#else
    return narrow(__builtin_sqrt(widen(value)));
#endif
  }
  static Float log(const Float& value) { return narrow(__builtin_log(widen(value))); }

  template <Object Any>
  [[gnu::always_inline]] static Any exp(const Any& values) {
    return values.exp();
  }

 private:
  using Values = typename Batch::Values;

  static double widen(const Float& value) {
    double wide = value.parts[0];
    hide(wide);
    return wide;
  }

  static Float narrow(double value) {
    hide(value);
    return static_cast<float>(value);
  }

  [[gnu::always_inline]] static Float add_lanes(const Values& values) {
    Vector<float, 16> fours[8];
    std::memcpy(fours, &values, sizeof fours);
    add(fours[0], fours[4]), add(fours[1], fours[5]), add(fours[2], fours[6]), add(fours[3], fours[7]);
    add(fours[0], fours[2]), add(fours[1], fours[3]), add(fours[0], fours[1]);
    const float lanes[] = {fours[0][0], fours[0][1], fours[0][2], fours[0][3]};
    return (Float{lanes[0]} + lanes[2]) + (Float{lanes[1]} + lanes[3]);
  }
};

/// One kernel, for each instruction set.
template <RowKernel Kernel>
class RowKernelRunner {
 public:
  static void run([[maybe_unused]] VectorWidth width, const Kernel& kernel) {
    const DefaultFloatMode mode;
    auto* vectorised = portable;
#if defined(__x86_64__)
    if (width != VectorWidth::portable) vectorised = width == VectorWidth::avx512 ? avx512 : avx2;
#endif
    // Kernels may name a buffer's elements by another type than the user does, like `long` for `long long`.
    asm volatile("" ::: "memory");
    vectorised(kernel);
    asm volatile("" ::: "memory");
  }

 private:
  /// It works on a copy, which no store can change, so that the members stay in registers.
  template <Columns Batch>
  [[gnu::always_inline]] static void run_rows(const Kernel& original) {
    const Kernel kernel = original;
    for (std::int64_t row = 0; row < kernel.rows; ++row) kernel(SimdGroup<Batch>{}, row);
  }

  [[gnu::flatten]] static void portable(const Kernel& kernel) {
    run_rows<ColumnBatch<16, 0, 1, 2, 3, 4, 5, 6, 7>>(kernel);
  }
#if defined(__x86_64__)
  [[gnu::flatten, gnu::target("avx2,f16c")]] static void avx2(const Kernel& kernel) {
    run_rows<ColumnBatch<32, 0, 1, 2, 3>>(kernel);
  }
  [[gnu::flatten, gnu::target("avx512f,avx512bw,avx512dq,f16c")]] static void avx512(const Kernel& kernel) {
    run_rows<ColumnBatch<64, 0, 1>>(kernel);
  }
#endif
};

}  // namespace tutti::detail::cpu
