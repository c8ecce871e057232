#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <span>
#include <string_view>
#include <vector>

#include <unistd.h>

#include <tutti/backend/nccl/fast_path/choice.hpp>
#include <tutti/backend/nccl/peer_info.hpp>

namespace tutti::detail::fast_path {

/// Whether a CUDA call worked. An error is cleared, as it only means that NCCL runs the calls.
inline bool worked(cudaError_t result) {
  if (result != cudaSuccess) cudaGetLastError();
  return result == cudaSuccess;
}

/// Processes in different containers can have one id, hence the time.
[[gnu::visibility("default")]] inline std::uint64_t process_id() {
  static const auto first_asked = static_cast<std::uint64_t>(Clock::now().time_since_epoch().count());
  return mix(first_asked, to_size(::getpid()));
}

/// Which GPU a rank uses. Ordinals would not do, as each process may see other devices.
struct Place {
  std::uint64_t machine = 0;
  std::uint64_t process = 0;
  char bus_id[32]{};

  static Place of(int device) {
    Place place{nccl::machine_id(), process_id()};
    worked(cudaDeviceGetPCIBusId(place.bus_id, sizeof place.bus_id, device));
    return place;
  }
};

inline Path path_between(int device, const Place& own, const Place& other) {
  if (own.machine != other.machine) return Path::other_machine;
  if (std::strcmp(own.bus_id, other.bus_id) == 0) return Path::same_gpu;
  // People set this where CUDA offers peer access that does not work, as behind some IOMMUs.
  if (const char* off = std::getenv("NCCL_P2P_DISABLE"); off != nullptr && std::string_view{off} == "1")
    return Path::forbidden;
  int ordinal = 0;
  // Whether a GPU that is hidden from this process can be reached shows when its memory is mapped.
  if (!worked(cudaDeviceGetByPCIBusId(&ordinal, other.bus_id))) return Path::pcie;
  int answer = 0;
  if (!worked(cudaDeviceCanAccessPeer(&answer, device, ordinal)) || answer == 0) return Path::none;
  // The runtime does not name the link, but only NVLink carries all atomics.
  const bool asked =
      worked(cudaDeviceGetP2PAttribute(&answer, cudaDevP2PAttrNativeAtomicSupported, device, ordinal));
  return asked && answer != 0 ? Path::nvlink : Path::pcie;
}

/// What a rank needs to reach another's memory.
struct Offer {
  std::uintptr_t address = 0;  ///< 0 if it has none
  cudaIpcMemHandle_t handle{};
};

/// A rank's shared allocation and its mappings of the others'. Its device is the current one in every call.
/// Nothing is released unless asked for: a kernel, here or on a peer, may be using it after a failure.
class SharedMemory {
 public:
  SharedMemory() = default;
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;

  /// The counters are zero by the time that it returns, so before any peer learns of them.
  Offer allocate(std::size_t bytes) {
    // A handle exports the whole block that cudaMalloc has cut an allocation from, so this fills its blocks.
    constexpr std::size_t block = std::size_t{2} << 20;
    const nccl::OwnedStream stream = nccl::make_stream({});
    Offer offer;
    if (!worked(cudaMalloc(&own_, (bytes + block - 1) / block * block)) ||
        !worked(cudaMemsetAsync(own_, 0, sizeof(Lanes), stream.get())) ||
        !worked(cudaStreamSynchronize(stream.get())) ||
        !worked(cudaHostAlloc(&notices_, sizeof(Notices), cudaHostAllocMapped | cudaHostAllocPortable))) {
      return offer;
    }
    notices() = {};
    worked(cudaIpcGetMemHandle(&offer.handle, own_));  // threads need none, and a process will fail to map it
    offer.address = reinterpret_cast<std::uintptr_t>(own_);
    return offer;
  }

  /// A rank's allocation as this one addresses it, or null.
  Lanes* map(const Offer& offer, const Place& own, const Place& other) {
    if (offer.address == 0) return nullptr;
    if (own.process != other.process) {
      void* mapping = nullptr;
      if (!worked(cudaIpcOpenMemHandle(&mapping, offer.handle, cudaIpcMemLazyEnablePeerAccess)))
        return nullptr;
      return static_cast<Lanes*>(mappings_.emplace_back(mapping));
    }
    // A process cannot open its own handles, but its threads share addresses.
    if (std::strcmp(own.bus_id, other.bus_id) != 0) {
      int ordinal = 0;
      if (!worked(cudaDeviceGetByPCIBusId(&ordinal, other.bus_id))) return nullptr;
      const cudaError_t result = cudaDeviceEnablePeerAccess(ordinal, 0);
      if (!worked(result) && result != cudaErrorPeerAccessAlreadyEnabled) return nullptr;
    }
    return reinterpret_cast<Lanes*>(offer.address);
  }

  /// With unified addressing, the device uses the same pointer.
  [[nodiscard]] Notices& notices() const { return *static_cast<Notices*>(notices_); }

  /// Once this rank's kernels have finished.
  void unmap() {
    for (void* mapping : mappings_) worked(cudaIpcCloseMemHandle(mapping));
    mappings_.clear();
  }

  /// Once all ranks have unmapped.
  void free() {
    if (own_ != nullptr) worked(cudaFree(own_));
    if (notices_ != nullptr) worked(cudaFreeHost(notices_));
    own_ = notices_ = nullptr;
  }

 private:
  void* own_ = nullptr;
  void* notices_ = nullptr;
  std::vector<void*> mappings_;
};

}  // namespace tutti::detail::fast_path
