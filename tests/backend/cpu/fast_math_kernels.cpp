// Compiled with -ffast-math -march=native, for fast_math_test.cpp. .ci/check-arm has other flags for it.
#include <tutti/checkpoint/stored_type.hpp>

#include "run_kernel.hpp"
#include "sample_row_kernels.hpp"

kernel_checks::Kernels fast_math_kernels() { return kernel_checks::kernels(); }
kernel_checks::RowKernels fast_math_row_kernels() { return kernel_checks::row_kernels(); }

/// How many of `count` values a load converts before one is out of range.
std::size_t fast_math_convert(const char* from_type, const void* from, const char* to_type, void* to,
                              std::size_t count) {
  using namespace tutti::detail;
  return convert(*stored_type(from_type), static_cast<const std::byte*>(from), *stored_type(to_type),
                 static_cast<std::byte*>(to), count);
}
