#pragma once

#include <tutti/backend/cpu/scaled_sum.hpp>

#include "kernel_call.hpp"

namespace kernel_checks {

/// The kernels of one dtype, compiled with the flags of the file that includes this.
template <tutti::Reducible T>
void run_kernel(const Call& call) {
  constexpr tutti::DType dtype = tutti::dtype_v<T>;
  if constexpr (!std::is_integral_v<T>) {
    if (call.scale != nullptr)
      return cpu::ScaledSumKernel<dtype>::run(*call.scale, call.sources, call.out, call.copy, call.bytes);
  }
  cpu::ReduceKernel<dtype>::run(call.width, call.op, call.sources, call.out, call.copy, call.bytes);
}

inline Kernels kernels() {
  return {run_kernel<float>,
          run_kernel<double>,
          run_kernel<tutti::bfloat16>,
          run_kernel<tutti::float16>,
          run_kernel<tutti::float8_e4m3>,
          run_kernel<tutti::float8_e5m2>,
          run_kernel<std::int8_t>,
          run_kernel<std::uint32_t>,
          run_kernel<std::int64_t>};
}

}  // namespace kernel_checks
