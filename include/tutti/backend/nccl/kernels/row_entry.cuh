#pragma once

#include <cstdint>

#include <tutti/backend/nccl/kernels/block_group.hpp>
#include <tutti/backend/nccl/kernels/thread_block.cuh>

namespace tutti::detail::nccl {

inline constexpr std::uint32_t threads_per_row = 256;

template <RowKernel Kernel>
__global__ void __launch_bounds__(threads_per_row) run_rows(const __grid_constant__ Kernel kernel) {
  run_rows_of(CudaThreadBlock{}, gridDim.x, kernel);
}

template <RowKernel Kernel>
const void* row_kernel_address() {
  void (*const kernel)(Kernel) = run_rows<Kernel>;
  return reinterpret_cast<const void*>(kernel);
}

}  // namespace tutti::detail::nccl
