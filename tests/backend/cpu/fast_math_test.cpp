// Kernels that are compiled with -ffast-math -march=native give the same bits. This is a program of its own,
// since a linker keeps one copy of each kernel. The plain loops in this file have the usual flags.
#include <cstdio>

#include "kernel_checks.hpp"

kernel_checks::FloatKernels fast_math_kernels();

int main() {
  using tutti::detail::cpu::VectorWidth;
  int status = 0;
  for (const VectorWidth width : {VectorWidth::portable, VectorWidth::avx2, VectorWidth::avx512}) {
    if (width > tutti::detail::cpu::widest_vectors()) continue;
    const std::string wrong = kernel_checks::check_floats(fast_math_kernels(), width);
    std::printf("vectors of %d bytes: %s\n%s", static_cast<int>(width), wrong.empty() ? "right" : "wrong",
                wrong.c_str());
    if (!wrong.empty()) status = 1;
  }
  return status;
}
