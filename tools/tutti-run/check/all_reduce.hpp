#pragma once

#include <functional>
#include <span>
#include <vector>

#include <tutti/bootstrap/rendezvous.hpp>
#include <tutti/tutti.hpp>
#include "nvidia.hpp"

namespace tutti_run {

/// One rank's part in an all-reduce that `sum` runs in place, which throws unless every element is right.
inline void verify_sum(int rank, int size, const std::function<void(std::span<int>)>& sum) {
  // A broken link between GPUs can pass the small size and corrupt the large one, as they travel differently.
  for (const int count : {8, 1 << 18}) {
    std::vector<int> values(to_size(count));
    for (int index = 0; index < count; ++index) values[to_size(index)] = index % 1009 + rank % 97 + 1;
    sum(values);
    int base = 0;
    for (int other = 0; other < size; ++other) base += other % 97 + 1;
    for (int index = 0; index < count; ++index) {
      if (const int expected = index % 1009 * size + base; values[to_size(index)] != expected) {
        raise(ErrorKind::backend, {"a wrong sum: element ", index, " of ", count, " is ",
                                   values[to_size(index)], ", not ", expected});
      }
    }
  }
}

/// One rank's part in a verified all-reduce on Host.
inline void all_reduce_on_host(const Options& options, int rank, int size) {
  verify_sum(rank, size, [&](std::span<int> values) {
    auto world = init<Host>(options);
    all_reduce(world, values);
  });
}

/// One rank's part in a verified all-reduce on NCCL, after the same rendezvous as in `init`.
inline void all_reduce_on_nccl(const Options& options, int device, ProbeProgress& progress) {
  const CudaRuntime runtime{CudaDriver{progress}.version, progress};
  const NcclLibrary nccl{progress};
  runtime.expect("cudaSetDevice", device);
  const JobConfig job{options};
  NcclLibrary::UniqueId id{};
  if (job.rank == 0) nccl.expect("ncclGetUniqueId", &id);
  progress.set({"the rendezvous"});
  id = ByteReader{run_rendezvous(job, {}, bytes_of(id), Site::current()).root_payload}
           .take<NcclLibrary::UniqueId>();
  void* comm = nullptr;
  nccl.expect("ncclCommInitRank", &comm, job.size, id, job.rank);
  verify_sum(job.rank, job.size, [&](std::span<int> values) {
    void* const on_host = values.data();
    void* const default_stream = nullptr;
    void* buffer = nullptr;
    runtime.expect("cudaMalloc", &buffer, values.size_bytes());
    runtime.expect("cudaMemcpy", buffer, on_host, values.size_bytes(), CudaRuntime::to_device);
    nccl.expect("ncclAllReduce", buffer, buffer, values.size(), NcclLibrary::int32, NcclLibrary::sum, comm,
                default_stream);
    runtime.expect("cudaDeviceSynchronize");
    runtime.expect("cudaMemcpy", on_host, buffer, values.size_bytes(), CudaRuntime::to_host);
    runtime.expect("cudaFree", buffer);
  });
  nccl.expect("ncclCommDestroy", comm);
}

}  // namespace tutti_run
