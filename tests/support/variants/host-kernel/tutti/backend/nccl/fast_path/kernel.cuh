// First on the include path, this gives <tutti/nccl.cuh> a kernel that the double runs on host threads.
#pragma once

#include <functional>
#include <span>

#include "backend/fast_path/host_block.hpp"
#include "support/double/control.hpp"

namespace tutti::detail::fast_path {

using host_kernel::threads_per_block;

/// The same job with addresses that the host can use.
inline Job on_the_host(Job job) {
  Wiring& wiring = job.wiring;
  const std::size_t slabs = std::size_t{2} * job.plan.blocks * wiring.slab_packs * pack_bytes;
  for (Lanes*& memory : std::span{wiring.memory, wiring.ranks})
    memory = reinterpret_cast<Lanes*>(doubled::storage_of(memory, sizeof(Lanes) + slabs));
  wiring.notices = reinterpret_cast<Notices*>(doubled::storage_of(wiring.notices, sizeof(Notices)));
  const std::size_t parts_in = job.plan.algorithm == Algorithm::reduce_scatter ? wiring.ranks : 1;
  const std::size_t parts_out = job.plan.algorithm == Algorithm::all_gather ? wiring.ranks : 1;
  for (Tensor& tensor : std::span{job.plan.tensors, job.plan.tensor_count}) {
    tensor.in = doubled::storage_of(tensor.in, tensor.bytes * parts_in);
    tensor.out = doubled::storage_of(tensor.out, tensor.bytes * parts_out);
  }
  return job;
}

inline const void* kernel_address() {
  const doubled::HostKernel kernel = [](dim3 /*blocks*/, dim3 /*threads*/, void** arguments) {
    return std::function<void()>{
        [job = *static_cast<const Job*>(arguments[0])] { host_kernel::launch(on_the_host(job)); }};
  };
  return reinterpret_cast<const void*>(kernel);
}

}  // namespace tutti::detail::fast_path
