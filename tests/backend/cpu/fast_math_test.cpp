// Kernels and loads that are compiled with -ffast-math -march=native give the same bits. This is a program of
// its own, since a linker keeps one copy of each kernel. The plain loops in this file have the usual flags.
#include <array>
#include <cstdint>
#include <cstdio>

#include "kernel_checks.hpp"
#include "row_kernel_checks.hpp"

kernel_checks::Kernels fast_math_kernels();
kernel_checks::RowKernels fast_math_row_kernels();
std::size_t fast_math_convert(const char* from_type, const void* from, const char* to_type, void* to,
                              std::size_t count);

namespace {

/// Subnormal numbers, a negative zero, an infinity, and a value that float16 cannot hold.
bool loads_are_right() {
  const std::uint16_t halves[] = {0x0001, 0x8000, 0x7C00};
  std::array<std::uint32_t, 3> floats{};
  const std::uint16_t brains[] = {0x3380, 0xFF80, 0x4800};
  std::array<std::uint16_t, 3> narrowed{};
  return fast_math_convert("F16", halves, "F32", floats.data(), 3) == 3 &&
         floats == std::array<std::uint32_t, 3>{0x3380'0000, 0x8000'0000, 0x7F80'0000} &&
         fast_math_convert("BF16", brains, "F16", narrowed.data(), 3) == 2 &&
         fast_math_convert("BF16", brains, "F16", narrowed.data(), 2) == 2 && narrowed[0] == 0x0001 &&
         narrowed[1] == 0xFC00;
}

}  // namespace

int main() {
  using tutti::detail::cpu::VectorWidth;
  int status = loads_are_right() ? 0 : 1;
  std::printf("loads: %s\n", status == 0 ? "right" : "wrong");
  for (const VectorWidth width : {VectorWidth::portable, VectorWidth::avx2, VectorWidth::avx512}) {
    if (width > tutti::detail::cpu::widest_vectors()) continue;
    const std::string wrong = kernel_checks::check_kernels(fast_math_kernels(), width) +
                              kernel_checks::check_row_kernels(fast_math_row_kernels(), width);
    std::printf("vectors of %d bytes: %s\n%s", static_cast<int>(width), wrong.empty() ? "right" : "wrong",
                wrong.c_str());
    if (!wrong.empty()) status = 1;
  }
  return status;
}
