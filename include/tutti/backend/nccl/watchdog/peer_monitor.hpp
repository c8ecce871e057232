#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include <tutti/backend/nccl/watchdog/mismatch_checker.hpp>

namespace tutti::detail::nccl {

/// Finds the ranks of a communicator that are late, dead or gone, and fails it. A rank asks its successor at
/// every tick whether it is there, so any death is seen by one rank, which tells all. A rank that leaves
/// sends a leave message along the RankTree. A call that stays unconfirmed for the timeout has a rank that is
/// late.
class PeerMonitor {
 public:
  PeerMonitor(const CommInfo& info, CommControlPlane& control, FailureState& failure_state,
              LastCalls& last_calls, MismatchChecker& checker)
      : info_{info},
        control_{control},
        failure_state_{failure_state},
        last_calls_{last_calls},
        checker_{checker} {
    control.serve(Topic::leave, [this](int sender, ByteReader body) {
      LeaveMessage leave{body.take<LeaveMessage::Header>(), std::string{body.rest()}};
      checker_.confirm_through(leave.header.collectives);
      const std::lock_guard lock{mutex_};
      if (sender == last_calls_.successor() && leave.header.rank == sender) has_successor_left_ = true;
      if (!first_leave_) first_leave_ = std::move(leave);
      return std::string{};
    });
  }

  /// In a large job, the first rank that times out tells the others before they all ask around.
  [[nodiscard]] Milliseconds timeout_offset() const { return Milliseconds{info_.rank}; }

  void tick() {
    const std::map<int, std::uint64_t> oldest_transfers = checker_.tick();
    look_for_early_leave();
    look_for_dead_successor();
    look_for_late_ranks(oldest_transfers);
  }

  /// All of this rank's calls are confirmed, and the ticks have stopped. All ranks that leave so have made
  /// the same number of collectives, so a rank passes on only the first leave message.
  void announce_leave() const {
    checker_.send_confirmed_positions();
    checker_.log.counters().has_left = 1;
    const std::string message =
        LeaveMessage{{checker_.log.collectives(), info_.rank}, last_calls_.own()}.encode();
    std::vector<int> ranks = RankTree{info_}.neighbours();
    if (const int predecessor = last_calls_.predecessor_of(info_.rank);
        std::ranges::count(ranks, predecessor) == 0)
      ranks.push_back(predecessor);
    for (const int rank : ranks) control_.call_once(rank, Topic::leave, message);
  }

 private:
  struct LeaveMessage {
    struct Header {
      std::uint64_t collectives;
      std::int64_t rank;
    };

    Header header;
    std::string last_calls;

    [[nodiscard]] std::string encode() const { return text({bytes_of(header), last_calls}); }
  };

  /// How long one call has been the oldest that is unconfirmed.
  struct StallTimer {
    std::uint64_t call = UINT64_MAX;
    WaitClock::TimePoint since{};

    bool has_lasted(std::uint64_t oldest, Milliseconds timeout, Milliseconds margin) {
      if (std::exchange(call, oldest) != oldest) since = WaitClock::now();
      return std::chrono::duration_cast<Milliseconds>(WaitClock::now() - since) - margin >= timeout;
    }
  };

  void look_for_early_leave() {
    std::unique_lock lock{mutex_};
    if (!first_leave_) return;
    lock.unlock();  // it is written once
    const LeaveMessage& leave = *first_leave_;
    if (checker_.log.collectives() > leave.header.collectives)
      return failure_state_.fail(checker_.describer.of_lost(static_cast<int>(leave.header.rank),
                                                            " left before it had matched the calls of ",
                                                            leave.last_calls));
    if (std::exchange(has_passed_on_leave_, true)) return;
    for (const int rank : RankTree{info_}.neighbours())
      control_.call_once(rank, Topic::leave, leave.encode());
  }

  [[nodiscard]] bool has_successor_left() const {
    const std::lock_guard lock{mutex_};
    return has_successor_left_;
  }

  void look_for_dead_successor() {
    if (has_successor_left() || failure_state_.has_failed()) return;
    const Reply::Status state = last_calls_.poll_successor();
    has_seen_successor_ = has_seen_successor_ || state == Reply::Status::answered;
    const bool gone =
        state == Reply::Status::gone || (state == Reply::Status::unknown && has_seen_successor_);
    // Seen twice, because its leave message may still have been on the way the first time.
    if (std::exchange(seemed_gone_, gone) && gone && !has_successor_left())
      checker_.fail_for_lost(last_calls_.successor());
  }

  void look_for_late_ranks(const std::map<int, std::uint64_t>& oldest_transfers) {
    std::erase_if(for_transfers_, [&](const auto& entry) { return !oldest_transfers.contains(entry.first); });
    for (const auto& [peer, index] : oldest_transfers) {
      if (for_transfers_[peer].has_lasted(index, info_.timeout, Milliseconds{0}) &&
          !failure_state_.has_failed())
        failure_state_.fail(checker_.describer.of_late_transfer(peer));
    }
    const std::uint64_t confirmed = checker_.log.confirmed();
    if (confirmed == checker_.log.collectives() ||
        !for_collective_.has_lasted(confirmed, info_.timeout, timeout_offset()))
      return;
    if (const auto failure = checker_.describer.of_late_collective()) failure_state_.fail(*failure);
    for_collective_ = {};
  }

  const CommInfo& info_;
  const CommControlPlane& control_;
  FailureState& failure_state_;
  LastCalls& last_calls_;
  MismatchChecker& checker_;

  mutable std::mutex mutex_;
  std::optional<LeaveMessage> first_leave_;
  bool has_successor_left_ = false;

  bool has_passed_on_leave_ = false;
  bool has_seen_successor_ = false;
  bool seemed_gone_ = false;
  StallTimer for_collective_;
  std::map<int, StallTimer> for_transfers_;
};

}  // namespace tutti::detail::nccl
