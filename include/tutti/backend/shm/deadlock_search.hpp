#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <tutti/backend/cpu/failures.hpp>
#include <tutti/backend/shm/context.hpp>

namespace tutti::detail::shm {

/// One wait's part in the search for a deadlock. Each rank that waits long publishes a WaitRecord, which is
/// an edge of the wait-for graph. A cycle is a deadlock if each of its ranks has polled in vain after the
/// last of them began to wait; otherwise a post may still be unseen. Ranks need not share a clock, so the
/// time here is the number of long waits that have begun on the communicator.
class DeadlockSearch {
 public:
  /// `transfer` is empty in a collective.
  DeadlockSearch(const ShmContext& context, int peer, const Signature& transfer)
      : context_{context}, own_{context.own_slot().wait} {
    own_.began_at.store(++context.layout.control().long_waits);
    own_.transfer[0].store(transfer.call);
    own_.transfer[1].store(transfer.bytes);
    own_.peer_plus_one.store(peer + 1);
  }
  DeadlockSearch(const DeadlockSearch&) = delete;
  DeadlockSearch& operator=(const DeadlockSearch&) = delete;
  ~DeadlockSearch() { own_.peer_plus_one.store(0, std::memory_order_relaxed); }

  /// Comes between any two polls.
  void note_failed_poll() {
    own_.polled_at.store(std::exchange(before_poll_, context_.layout.control().long_waits.load()));
  }

  [[nodiscard, gnu::cold]] std::optional<Failure> find() const {
    const CommInfo& info = context_.info;
    const std::uint64_t own_began = own_.began_at.load();
    std::uint64_t first_polled = UINT64_MAX;
    std::vector<int> cycle{info.rank};
    do {
      const WaitRecord& wait = context_.layout.rank_slot(cycle.back()).wait;
      first_polled = std::min(first_polled, wait.polled_at.load());
      cycle.push_back(wait.peer_plus_one.load() - 1);
      // Only the rank that began last reports a cycle, which keeps the others' searches short.
      if (cycle.back() < 0 || wait.began_at.load() > own_began || cycle.size() > to_size(info.size) + 1)
        return std::nullopt;
    } while (cycle.back() != info.rank);
    if (first_polled < own_began) return std::nullopt;

    std::string lines;
    for (std::size_t edge = 0; edge + 1 < cycle.size(); ++edge) {
      const RankSlot& slot = context_.layout.rank_slot(cycle[edge]);
      const Signature transfer{slot.wait.transfer[0].load(), slot.wait.transfer[1].load(), 0};
      lines += failures::wait_line(
          cycle[edge], cycle[edge + 1],
          is_transfer(transfer.kind()) ? slot.recorder.find(transfer) : slot.recorder.last());
    }
    return cpu::deadlock_failure(info, context_.checks_order, lines);
  }

 private:
  const ShmContext& context_;
  WaitRecord& own_;
  std::uint64_t before_poll_ = 0;
};

}  // namespace tutti::detail::shm
