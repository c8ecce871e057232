// The driver's virtual memory management, with which NCCL shares buffers between ranks.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>

#include "address_space.hpp"
#include "control.hpp"
#include "functions.hpp"

namespace simulator {
namespace {

/// A CUmemGenericAllocationHandle is the address of a PhysicalMemory, which lives while it is retained or
/// mapped.
class MemoryHandles {
 public:
  static PhysicalMemory* retain(std::shared_ptr<PhysicalMemory> memory) {
    const std::lock_guard lock{instance().mutex_};
    PhysicalMemory* const handle = memory.get();
    instance().references_.emplace(handle, std::move(memory));
    return handle;
  }

  static CUresult release(PhysicalMemory* handle) {
    const std::lock_guard lock{instance().mutex_};
    return instance().references_.extract(handle).empty() ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
  }

 private:
  static MemoryHandles& instance() {
    static auto* const handles = new MemoryHandles;
    return *handles;
  }

  std::mutex mutex_;
  std::multimap<PhysicalMemory*, std::shared_ptr<PhysicalMemory>> references_;
};

CUresult adopt(PhysicalMemory** handle, int file, const CUmemAllocationProp& properties) {
  if (file < 0) return CUDA_ERROR_INVALID_VALUE;
  *handle = MemoryHandles::retain(std::make_shared<PhysicalMemory>(file, properties));
  return CUDA_SUCCESS;
}

void add_physical_memory(Functions& cuda) {
  cuda.add_cuda("cuMemGetAllocationGranularity", [](std::size_t* bytes) { *bytes = std::size_t{2} << 20; });
  cuda.add_cuda("cuMemCreate",
                [](PhysicalMemory** handle, off_t bytes, const CUmemAllocationProp* properties) {
                  const int file = memfd_create("simulated-gpu", MFD_CLOEXEC);
                  if (file >= 0 && ftruncate(file, bytes) == 0) return adopt(handle, file, *properties);
                  if (file >= 0) close(file);
                  return CUDA_ERROR_OUT_OF_MEMORY;
                });
  cuda.add_cuda("cuMemRelease", [](PhysicalMemory* handle) { return MemoryHandles::release(handle); });
  cuda.add_cuda("cuMemRetainAllocationHandle", [](PhysicalMemory** handle, const void* address) {
    const std::optional<Range> range = AddressSpace::instance().find(address);
    if (!range || !range->physical) return CUDA_ERROR_INVALID_VALUE;
    *handle = MemoryHandles::retain(range->physical);
    return CUDA_SUCCESS;
  });
  cuda.add_cuda(
      "cuMemGetAllocationPropertiesFromHandle",
      [](CUmemAllocationProp* properties, PhysicalMemory* handle) { *properties = handle->properties(); });
  cuda.add_cuda("cuMemExportToShareableHandle", [](int* file, PhysicalMemory* handle) {
    *file = fcntl(handle->file(), F_DUPFD_CLOEXEC, 0);
    return *file < 0 ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
  });
  cuda.add_cuda("cuMemImportFromShareableHandle", [](PhysicalMemory** handle, std::intptr_t file) {
    return adopt(handle, fcntl(static_cast<int>(file), F_DUPFD_CLOEXEC, 0), {});
  });
}

void add_mappings(Functions& cuda) {
  cuda.add_cuda("cuMemAddressReserve", [](void** start, std::size_t bytes) {
    *start = map_inaccessible(nullptr, bytes);
    return *start == nullptr ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
  });
  cuda.add_cuda("cuMemAddressFree", [](void* start, std::size_t bytes) {
    if (start == nullptr) return CUDA_ERROR_INVALID_VALUE;
    // Smaller ranges stay reserved, so that a late access faults.
    if (bytes >= std::size_t{1} << 30) munmap(start, bytes);
    return CUDA_SUCCESS;
  });
  cuda.add_cuda("cuMemMap", [](void* start, std::size_t bytes, off_t offset, PhysicalMemory* handle) {
    if (mmap(start, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, handle->file(), offset) ==
        MAP_FAILED)
      return CUDA_ERROR_INVALID_VALUE;
    AddressSpace::instance().add(start, bytes, handle->shared_from_this());
    return CUDA_SUCCESS;
  });
  cuda.add_cuda("cuMemUnmap", [](void* start, std::size_t bytes) {
    return AddressSpace::instance().remove(start, bytes) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
  });
  cuda.add_cuda_no_ops({"cuMemSetAccess"});
}

void add_pointer_queries(Functions& cuda) {
  cuda.add_cuda("cuMemGetAddressRange", [](void** start, std::size_t* bytes, const void* address) {
    const std::optional<Range> range = any_memory_at(address);
    if (!range) return CUDA_ERROR_NOT_FOUND;
    if (start != nullptr) *start = range->start;
    if (bytes != nullptr) *bytes = range->bytes;
    return CUDA_SUCCESS;
  });
  cuda.add_cuda("cuPointerGetAttribute", [](int* value, CUpointer_attribute attribute, const void* address) {
    const std::optional<Range> range = any_memory_at(address);
    if (!range) return CUDA_ERROR_INVALID_VALUE;
    switch (attribute) {
      case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *value = range->device; break;
      case CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: *value = !range->physical; break;
      case CU_POINTER_ATTRIBUTE_MEMORY_TYPE: *value = CU_MEMORYTYPE_DEVICE; break;
      default: unsupported("NCCL asks for pointer attribute " + std::to_string(attribute));
    }
    return CUDA_SUCCESS;
  });
}

}  // namespace

void add_virtual_memory_functions(Functions& cuda) {
  add_physical_memory(cuda);
  add_mappings(cuda);
  add_pointer_queries(cuda);
}

}  // namespace simulator
