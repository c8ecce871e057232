#pragma once

// The CPU kernels against a plain loop and against known results, bit for bit, in two FPU modes.

#include <cfenv>
#include <cmath>
#include <cstring>
#include <random>
#include <string>
#include <vector>

#include "kernel_call.hpp"

namespace kernel_checks {

/// Rounds down, flushes subnormal numbers as -ffast-math's start-up code does, and traps where it can.
inline void enter_hostile_mode() {
  std::fesetround(FE_DOWNWARD);
  feenableexcept(FE_INVALID | FE_OVERFLOW);
#if defined(__x86_64__)
  __builtin_ia32_ldmxcsr(__builtin_ia32_stmxcsr() | 0x8040);
#elif defined(__aarch64__)
  // The other two bits choose one default NaN, and a float16 without infinities.
  asm volatile("mrs x0, fpcr; orr x0, x0, #0x7000000; msr fpcr, x0" : : : "x0", "memory");
#endif
}

inline bool rounds_down() {
  const volatile float one = 1;
  const volatile float tiny = 1e-10F;
  const volatile float difference = one - tiny;
  return difference < 1;
}

template <tutti::Reducible T>
T with_bits(std::uint64_t bits) {
  T value;
  std::memcpy(static_cast<void*>(&value), &bits, sizeof value);
  return value;
}

/// The one NaN that reductions give.
template <tutti::Reducible T>
T canonical_nan() {
  return with_bits<T>(UINT64_MAX >> (65 - 8 * sizeof(T)));
}

/// Collects what one dtype's kernel gets wrong.
template <tutti::Reducible T>
class Checker {
 public:
  using Inputs = std::vector<std::vector<T>>;

  Checker(Kernel kernel, cpu::VectorWidth width, std::string& wrong)
      : kernel_{kernel}, width_{width}, wrong_{wrong} {}

  /// The sum of two ranks has loops of its own, one of them for a few elements.
  void check_random_bits() const {
    check_random_bits(3, 2048 + 37);
    check_random_bits(4, 512 + 5);
    check_random_bits(2, 2048 + 57);
    check_random_bits(2, 3);
  }

  /// Each rank has one value, in enough elements for the widest vectors and a tail.
  void check_known(Reduction op, const std::vector<T>& values, T expected,
                   const double* scale = nullptr) const {
    constexpr std::size_t count = 67;
    Inputs inputs;
    for (const T value : values) inputs.emplace_back(count, value);
    check(op, scale, inputs, std::vector<T>(count, expected));
  }

  /// A loop over vectors must find a NaN in any one of its lanes.
  void check_lone_nans() const {
    constexpr std::size_t count = 64;
    for (std::size_t index = 0; index < count; ++index) {
      Inputs inputs(2, std::vector<T>(count, 1.0F));
      std::vector<T> expected(count, 2.0F);
      inputs[0][index] = with_bits<T>(UINT64_MAX);
      expected[index] = canonical_nan<T>();
      check(tutti::sum, nullptr, inputs, expected);
    }
  }

 private:
  using Wide = std::conditional_t<std::is_arithmetic_v<T>, T, float>;

  static Wide fold(Reduction op, const Inputs& inputs, std::size_t index, Wide factor) {
    using Wraps = std::conditional_t<std::is_integral_v<T>, std::uint64_t, Wide>;
    Wide total{};
    for (std::size_t rank = 0; rank < inputs.size(); ++rank) {
      const volatile auto product =
          static_cast<Wide>(inputs[rank][index] * factor);  // never fused with the sum
      const Wide next = product;
      if (rank == 0 || (op == tutti::min && next < total) || (op == tutti::max && next > total) ||
          ((op == tutti::min || op == tutti::max) && std::isnan(total))) {
        total = next;
      } else if (op == tutti::sum || op == tutti::avg) {
        total = static_cast<Wide>(static_cast<Wraps>(total) + static_cast<Wraps>(next));
      } else if (op == tutti::prod) {
        total = static_cast<Wide>(static_cast<Wraps>(total) * static_cast<Wraps>(next));
      }
    }
    return total;
  }

  static T plain_loop(Reduction op, const Inputs& inputs, std::size_t index, Wide factor) {
    const auto ranks = static_cast<Wide>(inputs.size());
    Wide total = fold(op, inputs, index, factor);
    if (op == tutti::avg) total = static_cast<Wide>(total / ranks);
    if constexpr (!std::is_integral_v<T>) {
      if (op == tutti::avg && !std::isfinite(total))
        total = fold(op, inputs, index, Wide{1} / 256) / ranks * 256;
      if (std::isnan(total)) return canonical_nan<T>();
      if (std::same_as<T, tutti::float8_e5m2> && std::isinf(total))
        return with_bits<T>(total > 0 ? 0x7C : 0xFC);
    }
    return static_cast<T>(total);
  }

  /// Random bits hold infinities, NaNs and subnormal numbers too.
  void check_random_bits(std::size_t ranks, std::size_t count) const {
    std::mt19937_64 random{1};
    Inputs inputs(ranks, std::vector<T>(count));
    for (std::vector<T>& input : inputs) {
      for (T& value : input) value = with_bits<T>(random());
    }
    const auto check_op = [&](Reduction op, const double* scale) {
      std::vector<T> expected(count);
      for (std::size_t index = 0; index < count; ++index)
        expected[index] = plain_loop(op, inputs, index, static_cast<Wide>(scale != nullptr ? *scale : 1));
      check(op, scale, inputs, expected);
    };
    for (const Reduction op : {tutti::sum, tutti::prod, tutti::min, tutti::max, tutti::avg})
      check_op(op, nullptr);
    constexpr double third = 1.0 / 3;
    if (!std::is_integral_v<T>) check_op(tutti::sum, &third);
  }

  /// In place on the last rank's input.
  void check(Reduction op, const double* scale, const Inputs& inputs, const std::vector<T>& expected) const {
    for (const bool hostile : {false, true}) {
      std::vector<T> out = inputs.back();
      std::vector<T> copy(out.size());
      std::vector<const std::byte*> sources;
      for (const std::vector<T>& input : inputs)
        sources.push_back(reinterpret_cast<const std::byte*>(input.data()));
      auto* const first = reinterpret_cast<std::byte*>(out.data());
      sources.back() = first;
      const std::size_t bytes = out.size() * sizeof(T);
      if (hostile) enter_hostile_mode();
      kernel_({width_, op, scale, sources, first, reinterpret_cast<std::byte*>(copy.data()), bytes});
      const bool keeps_mode = rounds_down() == hostile;
      std::fesetenv(FE_DFL_ENV);
      const void* const want = expected.data();
      if (keeps_mode && std::memcmp(first, want, bytes) == 0 && std::memcmp(copy.data(), want, bytes) == 0)
        continue;
      wrong_ += std::string{scale != nullptr ? "scaled " : ""} + name_of(op) + " of " +
                std::to_string(out.size()) + " " + name_of(tutti::dtype_v<T>) + " on " +
                std::to_string(inputs.size()) + " ranks" + (hostile ? " in the hostile mode\n" : "\n");
    }
  }

  Kernel kernel_;
  cpu::VectorWidth width_;
  std::string& wrong_;
};

/// `largest` is the bits of the largest finite value.
template <tutti::Reducible T>
Checker<T> check_floats(Kernel kernel, cpu::VectorWidth width, std::string& wrong, std::uint64_t largest) {
  const Checker<T> checker{kernel, width, wrong};
  checker.check_random_bits();
  checker.check_lone_nans();
  const T nan = with_bits<T>(UINT64_MAX);
  const T one = 1.0F;
  const T three = 3.0F;
  for (const std::vector<T>& values : {std::vector{nan, one, three}, {one, nan, three}, {three, one, nan}}) {
    checker.check_known(tutti::min, values, one);
    checker.check_known(tutti::max, values, three);
    checker.check_known(tutti::sum, values, canonical_nan<T>());
  }
  checker.check_known(tutti::min, {nan, nan}, canonical_nan<T>());
  checker.check_known(tutti::max, {static_cast<T>(-0.0F), T{}}, static_cast<T>(-0.0F));
  checker.check_known(tutti::min, {T{}, static_cast<T>(-0.0F)}, T{});
  checker.check_known(tutti::sum, {static_cast<T>(-0.0F), static_cast<T>(-0.0F)}, static_cast<T>(-0.0F));
  checker.check_known(tutti::sum, {with_bits<T>(1), with_bits<T>(1)}, with_bits<T>(2));
  checker.check_known(tutti::avg, std::vector(3, with_bits<T>(1)), with_bits<T>(1));
  checker.check_known(tutti::avg, std::vector(4, with_bits<T>(largest)), with_bits<T>(largest));
  constexpr double third = 1.0 / 3;
  checker.check_known(tutti::sum, {static_cast<T>(0.1F), static_cast<T>(-0.1F)}, T{}, &third);
  if (!std::same_as<T, tutti::float8_e4m3>) {
    const T infinity = with_bits<T>(largest + 1);
    const T below_all = with_bits<T>(largest + 1 + (std::uint64_t{1} << (8 * sizeof(T) - 1)));
    checker.check_known(tutti::max, {one, infinity}, infinity);
    checker.check_known(tutti::sum, {infinity, below_all}, canonical_nan<T>());
    checker.check_known(tutti::avg, {with_bits<T>(largest), with_bits<T>(largest), below_all}, below_all);
  }
  return checker;
}

/// A line for each wrong result.
inline std::string check_kernels(const Kernels& kernels, cpu::VectorWidth width) {
  std::fesetenv(FE_DFL_ENV);
  std::string wrong;
  check_floats<float>(kernels.float32, width, wrong, 0x7F7F'FFFF);
  check_floats<double>(kernels.float64, width, wrong, 0x7FEF'FFFF'FFFF'FFFF);
  check_floats<tutti::bfloat16>(kernels.bfloat16, width, wrong, 0x7F7F)
      .check_known(tutti::avg, std::vector<tutti::bfloat16>(4, 1e38F), 1e38F);
  const auto subnormal = with_bits<tutti::float16>(0x0200);
  check_floats<tutti::float16>(kernels.float16, width, wrong, 0x7BFF)
      .check_known(tutti::sum, {subnormal, subnormal}, with_bits<tutti::float16>(0x0400));
  check_floats<tutti::float8_e4m3>(kernels.float8_e4m3, width, wrong, 0x7E);
  check_floats<tutti::float8_e5m2>(kernels.float8_e5m2, width, wrong, 0x7B);
  Checker<std::int8_t>{kernels.int8, width, wrong}.check_random_bits();
  Checker<std::uint32_t>{kernels.uint32, width, wrong}.check_random_bits();
  Checker<std::int64_t>{kernels.int64, width, wrong}.check_random_bits();
  return wrong;
}

}  // namespace kernel_checks
