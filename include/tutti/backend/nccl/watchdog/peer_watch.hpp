#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include <tutti/backend/nccl/watchdog/agreement.hpp>

namespace tutti::detail::nccl {

/// Finds the ranks of a communicator that are late, dead or gone, and fails it. A rank asks its successor at
/// every tick whether it is there, so any death is seen by one rank, which tells all. A rank that leaves
/// sends a leave message along the RankTree. A call that stays unconfirmed for the timeout has a rank that is
/// late.
class PeerWatch {
 public:
  PeerWatch(const CommInfo& info, ControlChannel& channel, Health& health, LastCalls& last_calls,
            Agreement& agreement)
      : info_{info}, channel_{channel}, health_{health}, last_calls_{last_calls}, agreement_{agreement} {
    channel.serve(Topic::leave, [this](int sender, ByteReader body) {
      Leave leave{body.take<Leave::Header>(), std::string{body.rest()}};
      agreement_.confirm_through(leave.header.collectives);
      const std::lock_guard lock{mutex_};
      if (sender == last_calls_.successor() && leave.header.rank == sender) has_successor_left_ = true;
      if (!first_leave_) first_leave_ = std::move(leave);
      return std::string{};
    });
  }

  /// In a large job, the first rank that times out tells the others before they all ask around.
  [[nodiscard]] Milliseconds stagger() const { return Milliseconds{info_.rank}; }

  void tick() {
    const std::map<int, std::uint64_t> oldest_transfers = agreement_.tick();
    look_for_leaver();
    look_for_dead_successor();
    look_for_late_ranks(oldest_transfers);
  }

  /// All of this rank's calls are confirmed, and the ticks have stopped. All ranks that leave so have made
  /// the same number of collectives, so a rank passes on only the first leave message.
  void announce_leave() const {
    agreement_.send_confirmed_positions();
    agreement_.log.header().has_left = 1;
    const std::string message = Leave{{agreement_.log.collectives(), info_.rank}, last_calls_.own()}.encode();
    std::vector<int> ranks = RankTree{info_}.neighbours();
    if (const int predecessor = last_calls_.predecessor_of(info_.rank);
        std::ranges::count(ranks, predecessor) == 0)
      ranks.push_back(predecessor);
    for (const int rank : ranks) channel_.call_once(rank, Topic::leave, message);
  }

 private:
  struct Leave {
    struct Header {
      std::uint64_t collectives;
      std::int64_t rank;
    };

    Header header;
    std::string last_calls;

    [[nodiscard]] std::string encode() const { return text({bytes_of(header), last_calls}); }
  };

  /// How long one call has been the oldest that is unconfirmed.
  struct Wait {
    std::uint64_t call = UINT64_MAX;
    Clock::time_point since{};

    bool has_lasted(std::uint64_t oldest, Milliseconds timeout, Milliseconds margin) {
      if (std::exchange(call, oldest) != oldest) since = Clock::now();
      return std::chrono::duration_cast<Milliseconds>(Clock::now() - since) - margin >= timeout;
    }
  };

  void look_for_leaver() {
    std::unique_lock lock{mutex_};
    if (!first_leave_) return;
    lock.unlock();  // it is written once
    const Leave& leave = *first_leave_;
    if (agreement_.log.collectives() > leave.header.collectives)
      return health_.fail(agreement_.diagnosis.of_lost(static_cast<int>(leave.header.rank),
                                                       " left before it had matched the calls of ",
                                                       leave.last_calls));
    if (std::exchange(has_passed_on_leave_, true)) return;
    for (const int rank : RankTree{info_}.neighbours())
      channel_.call_once(rank, Topic::leave, leave.encode());
  }

  [[nodiscard]] bool has_successor_left() const {
    const std::lock_guard lock{mutex_};
    return has_successor_left_;
  }

  void look_for_dead_successor() {
    if (has_successor_left() || health_.has_failed()) return;
    const Reply::State state = last_calls_.poll_successor();
    has_seen_successor_ = has_seen_successor_ || state == Reply::State::answered;
    const bool gone = state == Reply::State::gone || (state == Reply::State::unknown && has_seen_successor_);
    // Seen twice, because its leave message may still have been on the way the first time.
    if (std::exchange(seemed_gone_, gone) && gone && !has_successor_left())
      agreement_.lose(last_calls_.successor());
  }

  void look_for_late_ranks(const std::map<int, std::uint64_t>& oldest_transfers) {
    std::erase_if(for_transfers_, [&](const auto& entry) { return !oldest_transfers.contains(entry.first); });
    for (const auto& [peer, index] : oldest_transfers) {
      if (for_transfers_[peer].has_lasted(index, info_.timeout, Milliseconds{0}) && !health_.has_failed())
        health_.fail(agreement_.diagnosis.of_late_transfer(peer));
    }
    const std::uint64_t confirmed = agreement_.log.confirmed();
    if (confirmed == agreement_.log.collectives() ||
        !for_collective_.has_lasted(confirmed, info_.timeout, stagger()))
      return;
    if (const auto failure = agreement_.diagnosis.of_late_collective()) health_.fail(*failure);
    for_collective_ = {};
  }

  const CommInfo& info_;
  const ControlChannel& channel_;
  Health& health_;
  LastCalls& last_calls_;
  Agreement& agreement_;

  mutable std::mutex mutex_;
  std::optional<Leave> first_leave_;
  bool has_successor_left_ = false;

  bool has_passed_on_leave_ = false;
  bool has_seen_successor_ = false;
  bool seemed_gone_ = false;
  Wait for_collective_;
  std::map<int, Wait> for_transfers_;
};

}  // namespace tutti::detail::nccl
