#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <string>
#include <vector>

#include <sched.h>

#include <tutti/backend/cpu/order_check.hpp>
#include <tutti/backend/shm/link.hpp>

namespace tutti::detail::shm {

/// One wait for one peer. The caller polls what it waits for, and pauses in between: the pauses spin, or
/// yield if ranks share cores, and then sleep. Every so often they look for a reason why the peer will never
/// come, and throw.
class Patience {
 public:
  enum class Woken {
    by_peer,    ///< only the peer's post ends this wait
    by_anyone,  ///< sends and receives with other ranks are under way too
    by_clock,   ///< and on other communicators, whose ranks cannot ring this one's bell
  };

  /// `round` is the round that all ranks must post; 0 in a send or a receive.
  Patience(Link& link, const Op& op, int peer, std::uint64_t round, Woken woken)
      : link_{link}, op_{op}, peer_{peer}, round_{round}, woken_{woken}, spins_{link.crowded ? 0 : spins} {}
  Patience(const Patience&) = delete;
  Patience& operator=(const Patience&) = delete;

  ~Patience() {
    if (!sleepy_) return;
    link_.own_seat().awaited.store(0, std::memory_order_relaxed);
    link_.own_seat().asleep.store(0, std::memory_order_relaxed);
    link_.board.notices().sleepers.fetch_sub(1);
  }

  /// True if it has just looked around.
  bool pause() {
    if (spins_ == 0) return pause_longer();
    --spins_;
    relax();
    return false;
  }

 private:
  static constexpr int spins = 200;
  static constexpr std::chrono::microseconds wakeful{300};
  static constexpr std::chrono::microseconds first_sleep{200};
  static constexpr Milliseconds between_looks{100};

  [[gnu::noinline]] bool pause_longer() {
    link_.check(name_of(op_), op_.site);
    const Clock::time_point now = Clock::now();
    if (since_ == Clock::time_point{}) since_ = looked_ = polled_after_ = now;
    if (now - since_ >= wakeful) return sleep(now);
    // A yield to a thread that is no rank would lose a whole time slice.
    if (link_.crowded) {
      ::sched_yield();
    } else {
      spins_ = spins;
    }
    return false;
  }

  [[gnu::cold]] bool sleep(Clock::time_point now) {
    Seat& seat = link_.own_seat();
    if (!std::exchange(sleepy_, true)) {
      link_.board.notices().sleepers.fetch_add(1);
      seat.waiting_since.store(now.time_since_epoch().count());
      const Signature transfer = round_ == 0 ? Signature{op_, link_.info.size} : Signature{};
      seat.awaited_transfer[0].store(transfer.call);
      seat.awaited_transfer[1].store(transfer.bytes);
      seat.awaited.store(peer_ + 1);
    }
    // The caller has polled in vain since the last pause began.
    seat.still_waiting_at.store(std::exchange(polled_after_, now).time_since_epoch().count());
    if (peer_has_left_) link_.fail_for_leaver(op_, peer_, round_);
    if (overdue_) fail_for_absentees();
    if (now - looked_ >= std::min(between_looks, link_.info.timeout)) {
      look_around(looked_ = now);
      return true;
    }

    const std::uint32_t bell =
        woken_ == Woken::by_peer ? static_cast<std::uint32_t>(peer_) + 1 : Link::anyone;
    if (seat.asleep.exchange(bell) != bell) {
      next_sleep_ = first_sleep;  // the caller polls once more before it sleeps
    } else {
      cpu::sleep_on(seat.asleep, bell, next_sleep_);
      next_sleep_ = woken_ == Woken::by_clock ? Milliseconds{1} : between_looks / 4;
    }
    return false;
  }

  /// What concerns the awaited peer is only noted, for after the next poll: it may have posted meanwhile.
  [[gnu::cold]] void look_around(Clock::time_point now) {
    link_.look_for_deaths();
    for (int rank = 0; round_ != 0 && rank < link_.info.size; ++rank) {
      if (link_.has_left(rank) && !has_posted(rank)) link_.fail_for_leaver(op_, rank, round_);
    }
    peer_has_left_ = link_.has_left(peer_);
    overdue_ = std::chrono::duration_cast<Milliseconds>(now - since_) >= link_.info.timeout;
    look_for_deadlock();
  }

  [[nodiscard]] bool has_posted(int rank) const {
    return link_.board.envelope(rank, round_).number.load(std::memory_order_acquire) >= round_;
  }

  /// A ring of ranks that each wait for the next, and that each polled in vain after the last began to wait.
  [[gnu::cold]] void look_for_deadlock() const {
    Clock::rep last_began = 0;
    Clock::rep first_polled = Clock::now().time_since_epoch().count();
    std::string calls;
    int rank = link_.info.rank;
    for (int steps = 0; steps == 0 || rank != link_.info.rank; ++steps) {
      const Seat& seat = link_.board.seat(rank);
      first_polled = std::min(first_polled, seat.still_waiting_at.load());
      const int awaited = seat.awaited.load() - 1;
      last_began = std::max(last_began, seat.waiting_since.load());
      if (awaited < 0 || steps == link_.info.size) return;
      const Signature transfer{seat.awaited_transfer[0].load(), seat.awaited_transfer[1].load(), 0};
      append(calls, {"\n  rank ", rank, " waits for rank ", awaited, ": ",
                     is_transfer(transfer.kind()) ? seat.recorder.find(transfer) : seat.recorder.last()});
      rank = awaited;
    }
    if (Clock::duration{first_polled - last_began} < between_looks) return;
    link_.fail_in(op_, ErrorKind::mismatch, {cpu::deadlock_summary(link_.info, link_.checks), calls});
  }

  [[noreturn, gnu::cold]] void fail_for_absentees() const {
    constexpr std::size_t most_stories = 8;
    std::vector<int> absent;
    std::string stories;
    for (int rank = 0; rank < link_.info.size; ++rank) {
      if (rank != peer_ && (round_ == 0 || has_posted(rank))) continue;
      absent.push_back(rank);
      if (absent.size() <= most_stories) stories += link_.story_of(rank);
    }
    link_.fail_in(op_, ErrorKind::timeout,
                  {link_.info.who(absent), " of ", link_.info.label(), " did not arrive within ",
                   to_text(link_.info.timeout), " for ", link_.awaited_call(op_, round_), stories,
                   cpu::timeout_advice(link_.checks)});
  }

  Link& link_;
  const Op& op_;
  int peer_;
  std::uint64_t round_;
  Woken woken_;
  int spins_;
  Clock::time_point since_{}, looked_{}, polled_after_{};
  std::chrono::nanoseconds next_sleep_ = first_sleep;
  bool sleepy_ = false;
  bool peer_has_left_ = false;
  bool overdue_ = false;
};

}  // namespace tutti::detail::shm
