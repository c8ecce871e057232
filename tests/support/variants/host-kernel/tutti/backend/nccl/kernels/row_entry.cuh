// First on the include path, this gives <tutti/nccl.cuh> row kernels that the double runs on host threads.
#pragma once

#include <functional>
#include <thread>
#include <vector>

#include <tutti/backend/nccl/kernels/block_group.hpp>

#include "backend/fast_path/host_block.hpp"
#include "support/double/control.hpp"

namespace tutti::detail::nccl {

inline constexpr std::uint32_t threads_per_row = 4;

/// The blocks run one after another, from the last, since a kernel may rely on no order.
template <RowKernel Kernel>
void run_on_host_threads(const Kernel& kernel, std::uint32_t blocks) {
  host_kernel::BlockState state{threads_per_row};
  std::vector<std::jthread> threads;
  for (std::uint32_t thread = 0; thread < threads_per_row; ++thread) {
    threads.emplace_back([&, thread] {
      for (std::uint32_t block = blocks; block-- > 0;)
        run_rows_of(host_kernel::HostBlock{&state, block, thread}, blocks, kernel);
    });
  }
}

template <RowKernel Kernel>
const void* row_kernel_address() {
  const doubled::HostKernel entry = [](dim3 blocks, dim3 /*threads*/, void** arguments) {
    return std::function<void()>{[blocks, kernel = *static_cast<const Kernel*>(arguments[0])] {
      run_on_host_threads(doubled::with_storage_addresses(kernel), blocks.x);
    }};
  };
  return reinterpret_cast<const void*>(entry);
}

}  // namespace tutti::detail::nccl
