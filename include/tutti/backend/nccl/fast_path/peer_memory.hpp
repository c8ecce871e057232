#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <vector>

#include <tutti/backend/nccl/fast_path/gpu_location.hpp>

namespace tutti::detail::fast_path {

/// What a rank needs to reach another's memory.
struct MemoryHandle {
  std::uintptr_t address = 0;  ///< 0 if it has none
  cudaIpcMemHandle_t ipc{};
};

/// A rank's shared allocation and its mappings of the others'. Its device is the current one in every call.
/// Nothing is released unless asked for: a kernel, here or on a peer, may be using it after a failure.
class PeerMemory {
 public:
  PeerMemory() = default;
  PeerMemory(const PeerMemory&) = delete;
  PeerMemory& operator=(const PeerMemory&) = delete;

  /// The counters are zero by the time that it returns, so before any peer learns of them.
  MemoryHandle allocate(std::size_t bytes) {
    // A handle exports the whole block that cudaMalloc has cut an allocation from, so this fills its blocks.
    constexpr std::size_t block = std::size_t{2} << 20;
    const nccl::OwnedStream stream = nccl::make_stream({});
    MemoryHandle exported;
    if (!succeeded(cudaMalloc(&own_, (bytes + block - 1) / block * block)) ||
        !succeeded(cudaMemsetAsync(own_, 0, sizeof(BarrierFlagTable), stream.get())) ||
        !succeeded(cudaStreamSynchronize(stream.get())) ||
        !succeeded(
            cudaHostAlloc(&status_, sizeof(KernelStatus), cudaHostAllocMapped | cudaHostAllocPortable))) {
      return exported;
    }
    status() = {};
    succeeded(cudaIpcGetMemHandle(&exported.ipc, own_));  // a failure shows when a process maps it
    exported.address = reinterpret_cast<std::uintptr_t>(own_);
    return exported;
  }

  /// A rank's allocation as this one addresses it, or null.
  BarrierFlagTable* map(const MemoryHandle& exported, const GpuLocation& own, const GpuLocation& other) {
    if (exported.address == 0) return nullptr;
    if (own.process != other.process) {
      void* mapping = nullptr;
      if (!succeeded(cudaIpcOpenMemHandle(&mapping, exported.ipc, cudaIpcMemLazyEnablePeerAccess)))
        return nullptr;
      return static_cast<BarrierFlagTable*>(mappings_.emplace_back(mapping));
    }
    // A process cannot open its own handles, but its threads share addresses.
    if (std::strcmp(own.bus_id, other.bus_id) != 0) {
      int ordinal = 0;
      if (!succeeded(cudaDeviceGetByPCIBusId(&ordinal, other.bus_id))) return nullptr;
      const cudaError_t result = cudaDeviceEnablePeerAccess(ordinal, 0);
      if (!succeeded(result) && result != cudaErrorPeerAccessAlreadyEnabled) return nullptr;
    }
    return reinterpret_cast<BarrierFlagTable*>(exported.address);
  }

  /// With unified addressing, the device uses the same pointer.
  [[nodiscard]] KernelStatus& status() const { return *static_cast<KernelStatus*>(status_); }

  /// Once this rank's kernels have finished.
  void unmap() {
    for (void* mapping : mappings_) succeeded(cudaIpcCloseMemHandle(mapping));
    mappings_.clear();
  }

  /// Once all ranks have unmapped.
  void free() {
    if (own_ != nullptr) succeeded(cudaFree(own_));
    if (status_ != nullptr) succeeded(cudaFreeHost(status_));
    own_ = status_ = nullptr;
  }

 private:
  void* own_ = nullptr;
  void* status_ = nullptr;
  std::vector<void*> mappings_;
};

}  // namespace tutti::detail::fast_path
