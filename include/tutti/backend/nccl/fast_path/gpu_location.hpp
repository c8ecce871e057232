#pragma once

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <string_view>

#include <unistd.h>

#include <tutti/backend/nccl/cuda.hpp>
#include <tutti/backend/nccl/fast_path/topology.hpp>
#include <tutti/backend/nccl/peer_info.hpp>

namespace tutti::detail::fast_path {

/// Whether a CUDA call has succeeded. An error is cleared, as it only means that NCCL runs the calls.
inline bool succeeded(cudaError_t result) {
  if (result != cudaSuccess) cudaGetLastError();
  return result == cudaSuccess;
}

/// Processes in different containers can have the same pid, so this mixes in the time of its first call.
[[gnu::visibility("default")]] inline std::uint64_t process_id() {
  static const auto first_asked = static_cast<std::uint64_t>(Clock::now().time_since_epoch().count());
  return mix(first_asked, to_size(::getpid()));
}

/// Which GPU a rank uses. Ordinals would not do, as each process may see other devices.
struct GpuLocation {
  std::uint64_t machine = 0;
  std::uint64_t process = 0;
  char bus_id[32]{};

  static GpuLocation of(int device) {
    GpuLocation location{nccl::machine_id(), process_id()};
    succeeded(cudaDeviceGetPCIBusId(location.bus_id, sizeof location.bus_id, device));
    return location;
  }
};

inline PathType path_between(int device, const GpuLocation& own, const GpuLocation& other) {
  if (own.machine != other.machine) return PathType::other_machine;
  if (std::strcmp(own.bus_id, other.bus_id) == 0) return PathType::same_gpu;
  // People set this where CUDA offers peer access that does not work, as behind some IOMMUs.
  if (const char* off = std::getenv("NCCL_P2P_DISABLE"); off != nullptr && std::string_view{off} == "1")
    return PathType::forbidden;
  int ordinal = 0;
  // Whether a GPU that is hidden from this process can be reached shows when its memory is mapped.
  if (!succeeded(cudaDeviceGetByPCIBusId(&ordinal, other.bus_id))) return PathType::pcie;
  int answer = 0;
  if (!succeeded(cudaDeviceCanAccessPeer(&answer, device, ordinal)) || answer == 0) return PathType::none;
  // The runtime does not name the link, but only NVLink carries all atomics.
  const bool asked =
      succeeded(cudaDeviceGetP2PAttribute(&answer, cudaDevP2PAttrNativeAtomicSupported, device, ordinal));
  return asked && answer != 0 ? PathType::nvlink : PathType::pcie;
}

}  // namespace tutti::detail::fast_path
