#pragma once

#include <atomic>
#include <cstdint>

#include <tutti/backend/cpu/futex.hpp>
#include <tutti/core/deadline.hpp>

namespace tutti::detail::cpu {

/// Keeps a communicator's launches in the order in which they were made, whichever thread runs them. As in a
/// ticket lock, a launch takes the next number, and runs once all lower numbers have finished.
/// These waits have no deadline of their own: each launch ahead has one.
class LaunchQueue {
 public:
  /// The caller holds the communicator's CallGuard.
  std::uint32_t take_ticket() { return issued_.fetch_add(1, std::memory_order_relaxed); }

  /// Whether the launches before `ticket` have finished.
  [[nodiscard]] bool has_reached(std::uint32_t ticket) const {
    return finished_.load(std::memory_order_acquire) - ticket < 1U << 31;
  }

  void wait_for(std::uint32_t ticket) {
    for (std::uint32_t finished = finished_.load(); !has_reached(ticket); finished = finished_.load())
      futex_wait(finished_, finished, Milliseconds{100});
  }

  [[nodiscard]] bool is_idle() const { return has_reached(issued_.load(std::memory_order_relaxed)); }

  /// Blocks until all launches have finished.
  void drain() {
    if (!is_idle()) [[unlikely]]
      wait_for(issued_.load(std::memory_order_relaxed));
  }

  void finish_one() {
    finished_.fetch_add(1, std::memory_order_release);
    futex_wake_all(finished_);
  }

 private:
  std::atomic<std::uint32_t> issued_{0};
  std::atomic<std::uint32_t> finished_{0};
};

}  // namespace tutti::detail::cpu
