#pragma once

#include <algorithm>
#include <chrono>
#include <optional>
#include <thread>

#include <unistd.h>

#include <tutti/bootstrap/launcher_choice.hpp>
#include <tutti/core/deadline.hpp>
#include <tutti/os/cpu_quota.hpp>

namespace tutti::detail::mpi {

/// Whether the launcher has put more ranks on this machine than can run all the time.
struct Oversubscription {
  bool of_cores = false;
  bool of_quota = false;

  [[gnu::cold]] static Oversubscription find() {
    const std::optional<Launcher> launcher = LauncherChoice{}.launcher;
    const int ranks = launcher ? launcher->local_size.value_or(1) : 1;
    const std::optional<CpuQuota>& quota = own_cpu_quota();
    return {ranks > ::sysconf(_SC_NPROCESSORS_ONLN), quota && ranks > quota->cpus};
  }
};

/// The pauses between the polls of one wait. MPI has nothing to sleep on, so they spin, or yield if ranks
/// share cores, and then sleep for a small share of the time waited. Spins and yields both use up a CPU
/// quota, so under one they end sooner.
class PollBackoff {
 public:
  void pause() {
    constexpr int untimed_polls = 16;
    constexpr Clock::duration longest_sleep = Milliseconds{2};
    static const Oversubscription oversubscription = Oversubscription::find();
    const std::chrono::microseconds busy_period{oversubscription.of_quota ? 20 : 300};
    if (oversubscription.of_cores && waited_ < busy_period) std::this_thread::yield();
    if (polls_ < untimed_polls) {
      ++polls_;
      return;
    }
    const WaitClock::TimePoint now = WaitClock::now();
    if (!began_at_) began_at_ = now;
    waited_ = now - *began_at_;
    if (waited_ >= busy_period) std::this_thread::sleep_for(std::min(waited_ / 32, longest_sleep));
  }

  [[nodiscard]] Milliseconds waited() const { return std::chrono::duration_cast<Milliseconds>(waited_); }

 private:
  int polls_ = 0;
  std::optional<WaitClock::TimePoint> began_at_;
  Clock::duration waited_{};
};

}  // namespace tutti::detail::mpi
