// First on the include path, this gives <tutti/nccl.cuh> a kernel that the double runs on host threads.
#pragma once

#include <functional>
#include <span>

#include "backend/fast_path/host_block.hpp"
#include "support/double/control.hpp"

namespace tutti::detail::fast_path {

using host_kernel::threads_per_block;

/// The same arguments with addresses that the host can use.
inline KernelArgs on_the_host(KernelArgs args) {
  DeviceComm& comm = args.comm;
  const std::size_t staging = std::size_t{2} * args.plan.blocks * comm.staging_packs * pack_bytes;
  for (BarrierFlagTable*& memory : std::span{comm.memory, comm.ranks})
    memory =
        reinterpret_cast<BarrierFlagTable*>(doubled::storage_of(memory, sizeof(BarrierFlagTable) + staging));
  comm.status = reinterpret_cast<KernelStatus*>(doubled::storage_of(comm.status, sizeof(KernelStatus)));
  const std::size_t parts_in = args.plan.algorithm == Algorithm::reduce_scatter ? comm.ranks : 1;
  const std::size_t parts_out = args.plan.algorithm == Algorithm::all_gather ? comm.ranks : 1;
  for (PackedTensor& tensor : std::span{args.plan.tensors, args.plan.tensor_count}) {
    tensor.in = doubled::storage_of(tensor.in, tensor.bytes * parts_in);
    tensor.out = doubled::storage_of(tensor.out, tensor.bytes * parts_out);
  }
  return args;
}

inline const void* kernel_address() {
  const doubled::HostKernel kernel = [](dim3 /*blocks*/, dim3 /*threads*/, void** arguments) {
    return std::function<void()>{
        [args = *static_cast<const KernelArgs*>(arguments[0])] { host_kernel::launch(on_the_host(args)); }};
  };
  return reinterpret_cast<const void*>(kernel);
}

template <RowKernel Epilogue>
const void* kernel_address_with() {
  const doubled::HostKernel kernel = [](dim3 /*blocks*/, dim3 /*threads*/, void** arguments) {
    return std::function<void()>{[args = *static_cast<const KernelArgs*>(arguments[0]),
                                  epilogue = *static_cast<const Epilogue*>(arguments[1])] {
      host_kernel::launch(on_the_host(args), doubled::with_storage_addresses(epilogue));
    }};
  };
  return reinterpret_cast<const void*>(kernel);
}

}  // namespace tutti::detail::fast_path
