#pragma once

#include <atomic>
#include <cstdint>

namespace tutti::detail::nccl {

/// A communicator's launches, numbered from 1. The thread in a call writes them, and any reads them.
struct LaunchCounters {
  std::atomic<std::uint64_t> made{0};
  /// The last there that has reached NCCL, and so ends after all before it.
  std::atomic<std::uint64_t> last_on_default_stream{0};
  std::atomic<std::uint64_t> verified{0};  ///< up to here they are known to have finished, and are confirmed
  /// It is never cleared, because a graph that was captured there can be replayed at any time.
  std::atomic<bool> any_on_users_stream{false};

  [[nodiscard]] bool may_be_unfinished() const { return any_on_users_stream || verified != made; }

  void verify_through(std::uint64_t launch) {
    for (std::uint64_t seen = verified; seen < launch && !verified.compare_exchange_weak(seen, launch);) {
    }
  }
};

}  // namespace tutti::detail::nccl
