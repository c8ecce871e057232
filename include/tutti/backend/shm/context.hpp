#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/backend/cpu/futex.hpp>
#include <tutti/backend/shm/layout.hpp>
#include <tutti/backend/shm/process.hpp>
#include <tutti/backend/shm/store_policy_tuner.hpp>
#include <tutti/core/failure_texts.hpp>
#include <tutti/os/backoff.hpp>

namespace tutti::detail::shm {

/// What a rank's collectives and transfers on one communicator share: the mapped memory, the peers and
/// whether they are alive, and the failure that all ranks see.
class ShmContext {
 public:
  /// In `RankSlot::wake_on`: any rank's post shall wake the sleeper.
  static constexpr std::uint32_t any_rank = max_ranks + 1;

  ShmContext(CommInfo members, std::vector<int> process_ids, SharedMemory shared)
      : info{std::move(members)},
        processes{std::move(process_ids)},
        memory{std::move(shared)},
        layout{memory.data(), info.size} {
    own_slot().process_start_time.store(read_process_status(::getpid()).start_time,
                                        std::memory_order_relaxed);
  }
  ShmContext(const ShmContext&) = delete;
  ShmContext& operator=(const ShmContext&) = delete;
  ~ShmContext() { leave(); }

  /// False in a forked child, which has the object but is not the rank.
  [[nodiscard]] bool is_own_process() const { return processes[to_size(info.rank)] == ::getpid(); }

  [[gnu::cold]] void leave() const {
    if (is_own_process()) own_slot().has_left.store(true, std::memory_order_release);
  }

  [[nodiscard]] RankSlot& own_slot() const { return layout.rank_slot(info.rank); }
  [[nodiscard]] bool has_failed() const {
    return layout.control().health.load(std::memory_order_relaxed) != ControlBlock::healthy;
  }

  void check(std::string_view what, const Site& site) const {
    if (has_failed()) [[unlikely]]
      raise_failure(what, site);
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

  /// `round` is 0 in a send or a receive.
  [[nodiscard, gnu::cold]] std::string awaited_call(const Op& op, std::uint64_t round) const {
    return failures::awaited_call(info, round == 0 ? 0 : own_slot().recorder.collectives(),
                                  describe(Signature{op, info.size}));
  }

  [[noreturn]] void fail_for_leaver(const Op& op, int rank, std::uint64_t round) const {
    fail_in(op, failures::left(info, rank, awaited_call(op, round), last_calls_of(rank)));
  }

  /// Wakes the ranks that sleep until this one posts. No fence comes between the post and this load, so a
  /// rank that is just falling asleep can be missed. That is why its first sleep is short.
  void notify_peers() const {
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (layout.control().sleepers.load(std::memory_order_relaxed) != 0) [[unlikely]]
      wake_sleepers(static_cast<std::uint32_t>(info.rank) + 1);
  }

  [[nodiscard]] ProcessState state_of(int rank) const {
    const ProcessStatus status = read_process_status(processes[to_size(rank)]);
    const std::uint64_t start_time =
        layout.rank_slot(rank).process_start_time.load(std::memory_order_relaxed);
    const bool id_is_reused = start_time != 0 && status.start_time != 0 && status.start_time != start_time;
    return id_is_reused ? ProcessState::dead : status.state;
  }

  [[nodiscard]] bool has_left(int rank) const {
    return layout.rank_slot(rank).has_left.load(std::memory_order_acquire);
  }

  /// Fails the communicator if a rank's process has ended without leaving it.
  void look_for_deaths() const {
    for (int rank = 0; rank < info.size && !has_failed(); ++rank) {
      // A rank leaves before it ends, so the second `has_left` keeps a normal exit from counting as a death.
      if (rank == info.rank || has_left(rank) || state_of(rank) != ProcessState::dead || has_left(rank))
        continue;
      fail(failures::died(info, rank, last_calls_of(rank)));
    }
  }

  /// A rank's last calls and its process's state, as lines of a message.
  [[nodiscard, gnu::cold]] std::string last_calls_of(int rank) const {
    const RankSlot& slot = layout.rank_slot(rank);
    const std::string history = slot.recorder.history();
    const int awaited = slot.wait.peer_plus_one.load(std::memory_order_relaxed) - 1;
    const ProcessState state = state_of(rank);
    return text(
        {"\n  rank ", rank, " (process ", processes[to_size(rank)],
         state == ProcessState::stopped ? ", stopped" : "",
         state == ProcessState::running && awaited >= 0 ? text({", itself waiting for rank ", awaited}) : "",
         history.empty() ? ") has made no call on it" : ") last called:", history});
  }

  const CommInfo info;
  const std::vector<int> processes;
  SharedMemory memory;
  const ShmLayout layout;
  /// Whether the job has more ranks than cores. Spinning would then keep a peer from running.
  bool is_oversubscribed = true;
  /// See cpu/order_check.hpp.
  bool checks_order = false;
  StorePolicyTuner store_tuner;

 private:
  [[gnu::noinline]] void wake_sleepers(std::uint32_t poster) const {
    for (int rank = 0; rank < info.size; ++rank) {
      std::atomic<std::uint32_t>& wake_on = layout.rank_slot(rank).wake_on;
      const std::uint32_t wanted = wake_on.load(std::memory_order_relaxed);
      const bool matches = wanted != 0 && (wanted == poster || wanted == any_rank || poster == any_rank);
      if (matches && wake_on.exchange(0) != 0) cpu::futex_wake_all(wake_on);
    }
  }

  [[noreturn, gnu::cold]] void raise_failure(std::string_view what, const Site& site) const {
    const ControlBlock& control = layout.control();
    const Deadline deadline{std::chrono::seconds{1}};
    for (Backoff backoff; control.health.load(std::memory_order_acquire) != ControlBlock::failed;
         backoff.pause()) {
      if (deadline.passed())
        info.raise(ErrorKind::peer, what, site, {"a rank stopped while it reported a failure"});
    }
    info.raise(control.failure_kind, what, site, {control.failure_message});
  }
};

}  // namespace tutti::detail::shm
