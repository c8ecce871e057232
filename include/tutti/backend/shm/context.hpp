#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include <tutti/backend/cpu/futex.hpp>
#include <tutti/backend/shm/layout.hpp>
#include <tutti/backend/shm/members.hpp>
#include <tutti/backend/shm/peer_memory.hpp>
#include <tutti/backend/shm/store_policy_tuner.hpp>
#include <tutti/backend/shm/wait_policy.hpp>
#include <tutti/core/failure_texts.hpp>
#include <tutti/os/backoff.hpp>
#include <tutti/os/shared_memory.hpp>

namespace tutti::detail::shm {

/// The call that a peer has yet to make. A send or a receive has no round and no number.
struct Awaited {
  Signature signature;
  std::uint64_t call = 0;
  std::uint64_t round = 0;
};

/// What a rank's collectives and transfers on one communicator share: the mapped memory, the peers and
/// whether they are alive, and the failure that all ranks see.
class ShmContext : public Members {
 public:
  /// In `ControlBlock::wake_on`: any rank's post shall wake the sleeper.
  static constexpr std::uint32_t any_rank = max_ranks + 1;

  ShmContext(Members members, SharedMemory shared)
      : Members{std::move(members)}, memory{std::move(shared)}, layout{memory.data(), info.size} {
    // The first touch, which puts them on this rank's NUMA node.
    for (MessageHeader& header : own_slot().ring_headers) header.sequence.store(0, std::memory_order_relaxed);
  }
  ShmContext(const ShmContext&) = delete;
  ShmContext& operator=(const ShmContext&) = delete;
  ~ShmContext() { leave(); }

  [[gnu::cold]] void leave() const {
    own_slot().has_left.store(true);
    layout.control().has_leaver.store(true);
  }

  [[nodiscard]] RankSlot& own_slot() const { return layout.rank_slot(info.rank); }
  [[nodiscard]] bool has_failed() const {
    return layout.control().health.load(std::memory_order_relaxed) != ControlBlock::healthy;
  }

  void check(std::string_view what, const Site& site) const {
    if (has_failed()) [[unlikely]]
      raise_failure(what, site);
  }

  /// A peer whose call has thrown may have changed its input while it was read.
  void check_after_reading_peers(const Op& op) const {
    std::atomic_thread_fence(std::memory_order_acquire);
    check(name_of(op), op.site);
  }

  /// The failure that stands, once `has_failed`.
  [[nodiscard, gnu::cold]] Failure failure() const {
    const ControlBlock& control = layout.control();
    const Deadline deadline{std::chrono::seconds{1}};
    for (Backoff backoff; control.health.load(std::memory_order_acquire) != ControlBlock::failed;
         backoff.pause()) {
      if (deadline.passed()) return {ErrorKind::peer, "a rank stopped while it reported a failure"};
    }
    return {control.failure_kind, control.failure_message};
  }

  /// Fails the communicator on all ranks, unless it has failed already.
  [[gnu::cold]] void fail(const Failure& failure) const {
    ControlBlock& control = layout.control();
    std::uint32_t expected = ControlBlock::healthy;
    if (!control.health.compare_exchange_strong(expected, ControlBlock::failing)) return;
    control.failure_kind = failure.kind;
    failure.message.copy(control.failure_message, sizeof control.failure_message - 1);
    control.health.store(ControlBlock::failed, std::memory_order_release);
    wake_sleepers(any_rank);
  }

  /// Throws the failure that stands, which is this one unless another came first.
  [[noreturn]] void fail_in(const Op& op, const Failure& failure) const {
    fail(failure);
    raise_failure(name_of(op), op.site);
  }

  [[nodiscard, gnu::cold]] std::string describe_call(const Awaited& awaited) const {
    return failures::awaited_call(info, awaited.call, describe(awaited.signature.followed(false)));
  }

  [[nodiscard, gnu::cold]] Failure leaver_failure(int rank, const Awaited& awaited) const {
    return failures::left(info, rank, describe_call(awaited), last_calls_of(rank));
  }

  /// Wakes the ranks that sleep until this one posts. No fence comes between the post and this load, so a
  /// rank that is just falling asleep can be missed. That is why its first sleep is short.
  void notify_peers() const {
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (layout.control().sleepers.load(std::memory_order_relaxed) != 0) [[unlikely]]
      wake_sleepers(static_cast<std::uint32_t>(info.rank) + 1);
  }

  [[nodiscard]] bool has_left(int rank) const { return layout.rank_slot(rank).has_left.load(); }

  /// A rank leaves before its socket vanishes, so the second `has_left` keeps a normal exit from counting.
  [[nodiscard]] bool has_died(int rank) const {
    return !has_left(rank) && has_vanished(rank) && !has_left(rank);
  }

  void look_for_death(int rank) const {
    if (!has_failed() && has_died(rank)) fail(failures::died(info, rank, last_calls_of(rank)));
  }

  void look_for_deaths() const {
    for (int rank = 0; rank < info.size; ++rank) look_for_death(rank);
  }

  /// The same for a rank that waits, at a cost that does not grow with the communicator. It probes the next
  /// few ranks, unless another has done so since its last call.
  [[gnu::cold]] void take_turn_looking_for_deaths() const {
    constexpr int most_probes = 64;
    const auto count = to_size(std::min(info.size, most_probes));
    if (!layout.control().probes.compare_exchange_strong(known_probes_, known_probes_ + count)) return;
    for (const std::uint64_t end = known_probes_ + count; known_probes_ != end; ++known_probes_)
      look_for_death(static_cast<int>(known_probes_ % to_size(info.size)));
  }

  /// A rank's last calls and what it waits for, as lines of a message.
  [[nodiscard, gnu::cold]] std::string last_calls_of(int rank) const {
    const RankSlot& slot = layout.rank_slot(rank);
    const std::string history = slot.recorder.history();
    const int awaited = slot.wait.peer_plus_one.load(std::memory_order_relaxed) - 1;
    return text({"\n  rank ", rank, " (process ", addresses[to_size(rank)].process,
                 awaited >= 0 && !has_vanished(rank) ? text({", itself waiting for rank ", awaited}) : "",
                 history.empty() ? ") has made no call on it" : ") last called:", history});
  }

  SharedMemory memory;
  const ShmLayout layout;
  WaitPolicy wait_policy;
  /// See cpu/order_check.hpp.
  bool checks_order = false;
  StorePolicyTuner store_tuner;
  PeerMemory peer_memory{*this};

 private:
  [[gnu::noinline]] void wake_sleepers(std::uint32_t poster) const {
    for (int rank = 0; rank < info.size; ++rank) {
      std::atomic<std::uint32_t>& wake_on = layout.control().wake_on[rank];
      const std::uint32_t wanted = wake_on.load(std::memory_order_relaxed);
      const bool matches = wanted != 0 && (wanted == poster || wanted == any_rank || poster == any_rank);
      if (matches && wake_on.exchange(0) != 0) cpu::futex_wake_all(wake_on);
    }
  }

  [[noreturn, gnu::cold]] void raise_failure(std::string_view what, const Site& site) const {
    const Failure standing = failure();
    info.raise(standing.kind, what, site, {standing.message});
  }

  mutable std::uint64_t known_probes_ = 0;
};

}  // namespace tutti::detail::shm
