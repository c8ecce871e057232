#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <tutti/backend/nccl/p2p_connector.hpp>
#include <tutti/backend/nccl/watchdog/call_log.hpp>
#include <tutti/backend/nccl/watchdog/last_calls.hpp>

namespace tutti::detail::nccl {

/// A first call blocks the host until its peers make it, so two ranks that make first calls on two
/// communicators in opposite orders deadlock. This finds such a pair. It does so only where one thread of
/// each process uses tutti, as another thread could still make the missing call.
class FirstCallDeadlockDetector {
 public:
  FirstCallDeadlockDetector(const CommInfo& info, CommControlPlane& control, const P2pConnector& connector,
                            const CallLog& log, const LastCalls& last_calls)
      : info_{info}, control_{control}, connector_{connector}, log_{log}, last_calls_{last_calls} {
    control.serve(Topic::blocked_launch, [this](int sender, ByteReader body) {
      const std::vector<int> peers = connector_.awaited_peers();
      const bool awaits_sender = peers.empty() ? body.take<std::uint64_t>() < log_.collectives()
                                               : std::ranges::count(peers, sender) != 0;
      return is_blocked_ && awaits_sender ? last_calls_.own() : std::string{};
    });
  }

  /// Counts this thread among those that use tutti.
  [[gnu::visibility("default")]] static void note_thread() {
    static constinit thread_local bool is_noted = false;
    if (!std::exchange(is_noted, true)) ++threads();
  }

  /// For the watchdog. True once a second while the same launch stays blocked.
  bool tick(bool in_launch, std::uint64_t launch) {
    const WaitClock::TimePoint now = WaitClock::now();
    if (std::exchange(launch_, launch) != launch || !in_launch || threads() != 1) {
      is_blocked_ = false;
      since_ = now;
    }
    if (now - since_ < std::chrono::seconds{1}) return false;
    since_ = now;
    return is_blocked_ = true;
  }

  /// The failure, if a rank that this launch waits for waits for this rank in a launch of `other`.
  [[nodiscard]] std::optional<Failure> find_cycle_with(const FirstCallDeadlockDetector& other) const {
    if (other.control_.plane() != control_.plane()) return std::nullopt;
    for (const int peer : awaited_peers()) {
      const std::vector<int>& members = other.info_.world_ranks;
      const auto member = std::ranges::find(members, info_.world_ranks[to_size(peer)]);
      if (member == members.end()) continue;
      const Reply reply = other.control_.call_once(static_cast<int>(member - members.begin()),
                                                   Topic::blocked_launch, bytes_of(other.log_.collectives()));
      if (reply.bytes.empty()) continue;
      return Failure{ErrorKind::mismatch,
                     text({"ranks wait for each other on ", info_.label(), " and ", other.info_.label(), "; ",
                           advice, "\n on ", in_quotes(info_.name), ":", last_calls_.own(), "\n on ",
                           in_quotes(other.info_.name), ":", reply.bytes})};
    }
    return std::nullopt;
  }

 private:
  static constexpr const char* advice =
      "a first call blocks the host until NCCL has connected its ranks, so make first calls on different "
      "communicators in one order on all ranks";

  [[gnu::visibility("default")]] static std::atomic<int>& threads() {
    static constinit std::atomic<int> count{0};
    return count;
  }

  /// Of the ranks that have not made a collective, each is left to its predecessor.
  [[nodiscard]] std::vector<int> awaited_peers() const {
    if (std::vector<int> peers = connector_.awaited_peers(); !peers.empty()) return peers;
    const Reply reply = control_.call(last_calls_.successor(), Topic::collective_count);
    if (!reply.answered() || ByteReader{reply.bytes}.take<std::uint64_t>() >= log_.collectives()) return {};
    return {last_calls_.successor()};
  }

  const CommInfo& info_;
  const CommControlPlane& control_;
  const P2pConnector& connector_;
  const CallLog& log_;
  const LastCalls& last_calls_;
  std::atomic<bool> is_blocked_{false};
  std::uint64_t launch_ = 0;
  WaitClock::TimePoint since_ = WaitClock::now();
};

}  // namespace tutti::detail::nccl
