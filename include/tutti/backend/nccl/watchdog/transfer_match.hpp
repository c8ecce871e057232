#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include <tutti/backend/nccl/watchdog/call_log.hpp>

namespace tutti::detail::nccl {

/// Pairs one rank's transfers with a peer's, as the GPUs would run them with no buffering: a rank's launches
/// run in order, and a launch ends once all of its transfers have been matched.
class TransferMatch {
 public:
  enum class Conflict {
    none,
    payload,   ///< a send and its recv differ
    deadlock,  ///< each rank waits for a call that the other makes later
  };

  TransferMatch(const PairLog& own, const PairLog& peer) {
    for (std::size_t direction = 0; direction < 2; ++direction) {
      confirmed[direction] = std::max(own.state.confirmed[direction], peer.state.confirmed[1 - direction]);
      own_[direction] = unconfirmed(own, direction, confirmed[direction]);
      peer_[direction] = unconfirmed(peer, 1 - direction, confirmed[direction]);
    }
    for (bool advanced = true; advanced;) {
      own_call = oldest(own_);
      peer_call = oldest(peer_);
      if (!own_call || !peer_call) break;
      advanced = match(0) || (conflict == Conflict::none && match(1));
      if (conflict != Conflict::none) return;
    }
    if ((own_call && peer_call) || (own_call && has_passed(peer.state, *own_call)) ||
        (peer_call && has_passed(own.state, *peer_call)))
      conflict = Conflict::deadlock;
  }

  std::uint64_t confirmed[2]{};  ///< the last matched position of this rank's sends and of its receives
  Conflict conflict = Conflict::none;
  /// Each rank's call in the conflict; without one, its oldest that is unmatched.
  std::optional<LoggedTransfer> own_call, peer_call;

 private:
  using Queue = std::vector<LoggedTransfer>;  // newest first

  /// Whether a rank has made a collective or an all_to_all_v that must come after its partner for `transfer`.
  static bool has_passed(const PairLog::Summary& rank, const LoggedTransfer& transfer) {
    return transfer.epoch < rank.epoch ||
           transfer.position <= rank.last_of_alltoallv[1 - transfer.direction()];
  }

  static Queue unconfirmed(const PairLog& log, std::size_t direction, std::uint64_t confirmed) {
    Queue queue;
    for (const LoggedTransfer& transfer : log.transfers) {
      if (transfer.direction() == direction && transfer.position > confirmed) queue.push_back(transfer);
    }
    std::ranges::reverse(queue);
    return queue;
  }

  static std::optional<LoggedTransfer> oldest(std::span<const Queue> queues) {
    std::optional<LoggedTransfer> found;
    for (const Queue& queue : queues) {
      if (!queue.empty() && (!found || queue.back().launch < found->launch)) found = queue.back();
    }
    return found;
  }

  /// Matches the next pair in one direction, if both are in their ranks' oldest launches.
  bool match(std::size_t direction) {
    Queue& own = own_[direction];
    Queue& peer = peer_[direction];
    if (own.empty() || peer.empty() || own.back().launch != own_call->launch ||
        peer.back().launch != peer_call->launch)
      return false;
    own_call = own.back();
    peer_call = peer.back();
    if (own_call->signature.payload() != peer_call->signature.payload()) {
      conflict = Conflict::payload;
    } else if (own_call->epoch != peer_call->epoch || own_call->position != peer_call->position) {
      conflict = Conflict::deadlock;
    } else {
      confirmed[direction] = own_call->position;
      own.pop_back();
      peer.pop_back();
    }
    return conflict == Conflict::none;
  }

  Queue own_[2], peer_[2];  // by this rank's direction
};

}  // namespace tutti::detail::nccl
