#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <utility>

#include <sched.h>

#include <tutti/backend/shm/context.hpp>

namespace tutti::detail::shm {

/// What ends a sleep.
enum class WakeOn {
  peer,      ///< the awaited peer's post
  any_rank,  ///< any post, since transfers with other ranks are under way too
  timer,     ///< also a short timer, since ranks of other communicators cannot wake this one's futex
};

/// The pauses between the polls of one wait: spins, or yields if ranks share cores, and later sleeps.
class FutexBackoff {
 public:
  explicit FutexBackoff(const ShmContext& context)
      : context_{context}, spins_left_{context.wait_policy.spins ? spins : 0} {}
  FutexBackoff(const FutexBackoff&) = delete;
  FutexBackoff& operator=(const FutexBackoff&) = delete;

  ~FutexBackoff() {
    if (!is_sleeper_) return;
    own_futex().store(0, std::memory_order_relaxed);
    context_.layout.control().sleepers.fetch_sub(1);
  }

  /// False once the spins are used up.
  bool spin() {
    if (spins_left_ == 0) return false;
    --spins_left_;
#if defined(__x86_64__)
    asm volatile("pause");
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
    return true;
  }

  /// With a core of its own the rank spins on, since a yield to another thread would lose a whole time slice.
  void yield_or_renew_spins(int peer) {
    if (context_.wait_policy.spins && !shares_cpu_with(peer)) {
      spins_left_ = spins;
    } else {
      ::sched_yield();
    }
  }

  void sleep(WakeOn wake_on, int peer) {
    if (!std::exchange(is_sleeper_, true)) context_.layout.control().sleepers.fetch_add(1);
    std::atomic<std::uint32_t>& futex = own_futex();
    const std::uint32_t poster =
        wake_on == WakeOn::peer ? static_cast<std::uint32_t>(peer) + 1 : ShmContext::any_rank;
    if (futex.exchange(poster) != poster) {
      next_sleep_ = first_sleep;  // the caller polls once more before it sleeps
    } else if (!context_.make_progress || !context_.make_progress()) {
      cpu::futex_wait(futex, poster, next_sleep_);
      next_sleep_ = wake_on == WakeOn::timer || context_.make_progress ? Milliseconds{1} : Milliseconds{25};
    }
  }

 private:
  [[nodiscard]] std::atomic<std::uint32_t>& own_futex() const {
    return context_.layout.control().wake_on[context_.info.rank];
  }

  /// Where other programs keep CPUs busy, Linux may put two ranks on one, though there are enough for all.
  [[nodiscard]] bool shares_cpu_with(int peer) const {
    const int cpu = ::sched_getcpu() + 1;
    std::atomic<int>& own = context_.own_slot().spun_on;
    if (own.load(std::memory_order_relaxed) != cpu) own.store(cpu, std::memory_order_relaxed);
    return context_.layout.rank_slot(peer).spun_on.load(std::memory_order_relaxed) == cpu;
  }

  static constexpr int spins = 200;
  static constexpr std::chrono::microseconds first_sleep{200};

  const ShmContext& context_;
  int spins_left_;
  bool is_sleeper_ = false;
  std::chrono::nanoseconds next_sleep_ = first_sleep;
};

/// Polls a header for a few spins or yields. It checks nothing, so the caller needs another way to wait.
[[gnu::noinline]] inline bool poll_briefly(const ShmContext& context, const MessageHeader& header,
                                           std::uint64_t round) {
  FutexBackoff backoff{context};
  for (int yields = 0; header.sequence.load(std::memory_order_acquire) != round;) {
    if (backoff.spin()) continue;
    if (yields++ == context.wait_policy.brief_yields) return false;
    ::sched_yield();
  }
  return true;
}

}  // namespace tutti::detail::shm
