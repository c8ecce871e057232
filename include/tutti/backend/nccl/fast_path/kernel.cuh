#pragma once

#include <cstdint>

#include <tutti/backend/nccl/fast_path/kernel_body.hpp>
#include <tutti/backend/nccl/kernels/thread_block.cuh>

namespace tutti::detail::fast_path {

inline constexpr std::uint32_t threads_per_block = nccl::max_threads_per_block;

/// A template only so that a header can define it. `__grid_constant__` saves a copy for each thread.
template <Object Block>
__global__ void __launch_bounds__(threads_per_block, 1)
    run_collective(const __grid_constant__ KernelArgs args) {
  const Block block;
  KernelBody<Block>{block, args}.run();
}

inline const void* kernel_address() {
  void (*const kernel)(KernelArgs) = run_collective<nccl::CudaThreadBlock>;
  return reinterpret_cast<const void*>(kernel);
}

template <RowKernel Epilogue>
__global__ void __launch_bounds__(threads_per_block, 1)
    run_with_epilogue(const __grid_constant__ KernelArgs args, const __grid_constant__ Epilogue epilogue) {
  const nccl::CudaThreadBlock block;
  KernelBody<nccl::CudaThreadBlock>{block, args}.run(epilogue);
}

template <RowKernel Epilogue>
const void* kernel_address_with() {
  void (*const kernel)(KernelArgs, Epilogue) = run_with_epilogue<Epilogue>;
  return reinterpret_cast<const void*>(kernel);
}

}  // namespace tutti::detail::fast_path
