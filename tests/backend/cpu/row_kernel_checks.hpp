#pragma once

// The row kernels against the standard library and the scalar conversions, in the hostile FPU mode.

#include <bit>
#include <cmath>
#include <random>
#include <string>
#include <vector>

#include "kernel_checks.hpp"
#include "sample_row_kernels.hpp"

namespace kernel_checks {

inline std::string check_softmax(const RowKernels& kernels, cpu::VectorWidth width) {
  constexpr std::size_t rows = 500, columns = 109;
  std::minstd_rand random{1};
  std::vector<float> in(rows * columns);
  for (float& value : in) value = static_cast<float>(random() % (86 << 24)) * -0x1p-24F;
  for (std::size_t row = 0; row < rows; ++row) in[row * columns + row % columns] = 0;

  std::vector<float> out(in.size() + rows);
  std::vector<tutti::bfloat16> brains(in.size());
  std::vector<tutti::float16> halves(in.size());
  enter_hostile_mode();
  kernels.softmax(
      width, {rows, columns, in.data(), out.data(), brains.data(), halves.data(), out.data() + in.size()});
  std::fesetenv(FE_DFL_ENV);
  for (std::size_t index = 0; index < in.size(); ++index) {
    if (std::abs(out[index] / std::exp(double{in[index]}) - 1) > 0x1p-22 ||
        brains[index].bits != tutti::bfloat16{out[index]}.bits ||
        halves[index].bits != tutti::float16{out[index]}.bits)
      return "exp(" + std::to_string(in[index]) + ")\n";
  }

  // What the portable kernel gives on x86-64. Every width, processor and compiler must give the same bits.
  constexpr std::uint64_t expected = 10'634'979'730'103'911'757U;
  std::uint64_t digest = 0;
  for (const float value : out) digest = digest * 1'000'003 + std::bit_cast<std::uint32_t>(value);
  return digest == expected ? "" : "the digest of softmax, " + std::to_string(digest) + "\n";
}

/// A row kernel may give any NaN.
template <tutti::Reducible T>
bool is_rounded(float value, T narrow, float wide) {
  if (std::isnan(value)) return std::isnan(static_cast<float>(narrow)) && std::isnan(wide);
  return narrow.bits == T{value}.bits &&
         std::bit_cast<std::uint32_t>(wide) == std::bit_cast<std::uint32_t>(static_cast<float>(narrow));
}

/// Each sign and exponent, with fractions at and beside the ties of both dtypes.
inline std::string check_round_trip(const RowKernels& kernels, cpu::VectorWidth width) {
  std::vector<float> in;
  for (std::uint32_t high = 0; high < 512; ++high) {
    for (const std::uint32_t fraction :
         {0U, 0x1000U, 0x3000U, 0x8000U, 0x1'8000U, 0x40'0000U, 0x7F'8000U, 0x7F'F000U}) {
      for (const std::uint32_t step : {0U, 1U, 2U})
        in.push_back(with_bits<float>((high << 23) + fraction + step - 1));
    }
  }
  const std::size_t count = in.size();
  std::vector<tutti::bfloat16> brains(count);
  std::vector<tutti::float16> halves(count);
  std::vector<float> from_brains(count), from_halves(count);
  enter_hostile_mode();
  kernels.round_trip(width, {1, std::ssize(in), in.data(), brains.data(), halves.data(), from_brains.data(),
                             from_halves.data()});
  std::fesetenv(FE_DFL_ENV);
  for (std::size_t index = 0; index < count; ++index) {
    if (!is_rounded(in[index], brains[index], from_brains[index]) ||
        !is_rounded(in[index], halves[index], from_halves[index]))
      return "rounding the bits " + std::to_string(std::bit_cast<std::uint32_t>(in[index])) + "\n";
  }
  return "";
}

/// A line for each wrong kernel.
inline std::string check_row_kernels(const RowKernels& kernels, cpu::VectorWidth width) {
  std::fesetenv(FE_DFL_ENV);
  return check_softmax(kernels, width) + check_round_trip(kernels, width);
}

}  // namespace kernel_checks
