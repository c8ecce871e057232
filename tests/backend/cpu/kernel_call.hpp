#pragma once

#include <tutti/backend/cpu/reduce.hpp>

namespace kernel_checks {

namespace cpu = tutti::detail::cpu;
using tutti::Reduction;

struct Call {
  cpu::VectorWidth width;
  Reduction op;
  const double* scale;  ///< makes it a scaled sum
  std::span<const std::byte* const> sources;
  std::byte* out;
  std::byte* copy;
  std::size_t bytes;
};

using Kernel = void (*)(const Call&);

struct Kernels {
  Kernel float32, float64, bfloat16, float16, float8_e4m3, float8_e5m2, int8, uint32, int64;
};

}  // namespace kernel_checks
