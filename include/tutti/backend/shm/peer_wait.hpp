#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include <tutti/backend/cpu/failures.hpp>
#include <tutti/backend/shm/deadlock_search.hpp>
#include <tutti/backend/shm/futex_backoff.hpp>
#include <tutti/backend/shm/wait_scope.hpp>

namespace tutti::detail::shm {

/// One wait for one peer. The caller polls what it waits for, and calls `pause` in between. Every so often a
/// pause runs a health check, and throws if a rank has died or left, ranks wait for each other, or the
/// timeout has passed.
class PeerWait {
 public:
  static constexpr Milliseconds health_check_period{100};

  PeerWait(const ShmContext& context, const Op& op, int peer, const Awaited& awaited, WakeOn wake_on)
      : context_{context}, op_{op}, peer_{peer}, awaited_{awaited}, wake_on_{wake_on}, backoff_{context} {}

  /// True if it has just run a health check.
  bool pause() { return !backoff_.spin() && pause_after_spins(); }

 private:
  [[gnu::noinline]] bool pause_after_spins() {
    context_.check(name_of(op_), op_.site);
    if (deadlock_search_) return sleep_or_check_health();
    const Clock::time_point now = Clock::now();
    if (busy_since_ == Clock::time_point{}) busy_since_ = now;
    if (now - busy_since_ < context_.wait_policy.busy_period) {
      backoff_.yield_or_renew_spins(peer_);
    } else {
      deadlock_search_.emplace(context_, peer_, awaited_.round == 0 ? awaited_.signature : Signature{});
      began_at_ = checked_at_ = WaitClock::now();
    }
    return false;
  }

  bool sleep_or_check_health() {
    deadlock_search_->note_failed_poll();
    if (peer_has_left_) context_.fail_in(op_, context_.leaver_failure(peer_, awaited_));
    if (is_overdue_) fail_for_timeout();
    const WaitClock::TimePoint now = WaitClock::now();
    if (now - checked_at_ < std::min(health_check_period, timeout())) {
      backoff_.sleep(wake_on_, peer_);
      return false;
    }
    checked_at_ = now;
    if (const WaitScope* scope = WaitScope::innermost(); scope != nullptr && scope->poll_) scope->poll_();
    check_peers();
    if (const std::optional<Failure> deadlock = deadlock_search_->find()) context_.fail_in(op_, *deadlock);
    return true;
  }

  /// What concerns the awaited peer is only noted, for after the next poll: it may have posted meanwhile.
  void check_peers() {
    context_.look_for_death(peer_);
    context_.take_turn_looking_for_deaths();
    if (awaited_.round != 0 && context_.layout.control().has_leaver.load()) {
      for (int rank = 0; rank < context_.info.size; ++rank) {
        if (context_.has_left(rank) && !has_posted(rank))
          context_.fail_in(op_, context_.leaver_failure(rank, awaited_));
      }
    }
    peer_has_left_ = context_.has_left(peer_);
    is_overdue_ = std::chrono::duration_cast<Milliseconds>(checked_at_ - began_at_) >= timeout();
  }

  [[nodiscard]] Milliseconds timeout() const {
    const WaitScope* scope = WaitScope::innermost();
    return scope != nullptr && scope->timeout_ ? *scope->timeout_ : context_.info.timeout;
  }

  [[nodiscard]] bool has_posted(int rank) const { return context_.layout.has_posted(rank, awaited_.round); }

  [[noreturn, gnu::cold]] void fail_for_timeout() const {
    context_.look_for_deaths();
    std::vector<int> late_ranks;
    std::string last_calls;
    for (int rank = 0; rank < context_.info.size; ++rank) {
      if (rank != peer_ && (awaited_.round == 0 || has_posted(rank))) continue;
      late_ranks.push_back(rank);
      if (late_ranks.size() <= failures::listed_late_ranks) last_calls += context_.last_calls_of(rank);
    }
    CommInfo info = context_.info;
    info.timeout = timeout();
    context_.fail_in(op_, cpu::timeout_failure(info, context_.checks_order, late_ranks,
                                               context_.describe_call(awaited_), last_calls));
  }

  const ShmContext& context_;
  const Op& op_;
  int peer_;
  Awaited awaited_;
  WakeOn wake_on_;
  FutexBackoff backoff_;
  Clock::time_point busy_since_{};
  std::optional<DeadlockSearch> deadlock_search_;  // from the end of the busy period
  WaitClock::TimePoint began_at_{}, checked_at_{};
  bool peer_has_left_ = false;
  bool is_overdue_ = false;
};

}  // namespace tutti::detail::shm
