#pragma once

#include <algorithm>
#include <chrono>
#include <thread>

#include <unistd.h>

#include <tutti/bootstrap/job_config.hpp>
#include <tutti/core/deadline.hpp>
#include <tutti/os/environment.hpp>
#include <tutti/os/parse.hpp>

namespace tutti::detail::mpi {

/// Whether the launcher has put more ranks on this machine than it has cores.
inline bool is_oversubscribed() {
  static const bool oversubscribed = [] {
    const LauncherVariables* launcher = detect_launcher();
    return launcher != nullptr &&
           parse_int(env_string(launcher->local_size).value_or("")) > ::sysconf(_SC_NPROCESSORS_ONLN);
  }();
  return oversubscribed;
}

/// The pauses between the polls of one wait. MPI has nothing to sleep on, so they spin, or yield if ranks
/// share cores, and then sleep for a small share of the time waited.
class PollBackoff {
 public:
  void pause() {
    constexpr int untimed_polls = 16;
    constexpr Clock::duration busy_period = std::chrono::microseconds{300};
    constexpr Clock::duration longest_sleep = Milliseconds{2};
    if (is_oversubscribed() && waited_ < busy_period) std::this_thread::yield();
    if (polls_ < untimed_polls) {
      ++polls_;
      return;
    }
    const Clock::time_point now = Clock::now();
    if (began_at_ == Clock::time_point{}) began_at_ = now;
    waited_ = now - began_at_;
    if (waited_ >= busy_period) std::this_thread::sleep_for(std::min(waited_ / 32, longest_sleep));
  }

  [[nodiscard]] Milliseconds waited() const { return std::chrono::duration_cast<Milliseconds>(waited_); }

 private:
  int polls_ = 0;
  Clock::time_point began_at_{};
  Clock::duration waited_{};
};

}  // namespace tutti::detail::mpi
