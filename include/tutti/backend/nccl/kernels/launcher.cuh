#pragma once

#include <algorithm>
#include <cstdint>

#include <tutti/backend/nccl/engine.hpp>
#include <tutti/backend/nccl/kernels/row_entry.cuh>

namespace tutti::detail::nccl {

template <RowKernel Kernel>
struct RowKernelLauncher {
  /// On the current device. The kernel has at least one row.
  static void launch(Kernel kernel, cudaStream_t stream) {
    const dim3 blocks{static_cast<unsigned>(std::min<std::int64_t>(kernel.rows, 1 << 16))};
    void* arguments[] = {&kernel};
    expect(
        cudaLaunchKernel(row_kernel_address<Kernel>(), blocks, dim3{threads_per_row}, arguments, 0, stream),
        "launch a kernel");
  }
};

}  // namespace tutti::detail::nccl
