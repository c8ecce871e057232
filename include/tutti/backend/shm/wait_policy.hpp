#pragma once

#include <chrono>

#include <tutti/backend/shm/cpu_set.hpp>

namespace tutti::detail::shm {

/// How a rank polls for a peer before it sleeps. The default suits any machine.
struct WaitPolicy {
  /// If not, it yields: with fewer CPUs than ranks, spinning would keep a peer from running.
  bool spins = false;
  /// Under a CPU quota a yield uses up the peers' time too, so it is no longer than a sleep and a wake cost.
  std::chrono::microseconds busy_period{10};
  /// How often `poll_briefly` yields.
  int brief_yields = 0;

  static WaitPolicy of(const SharedCpuSet& cpus, int ranks) {
    if (cpus.is_quota_below(ranks)) return {};
    const bool spins = ranks <= cpus.count();
    return {.spins = spins, .busy_period = std::chrono::microseconds{300}, .brief_yields = spins ? 0 : 16};
  }
};

}  // namespace tutti::detail::shm
