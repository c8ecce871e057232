#pragma once

#include <algorithm>
#include <exception>
#include <memory>
#include <string>
#include <vector>

#include <tutti/backend/nccl/device_memory.hpp>
#include <tutti/backend/nccl/fast_path/peer_memory.hpp>
#include <tutti/os/backoff.hpp>

namespace tutti::detail::fast_path {

/// Frees a rank's memory when the ranks cannot pass a barrier. A rank has `key` in its store for as
/// long as it may use the others' memory, so this one frees its own, in the background, once no rank has.
/// With no control plane that cannot be known, and the memory stays.
inline void free_without_barrier(const std::shared_ptr<PeerMemory>& memory, int device,
                                 const std::shared_ptr<nccl::ControlPlane>& plane,
                                 const std::vector<int>& world_ranks, const std::string& key) noexcept try {
  const auto unmap = [memory] {
    const cudaError_t result = cudaDeviceSynchronize();
    if (result == cudaSuccess) memory->unmap();
    return result;
  };
  if (!nccl::call_when_idle(device, unmap) || !plane) return;
  plane->store().erase(key);
  nccl::DetachedCall{[=] {
    const auto may_use = [&](int rank) {
      StoreClient client = plane->connect_to(rank);
      return client.has(key) || client.status() == StoreClient::Status::timed_out;
    };
    for (Backoff backoff{Milliseconds{500}}; std::ranges::any_of(world_ranks, may_use);) backoff.pause();
    return nccl::call_when_idle(device, [memory] {
      memory->free();
      return cudaSuccess;
    });
  }}.await(Deadline{Milliseconds{250}});
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): there is no thread or memory for it
}

}  // namespace tutti::detail::fast_path
