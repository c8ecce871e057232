#pragma once

#include <algorithm>
#include <cstdint>
#include <span>
#include <string>

#include <tutti/backend/cpu/failures.hpp>
#include <tutti/backend/mpi/deadlock_search.hpp>
#include <tutti/backend/mpi/poll_backoff.hpp>
#include <tutti/backend/mpi/runtime.hpp>

namespace tutti::detail::mpi {

/// One wait for peers. The caller polls, pauses in between, and runs a health check whenever one is due.
class PeerWait {
 public:
  /// The caller holds no mutex. A rank may be waiting to hear that this one has left another communicator.
  void pause(MpiRuntime& runtime) {
    backoff_.pause();
    if (waited() < next_runtime_poll_) return;
    next_runtime_poll_ = waited() + health_check_period;
    runtime.close_unused_contexts();
  }
  [[nodiscard]] Milliseconds waited() const { return backoff_.waited(); }
  [[nodiscard]] bool is_check_due() const { return waited() >= next_check_; }

  /// Throws, in `op`, if the timeout has passed or ranks wait for each other. `own` is the call that waits,
  /// which may be an earlier one than `op`, and `number` its number, or 0 for a transfer. The caller holds
  /// the context's mutex, and has polled in vain.
  void check_health(MpiContext& context, const Op& op, const MessageHeader& own, std::uint64_t number,
                    std::span<const int> awaited) {
    next_check_ = waited() + health_check_period;
    if (waited() >= context.info.timeout) {
      std::string last_calls;
      for (const int rank : awaited.first(std::min(awaited.size(), failures::listed_late_ranks)))
        last_calls += context.last_calls_of(rank);
      const std::string call = failures::awaited_call(context.info, number, describe(own.signature));
      context.fail_in(op,
                      cpu::timeout_failure(context.info, context.checks_order, awaited, call, last_calls));
    }
    if (const auto deadlock = deadlock_search_.step(context, own, awaited[0], waited()))
      context.fail_in(op, *deadlock);
  }

 private:
  static constexpr Milliseconds health_check_period{20};

  PollBackoff backoff_;
  Milliseconds next_check_ = health_check_period;
  Milliseconds next_runtime_poll_ = health_check_period;
  DeadlockSearch deadlock_search_;
};

}  // namespace tutti::detail::mpi
