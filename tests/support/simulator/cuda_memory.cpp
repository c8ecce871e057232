// Allocating, copying and filling. Freed memory is never used again, so that a late access faults.
#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstring>

#include "address_space.hpp"
#include "functions.hpp"

namespace simulator {
namespace {

cudaError_t allocate(void** pointer, std::size_t bytes) {
  bytes = std::max<std::size_t>(bytes, 1);
  *pointer = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (*pointer == MAP_FAILED) return cudaErrorMemoryAllocation;
  AddressSpace::instance().add(*pointer, bytes);
  return cudaSuccess;
}

cudaError_t deallocate(void* pointer) {
  return pointer == nullptr || AddressSpace::instance().remove(pointer) ? cudaSuccess : cudaErrorInvalidValue;
}

/// Tells the double of a call that is unsafe during a capture. It spoils the captures that CUDA would.
cudaError_t make_unsafe_call() { return cudaFreeHost(nullptr); }

cudaError_t allocate_unsafely(void** pointer, std::size_t bytes) {
  const cudaError_t status = make_unsafe_call();
  return status != cudaSuccess ? status : allocate(pointer, bytes);
}

cudaError_t deallocate_unsafely(void* pointer) {
  const cudaError_t status = pointer == nullptr ? cudaSuccess : make_unsafe_call();
  return status != cudaSuccess ? status : deallocate(pointer);
}

void copy(void* to, const void* from, std::size_t bytes) {
  if (!program_memory_at(to) && !program_memory_at(from)) std::memmove(to, from, bytes);
}

void fill(void* start, int value, std::size_t bytes) {
  if (program_memory_at(start)) return;
  // NCCL clears buffers of megabytes that only its kernels would use. Dropping their pages is far cheaper.
  const std::size_t whole_pages = value == 0 ? bytes / 4096 * 4096 : 0;
  const std::size_t dropped =
      whole_pages > 0 && madvise(start, whole_pages, MADV_REMOVE) == 0 ? whole_pages : 0;
  std::memset(static_cast<std::byte*>(start) + dropped, value, bytes - dropped);
}

cudaError_t describe_pointer(cudaPointerAttributes* attributes, void* pointer) {
  const std::optional<Range> range = AddressSpace::instance().find(pointer);
  if (!range) return cudaPointerGetAttributes(attributes, pointer);
  *attributes = {};
  attributes->type = cudaMemoryTypeDevice;
  attributes->device = range->device;
  attributes->devicePointer = pointer;
  return cudaSuccess;
}

/// How ranks share buffers with NCCL_CUMEM_ENABLE=0. Only kernels would use them, so the importer gets memory
/// of its own.
void add_ipc(Functions& cuda) {
  cuda.add_cuda("cudaIpcGetMemHandle", [](cudaIpcMemHandle_t* handle, void* pointer) {
    const std::optional<Range> range = any_memory_at(pointer);
    if (!range) return cudaErrorInvalidValue;
    *handle = {};
    std::memcpy(handle->reserved, &range->bytes, sizeof range->bytes);
    return cudaSuccess;
  });
  cuda.add_cuda("cudaIpcOpenMemHandle", [](void** pointer, cudaIpcMemHandle_t handle) {
    std::size_t bytes = 0;
    std::memcpy(&bytes, handle.reserved, sizeof bytes);
    return allocate(pointer, bytes);
  });
  cuda.add_cuda("cudaIpcCloseMemHandle", [](void* pointer) { return deallocate(pointer); });
}

}  // namespace

void add_memory_functions(Functions& cuda) {
  using std::size_t;
  cuda.add_cuda("cudaMalloc", [](void** pointer, size_t bytes) { return allocate_unsafely(pointer, bytes); });
  cuda.add_cuda("cudaHostAlloc",
                [](void** pointer, size_t bytes) { return allocate_unsafely(pointer, bytes); });
  cuda.add_cuda("cudaMallocHost",
                [](void** pointer, size_t bytes) { return allocate_unsafely(pointer, bytes); });
  cuda.add_cuda("cudaFree", [](void* pointer) { return deallocate_unsafely(pointer); });
  cuda.add_cuda("cudaFreeHost", [](void* pointer) { return deallocate_unsafely(pointer); });
  cuda.add_cuda("cudaMallocAsync", [](void** pointer, size_t bytes) { return allocate(pointer, bytes); });
  cuda.add_cuda("cudaMallocFromPoolAsync",
                [](void** pointer, size_t bytes) { return allocate(pointer, bytes); });
  cuda.add_cuda("cudaFreeAsync", [](void* pointer) { return deallocate(pointer); });
  cuda.add_cuda("cudaMemcpy", [](void* to, const void* from, size_t bytes) { copy(to, from, bytes); });
  cuda.add_cuda("cudaMemcpyAsync", [](void* to, const void* from, size_t bytes) { copy(to, from, bytes); });
  cuda.add_cuda("cudaMemset", [](void* start, int value, size_t bytes) { fill(start, value, bytes); });
  cuda.add_cuda("cudaMemsetAsync", [](void* start, int value, size_t bytes) { fill(start, value, bytes); });
  cuda.add_cuda("cudaHostGetDevicePointer", [](void** on_device, void* on_host) { *on_device = on_host; });
  cuda.add_cuda("cudaPointerGetAttributes", [](cudaPointerAttributes* attributes, void* pointer) {
    return describe_pointer(attributes, pointer);
  });
  // NCCL copies only the program's data in batches.
  cuda.add_cuda_no_ops({"cudaHostRegister", "cudaHostUnregister", "cudaMemcpyBatchAsync"});
  add_ipc(cuda);
}

}  // namespace simulator
