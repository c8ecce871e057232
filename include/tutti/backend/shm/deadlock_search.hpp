#pragma once

#include <algorithm>
#include <atomic>
#include <optional>
#include <string>

#include <tutti/backend/cpu/failures.hpp>
#include <tutti/backend/shm/context.hpp>

namespace tutti::detail::shm {

/// One wait's part in the search for a deadlock. Each rank that waits long publishes a WaitRecord, which is
/// an edge of the wait-for graph. A cycle is a deadlock if each of its ranks has polled in vain well after
/// the last of them began to wait; otherwise a post may still be unseen.
class DeadlockSearch {
 public:
  /// `transfer` is empty in a collective.
  DeadlockSearch(const ShmContext& context, int peer, const Signature& transfer, Clock::time_point now)
      : context_{context}, own_{context.own_slot().wait} {
    own_.began_at.store(now.time_since_epoch().count());
    own_.transfer[0].store(transfer.call);
    own_.transfer[1].store(transfer.bytes);
    own_.peer_plus_one.store(peer + 1);
  }
  DeadlockSearch(const DeadlockSearch&) = delete;
  DeadlockSearch& operator=(const DeadlockSearch&) = delete;
  ~DeadlockSearch() { own_.peer_plus_one.store(0, std::memory_order_relaxed); }

  void note_failed_poll(Clock::time_point began) { own_.polled_at.store(began.time_since_epoch().count()); }

  [[nodiscard, gnu::cold]] std::optional<Failure> find() const {
    const CommInfo& info = context_.info;
    Clock::rep last_began = 0;
    Clock::rep first_polled = Clock::now().time_since_epoch().count();
    std::string cycle;
    int rank = info.rank;
    for (int steps = 0; steps == 0 || rank != info.rank; ++steps) {
      const RankSlot& slot = context_.layout.rank_slot(rank);
      first_polled = std::min(first_polled, slot.wait.polled_at.load());
      const int awaited = slot.wait.peer_plus_one.load() - 1;
      last_began = std::max(last_began, slot.wait.began_at.load());
      if (awaited < 0 || steps == info.size) return std::nullopt;
      const Signature transfer{slot.wait.transfer[0].load(), slot.wait.transfer[1].load(), 0};
      cycle += failures::wait_line(
          rank, awaited, is_transfer(transfer.kind()) ? slot.recorder.find(transfer) : slot.recorder.last());
      rank = awaited;
    }
    if (Clock::duration{first_polled - last_began} < margin) return std::nullopt;
    return cpu::deadlock_failure(info, context_.checks_order, cycle);
  }

 private:
  static constexpr Milliseconds margin{100};

  const ShmContext& context_;
  WaitRecord& own_;
};

}  // namespace tutti::detail::shm
