// What a test can see of, and do to, the double of the CUDA runtime and NCCL.
//
// A misuse that the real libraries would let pass is a violation: the double prints one line that
// starts with "violation" to stderr, and aborts the process.
//
//   TUTTI_DOUBLE_DEVICES       the number of devices (8)
//   TUTTI_DOUBLE_FIRST_DEVICE  which of the machine's devices this process sees as its device 0 (0)
//   TUTTI_DOUBLE_NETWORK       a folder through which ranks in different network namespaces connect
//   TUTTI_DOUBLE_SEED          decides the delays, the order in groups and when ncclInProgress comes (1)
//   TUTTI_DOUBLE_SM            the compute capability (90)
//   TUTTI_DOUBLE_NCCL_VERSION  what ncclGetVersion reports, such as 21805; newer features then fail
//   TUTTI_DOUBLE_PATIENCE_MS   how long ncclCommDestroy waits before it calls work stuck (20000)
//
// It also obeys CUDA_MODULE_LOADING, NCCL_CHECK_POINTERS, NCCL_COMM_BLOCKING, NCCL_CUMEM_ENABLE, NCCL_HOSTID
// and NCCL_RUNTIME_CONNECT.
#pragma once

#include <cuda_runtime_api.h>
#include <nccl.h>

#include <concepts>
#include <cstddef>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "counters.hpp"

namespace doubled {

/// What this process has done so far.
Counters counters();

/// What this process has made and not yet freed. Default streams do not count.
struct Live {
  std::size_t allocations = 0;
  std::size_t streams = 0;
  std::size_t events = 0;
  std::size_t communicators = 0;
  std::size_t registrations = 0;  ///< of buffers and windows, with the windows that outlived a communicator

  bool operator==(const Live&) const = default;
};
Live live();

/// The last configuration passed to an init or a split, as given. Its strings are copies.
std::optional<ncclConfig_t> last_config();

/// The priority of every stream created so far, oldest first, clamped to the range of -5 to 0.
std::vector<int> stream_priorities();

/// The devices on which this process has created a context, in ascending order.
std::vector<int> devices_with_context();

/// What cudaLaunchKernel takes for a kernel. It copies the arguments, and returns what the stream will run.
using HostKernel = std::function<void()> (*)(dim3 blocks, dim3 threads, void** arguments);

/// For a running kernel: where the `bytes` at `pointer` really are. Its device must be able to reach them.
std::byte* storage_of(const void* pointer, std::size_t bytes);

/// The same for each word of a kernel's argument that is an address in an allocation.
void use_storage_addresses(void* argument, std::size_t bytes);

template <std::copyable Argument>
Argument with_storage_addresses(Argument argument) {
  use_storage_addresses(&argument, sizeof argument);
  return argument;
}

class Task;

/// Keeps whatever is enqueued on `stream` from now on from starting, until it is released or destroyed.
class Hold {
 public:
  explicit Hold(cudaStream_t stream);
  Hold(const Hold&) = delete;
  Hold& operator=(const Hold&) = delete;
  ~Hold() { release(); }

  void release();

 private:
  std::shared_ptr<Task> gate_;
};

/// Fails `comm`, or every communicator if it is null: ncclCommGetAsyncError and later calls give `error`.
void inject_async_error(ncclComm_t comm = nullptr, ncclResult_t error = ncclRemoteError);

/// Lets `skip` calls pass and has the next return `error`. The calls that count are those that
/// communicate, init, split, allocate or register.
void fail_next_nccl_call(ncclResult_t error = ncclSystemError, int skip = 0);

/// Has this process killed when it next enters the entry point of that name, which is a literal.
void die_in(const char* entry_point);

/// From now on CUDA calls return cudaErrorCudartUnloading, and NCCL's ncclUnhandledCudaError.
void unload_runtime();

}  // namespace doubled
