#pragma once

#include <algorithm>
#include <chrono>
#include <concepts>
#include <cstddef>
#include <exception>
#include <utility>

#include <tutti/backend/nccl/monitored_comm.hpp>
#include <tutti/backend/nccl/raw_group.hpp>
#include <tutti/os/backoff.hpp>

namespace tutti::detail::nccl {

/// Makes a CUDA call that waits for all work on a device, as freeing does. A communicator whose calls hold it
/// up beyond their timeout fails, and is aborted. False if the call has failed, or goes on in the background.
template <std::invocable Call>
bool call_when_idle(int device, Call call) noexcept try {
  const auto on_device = [device, call = std::move(call)] {
    const DeviceScope scope{device};
    const RelaxedCapture relaxed;
    return call();
  };
  const MonitoredComm::List comms = MonitoredComm::all(device);
  const auto is_busy = [](const auto& comm) {
    return !comm->has_left_healthy() && comm->launches.may_be_unfinished();
  };
  if (std::ranges::none_of(comms, is_busy)) return on_device() == cudaSuccess;

  const DetachedCall detached{on_device};
  const WaitClock::TimePoint start = WaitClock::now();
  WaitClock::TimePoint all_healthy_at = start;
  bool connecting = false;
  for (Backoff backoff{Milliseconds{1}}; !detached.done() || connecting; backoff.pause()) {
    bool can_end = false;
    for (const auto& comm : comms) {
      if (!is_busy(comm)) continue;
      if (comm->has_outlasted_timeout(WaitClock::now() - start)) comm->fail_for_stall();
      can_end = can_end || !comm->failure_state.has_failed();
    }
    if (can_end) all_healthy_at = WaitClock::now();
    // An abort takes a moment. Only its owner may abort a borrowed communicator.
    if (WaitClock::now() - all_healthy_at > std::chrono::seconds{2}) break;
    connecting = MonitoredComm::advance_connectors();
  }
  return detached.result() == cudaSuccess;
} catch (const std::exception&) {  // there is no thread or memory for it
  return false;
}

/// Between ncclGroupStart and ncclGroupEnd, calls that use the memory may not be enqueued yet.
struct FreeOnDevice {
  void operator()(std::byte* owned) const {
    if (!process.is_current()) return;
    if (raw_group.depth != 0) return raw_group.keep(Allocation{owned, *this});
    call_when_idle(device, [owned, free = free] { return free(owned); });
  }

  int device;
  cudaError_t (*free)(void*) = cudaFree;
  OwningProcess process{};  ///< CUDA does not survive a fork
};

inline Allocation allocate_on_device(std::size_t bytes, int device) {
  if (bytes == 0) return nullptr;
  for (const auto& comm : MonitoredComm::all(device)) comm->graph_blocks.release_unused();
  const DeviceScope scope{device};
  const RelaxedCapture relaxed;
  void* data = nullptr;
  if (const cudaError_t result = cudaMalloc(&data, bytes); result != cudaSuccess) {
    raise_cuda(result, {"allocate ", bytes, " bytes on device ", device});
  }
  return {static_cast<std::byte*>(data), FreeOnDevice{device}};
}

/// Host memory that kernels reach at the same address.
inline Allocation allocate_mapped(std::size_t bytes, int device) {
  const DeviceScope scope{device};
  const RelaxedCapture relaxed;
  void* data = nullptr;
  expect(cudaHostAlloc(&data, bytes, cudaHostAllocMapped | cudaHostAllocPortable), "allocate pinned memory");
  return {static_cast<std::byte*>(data), FreeOnDevice{device, cudaFreeHost}};
}

}  // namespace tutti::detail::nccl
