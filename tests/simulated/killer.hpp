#pragma once

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <cstdint>
#include <map>
#include <mutex>
#include <span>

#include "support/simulator/control.hpp"

namespace simulated {

/// One of the CUDA calls that NCCL makes in a phase. NCCL's threads interleave freely, so a call is known by
/// its site and not by its place among all calls.
struct KillPoint {
  simulator::CudaCall call{};
  int earlier = 0;  ///< how many calls from that site come before it
};

/// What a rank did, in memory that it shares with the test.
struct CallLog {
  std::array<KillPoint, 16'384> points;
  std::size_t size = 0;
  bool killed = false;

  [[nodiscard]] std::span<const KillPoint> all() const { return std::span{points}.first(size); }
};

/// From now on logs this process's CUDA calls, and kills it just before `fatal`, unless that is null.
inline void watch_cuda_calls(CallLog& log, const KillPoint* fatal) {
  struct Watch {
    CallLog& log;
    const KillPoint* fatal;
    std::mutex mutex{};
    std::map<std::uintptr_t, int> calls_by_site{};
  };
  static Watch* watch = nullptr;
  watch = new Watch{log, fatal};
  simulator::observe_cuda_calls([](simulator::CudaCall call) {
    const std::lock_guard lock{watch->mutex};
    const KillPoint point{call, watch->calls_by_site[call.site]++};
    if (watch->fatal == nullptr) {
      watch->log.points.at(watch->log.size++) = point;
    } else if (call.site == watch->fatal->call.site && point.earlier == watch->fatal->earlier) {
      watch->log.killed = true;
      kill(getpid(), SIGKILL);
    }
  });
}

}  // namespace simulated
