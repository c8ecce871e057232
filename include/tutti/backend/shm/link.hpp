#pragma once

#include <atomic>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/backend/cpu/futex.hpp>
#include <tutti/backend/shm/board.hpp>
#include <tutti/backend/shm/courier.hpp>
#include <tutti/backend/shm/process.hpp>
#include <tutti/os/backoff.hpp>

namespace tutti::detail::shm {

/// A rank's tie to its peers: who they are, whether they are still there, and the failure that all share.
class Link {
 public:
  /// In `Seat::asleep`: any rank's post shall wake the sleeper.
  static constexpr std::uint32_t anyone = max_ranks + 1;

  [[gnu::cold]] Link(CommInfo members, std::vector<int> process_ids, SharedMemory shared)
      : info{std::move(members)},
        processes{std::move(process_ids)},
        memory{std::move(shared)},
        board{memory.data(), info.size} {
    own_seat().born.store(vitals_of(::getpid()).born, std::memory_order_relaxed);
  }
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;
  ~Link() { leave(); }

  /// False in a forked child, which has the object but is not the rank.
  [[nodiscard]] bool is_own() const { return processes[to_size(info.rank)] == ::getpid(); }

  [[gnu::cold]] void leave() const {
    if (is_own()) own_seat().presence.store(Presence::left, std::memory_order_release);
  }

  [[nodiscard]] Seat& own_seat() const { return board.seat(info.rank); }
  [[nodiscard]] bool has_failed() const {
    return board.notices().stage.load(std::memory_order_relaxed) != Notices::healthy;
  }

  void check(std::string_view what, const Site& site) const {
    if (has_failed()) [[unlikely]]
      raise_failure(what, site);
  }

  /// Tells all ranks, unless one has already told of a failure.
  [[gnu::cold]] void fail(ErrorKind fault, std::string_view message) const {
    Notices& notices = board.notices();
    auto expected = Notices::healthy;
    if (!notices.stage.compare_exchange_strong(expected, Notices::failing)) return;
    notices.kind = fault;
    message.copy(notices.message, sizeof notices.message - 1);
    notices.stage.store(Notices::failed, std::memory_order_release);
    wake(anyone);
  }

  /// Throws the failure that stands, which is this one unless another came first.
  [[noreturn, gnu::cold]] void fail_in(const Op& op, ErrorKind fault, TextParts message) const {
    fail(fault, text(message));
    raise_failure(name_of(op), op.site);
  }

  /// `round` is 0 in a send or a receive.
  [[gnu::cold]] [[nodiscard]] std::string awaited_call(const Op& op, std::uint64_t round) const {
    const std::string call = describe(Signature{op, info.size});
    return round == 0 ? text({"rank ", info.rank, "'s ", call})
                      : text({"call ", own_seat().recorder.collectives(), ", ", call});
  }

  [[noreturn, gnu::cold]] void fail_for_leaver(const Op& op, int rank, std::uint64_t round) const {
    fail_in(op, ErrorKind::peer,
            {info.who(rank), " of ", info.label(), " left before ", awaited_call(op, round), story_of(rank)});
  }

  /// Wakes the ranks that sleep until this one posts. No fence comes between the post and this look, so
  /// a rank that is just falling asleep can be missed; for that its first sleep is short.
  void announce() const {
    std::atomic_signal_fence(std::memory_order_seq_cst);
    if (board.notices().sleepers.load(std::memory_order_relaxed) != 0) [[unlikely]]
      wake(static_cast<std::uint32_t>(info.rank) + 1);
  }

  [[gnu::cold]] [[nodiscard]] Vitals::State state_of(int rank) const {
    const Vitals vitals = vitals_of(processes[to_size(rank)]);
    const std::uint64_t born = board.seat(rank).born.load(std::memory_order_relaxed);
    return born != 0 && vitals.born != 0 && vitals.born != born ? Vitals::State::dead : vitals.state;
  }

  [[nodiscard]] bool has_left(int rank) const {
    return board.seat(rank).presence.load(std::memory_order_acquire) == Presence::left;
  }

  /// Fails the communicator if a rank's process has ended without leaving it.
  [[gnu::cold]] void look_for_deaths() const {
    for (int rank = 0; rank < info.size && !has_failed(); ++rank) {
      // A rank leaves before it ends, so asking again in this order never takes that for a death.
      if (rank == info.rank || has_left(rank) || state_of(rank) != Vitals::State::dead || has_left(rank))
        continue;
      fail(ErrorKind::peer, text({info.who(rank), " of ", info.label(), " died", story_of(rank)}));
    }
  }

  /// What a rank did last, and what it does now.
  [[gnu::cold]] [[nodiscard]] std::string story_of(int rank) const {
    const Seat& seat = board.seat(rank);
    const std::string history = seat.recorder.history();
    const int awaited = seat.awaited.load(std::memory_order_relaxed) - 1;
    const Vitals::State state = state_of(rank);
    return text(
        {"\n  rank ", rank, " (process ", processes[to_size(rank)],
         state == Vitals::State::stopped ? ", stopped" : "",
         state == Vitals::State::running && awaited >= 0 ? text({", itself waiting for rank ", awaited}) : "",
         history.empty() ? ") has made no call on it" : ") last called:", history});
  }

  const CommInfo info;
  const std::vector<int> processes;
  SharedMemory memory;
  const Board board;
  /// Whether the job has more ranks than cores. Spinning would then keep a peer from running.
  bool crowded = true;
  /// Whether calls must keep to NCCL's order; see cpu/order_check.hpp.
  bool checks = false;
  Courier courier;

 private:
  [[gnu::noinline]] void wake(std::uint32_t poster) const {
    for (int rank = 0; rank < info.size; ++rank) {
      std::atomic<std::uint32_t>& asleep = board.seat(rank).asleep;
      const std::uint32_t wanted = asleep.load(std::memory_order_relaxed);
      const bool concerned = wanted != 0 && (wanted == poster || wanted == anyone || poster == anyone);
      if (concerned && asleep.exchange(0) != 0) cpu::wake_all_on(asleep);
    }
  }

  [[noreturn, gnu::cold, gnu::noinline]] void raise_failure(std::string_view what, const Site& site) const {
    const Notices& notices = board.notices();
    const Deadline deadline{std::chrono::seconds{1}};
    for (Backoff backoff; notices.stage.load(std::memory_order_acquire) != Notices::failed; backoff.pause()) {
      if (deadline.passed())
        info.raise(ErrorKind::peer, what, site, {"a rank stopped while it reported a failure"});
    }
    info.raise(notices.kind, what, site, {notices.message});
  }
};

}  // namespace tutti::detail::shm
