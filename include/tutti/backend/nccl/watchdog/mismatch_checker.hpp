#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <tutti/backend/nccl/watchdog/failure_describer.hpp>
#include <tutti/backend/nccl/watchdog/peer_details.hpp>
#include <tutti/os/descriptor_passing.hpp>

namespace tutti::detail::nccl {

/// Compares this rank's CallLog with the other ranks', confirms what matches, and fails the communicator on
/// what does not. Ranks of one machine map each other's logs. Otherwise collectives are compared in
/// DigestAllReduce, and transfers by a request to the peer. Any thread may call it, and no member waits for a
/// rank to arrive.
class MismatchChecker {
 public:
  /// Reading more logs than this takes longer than a round.
  static constexpr int max_mapped_logs = 128;

  /// A comparison with what the other ranks have logged since a given moment.
  struct Watermark {
    std::uint64_t collectives;  ///< this rank's, at that moment
    std::uint64_t round;        ///< the first that is certain to start after it
  };

  /// `wake` has the watchdog call `advance_rounds` soon.
  MismatchChecker(const CommInfo& info, CommControlPlane& control, FailureState& failure_state,
                  const LastCalls& last_calls, std::function<void()> wake)
      : log{info},
        describer{info, control, failure_state, last_calls, log, mutex_},
        info_{info},
        control_{control},
        failure_state_{failure_state},
        last_calls_{last_calls} {
    bool shares_memory = info.size <= max_mapped_logs && details_of(control.peer(0)).shm_domain != 0;
    for (int rank = 1; rank < info.size && shares_memory; ++rank)
      shares_memory = details_of(control.peer(rank)).shm_domain == details_of(control.peer(0)).shm_domain;
    if (!shares_memory) all_reduce_.emplace(info, control, log, mutex_, std::move(wake));
    if (shares_memory) {
      log_server_.emplace();
      control.serve(Topic::log_locator, [this](int /*sender*/, ByteReader /*body*/) { return serve_log(); });
    }
    control.serve(Topic::pair_log, [this](int peer, ByteReader body) {
      const auto alltoallv = body.take<std::uint64_t>();
      const std::lock_guard lock{mutex_};
      // The peer may leave as soon as it has this reply, so this rank confirms the same transfers now.
      if (alltoallv == 0) match_transfers(peer, decode(body));
      return encode(log.pair_log(peer, alltoallv));
    });
  }

  CallLog log;
  FailureDescriber describer;

  /// Maps the logs of the ranks that have made theirs. Returns the first that is missing; none may be when
  /// the first call is logged.
  std::optional<int> map_logs() {
    for (int rank = static_cast<int>(mapped_.size()); !all_reduce_ && rank < info_.size; ++rank) {
      const Reply reply = control_.call_once(rank, Topic::log_locator);
      if (reply.status == Reply::Status::gone) fail_for_lost(rank);
      if (!reply.answered()) return rank;
      const DescriptorRequest request{log_server_->socket(),
                                      ByteReader{reply.bytes}.take<DescriptorLocator>()};
      const bool is_served = control_.call_once(rank, Topic::log_locator).answered();
      const Descriptor file = request.take();
      // The request is lost if the rank's queue was full, or it had no free descriptor.
      if (!file && is_served && ++failed_mappings_ > 200)
        failure_state_.fail(failures::cannot_go_on(info_, rank, "it cannot pass on a descriptor"));
      if (!file) return rank;
      failed_mappings_ = 0;
      mapped_.emplace_back(SharedMemory{file, SharedLog::bytes_for(info_.size)}, info_.size);
    }
    return std::nullopt;
  }

  [[nodiscard]] bool maps_logs() const { return !all_reduce_; }

  /// A rank whose mapped log says that the communicator has failed.
  [[nodiscard]] std::optional<int> find_failed_rank() const {
    for (int rank = 0; const SharedLog& peer : mapped_) {
      if (peer.counters().has_failed != 0) return rank;
      ++rank;
    }
    return std::nullopt;
  }

  /// Whether all calls of the launches up to `launch` are confirmed.
  [[nodiscard]] bool has_confirmed(std::uint64_t launch) {
    const std::lock_guard lock{mutex_};
    const std::uint64_t retired = retire_transfers();
    return (log.confirmed() == log.collectives() || log.collective(log.confirmed() + 1).launch > launch) &&
           (retired == log.counters().transfers || log.transfer(retired).launch > launch);
  }

  /// Compares now, for a thread that waits for confirmation.
  void compare_urgently() {
    compare_collectives();
    compare_transfers();
    if (!all_reduce_) return;
    // While a rank is late, ever fewer rounds are urgent, and then only the root's ticks start them.
    const std::lock_guard lock{mutex_};
    const Clock::time_point now = Clock::now();
    const std::pair state{log.confirmed(), log.collectives()};
    if (std::exchange(urgent_counts_, state) != state) urgent_since_ = next_urgent_round_ = now;
    if (state.first == state.second || now < next_urgent_round_ || now - urgent_since_ > Milliseconds{50})
      return;
    next_urgent_round_ = now + (now - urgent_since_) + std::chrono::microseconds{200};
    all_reduce_->request(all_reduce_->state().started + 1, true);
  }

  /// The same for the watchdog's tick. Returns the oldest unconfirmed transfer with each peer.
  std::map<int, std::uint64_t> tick() {
    compare_collectives();
    compare_transfers();
    if (!all_reduce_) compare_transfers(PingPeer::yes);
    const std::lock_guard lock{mutex_};
    if (all_reduce_ && log.confirmed() != log.collectives())
      all_reduce_->request(all_reduce_->state().started + 1, false);
    return oldest_transfers();
  }

  void advance_rounds(bool at_tick) {
    if (!all_reduce_) return;
    // A transfer of this rank's may have met a peer's collective, and that peer relies on the round to say
    // so.
    if (const auto mismatch = all_reduce_->advance(at_tick, [this] { return compare_transfers(); }))
      failure_state_.fail(describer.of(*mismatch));
  }

  Watermark take_watermark() {
    const std::lock_guard lock{mutex_};
    const Watermark watermark{log.collectives(), all_reduce_ ? all_reduce_->state().started + 2 : 0};
    if (all_reduce_ && log.confirmed() < watermark.collectives) all_reduce_->request(watermark.round, true);
    return watermark;
  }

  /// True once it is known that nothing which the ranks had logged at that moment disagrees with this rank's
  /// calls. A kernel that had finished by then cannot have met a mismatched one.
  bool is_consistent(const Watermark& watermark) {
    if (!compare_collectives() || !compare_transfers()) return false;
    if (log.confirmed() < watermark.collectives && !compare_peers_transfers()) return false;
    const std::lock_guard lock{mutex_};
    return !all_reduce_ || log.confirmed() >= watermark.collectives ||
           all_reduce_->state().finished >= watermark.round;
  }

  /// A rank has left after that many collectives, which it had confirmed.
  void confirm_through(std::uint64_t number) {
    const std::lock_guard lock{mutex_};
    log.counters().confirmed.store(std::max(log.confirmed(), std::min(number, log.collectives())));
  }

  /// For a rank that leaves. A peer that has missed the reply which confirmed their last transfers would
  /// find it gone and them unmatched.
  void send_confirmed_positions() const {
    for (int peer = 0; all_reduce_ && peer < info_.size; ++peer) {
      if (log.confirmed_position(peer, 0) != 0 || log.confirmed_position(peer, 1) != 0)
        control_.call_once(peer, Topic::pair_log, request_for(peer));
    }
  }

  /// Fails the communicator for a rank that is no longer there.
  void fail_for_lost(int rank) {
    failure_state_.fail(describer.of_lost(rank, " died or left, and is missed by ", last_calls_.of(rank)));
  }

 private:
  /// Whether to ask a peer if it is there, which its mapped log does not show.
  enum class PingPeer { no, yes };

  /// Answers the requests for this rank's log that have come, and returns where to send one.
  std::string serve_log() {
    try {
      log_server_->serve(log.memory().file());
    } catch (const BackendError&) {  // NOLINT(bugprone-empty-catch): whoever asked reports it
    }
    return std::string{bytes_of(log_server_->locator())};
  }

  [[nodiscard]] std::string request_for(int peer) const {
    return text({bytes_of(std::uint64_t{0}), encode(log.pair_log(peer))});
  }

  static std::string encode(const PairLog& pair) {
    std::string bytes{bytes_of(pair.state)};
    for (const LoggedTransfer& transfer : pair.transfers) put(bytes, transfer);
    return bytes;
  }

  static PairLog decode(ByteReader bytes) {
    PairLog pair{bytes.take<PairLog::Summary>(), {}};
    while (bytes.ok() && !bytes.rest().empty()) pair.transfers.push_back(bytes.take<LoggedTransfer>());
    return pair;
  }

  /// False if ranks disagree.
  bool compare_collectives() {
    if (log.confirmed() == log.collectives()) return true;
    std::unique_lock lock{mutex_};
    const std::optional<DigestMismatch> mismatch = all_reduce_ ? std::nullopt : compare_mapped_logs();
    if (all_reduce_) unbalanced_ = all_reduce_->state().unbalanced;
    const std::uint64_t unbalanced = unbalanced_;
    const bool to_examine = unbalanced != 0 && !std::exchange(has_examined_, true);
    lock.unlock();
    if (mismatch) failure_state_.fail(describer.of(*mismatch));
    if (to_examine) examine_alltoallv(unbalanced);
    return !mismatch && unbalanced == 0;
  }

  std::optional<DigestMismatch> compare_mapped_logs() {
    const std::uint64_t confirmed = log.confirmed();
    const std::uint64_t own = log.collectives();
    std::uint64_t common = own;
    for (int rank = 0; const SharedLog& peer : mapped_) {
      const std::uint64_t shared = std::min(own, peer.collectives());
      common = std::min(common, shared);
      const auto differs = [&](std::uint64_t number) {
        return peer.digest(number).hash != log.digest(number).hash && peer.confirmed() < number;
      };
      if (shared > confirmed && differs(shared)) {
        std::uint64_t number = confirmed + 1;
        while (!differs(number)) ++number;
        return DigestMismatch{number, info_.rank, rank};
      }
      ++rank;
    }
    if (common <= confirmed) return std::nullopt;
    if (is_balanced(common)) {
      log.counters().confirmed.store(common);
    } else {
      for (unbalanced_ = confirmed + 1; is_balanced(unbalanced_);) ++unbalanced_;
    }
    return std::nullopt;
  }

  [[nodiscard]] bool is_balanced(std::uint64_t number) const {
    if (log.counters().alltoallvs == 0) return true;
    std::uint64_t sum = 0;
    for (const SharedLog& peer : mapped_) {
      sum += peer.digest(number).balance;
      if (peer.confirmed() >= number) return true;
    }
    return sum == 0;
  }

  /// Every rank looks for the pair at fault among its own transfers.
  void examine_alltoallv(std::uint64_t number) {
    for (int peer = 0; peer < info_.size && !failure_state_.has_failed(); ++peer) {
      const Reply reply = control_.call_once(peer, Topic::pair_log, bytes_of(number));
      PairLog own = log.pair_log(peer, number);
      PairLog theirs = decode(ByteReader{reply.bytes});
      own.state.epoch = theirs.state.epoch = 0;  // later calls are no concern here
      const TransferMatch match{own, theirs};
      if (match.conflict != TransferMatch::Conflict::none) failure_state_.fail(describer.of(match, peer));
    }
  }

  /// False if ranks disagree, or one does not answer.
  bool compare_transfers(PingPeer ping = PingPeer::no) {
    if (log.counters().retired == log.counters().transfers) return true;
    std::unique_lock lock{mutex_};
    const std::map<int, std::uint64_t> oldest = oldest_transfers();
    lock.unlock();
    bool consistent = true;
    for (const auto& [peer, index] : oldest)
      consistent = !failure_state_.has_failed() && compare_transfers_with(peer, ping) && consistent;
    return consistent;
  }

  /// NCCL makes some collectives of sends and receives, so one may have met a peer's transfer.
  bool compare_peers_transfers() {
    for (int peer = 0; to_size(peer) < mapped_.size(); ++peer) {
      const SharedLog::Counters& theirs = mapped_[to_size(peer)].counters();
      if (peer != info_.rank && theirs.retired != theirs.transfers &&
          !compare_transfers_with(peer, PingPeer::no))
        return false;
    }
    return true;
  }

  bool compare_transfers_with(int peer, PingPeer ping) {
    Reply reply{Reply::Status::answered};
    if (all_reduce_) reply = control_.call(peer, Topic::pair_log, request_for(peer));
    if (ping == PingPeer::yes) reply = control_.call_once(peer, Topic::collective_count);
    if (reply.status == Reply::Status::silent) return false;
    const PairLog theirs =
        all_reduce_ ? decode(ByteReader{reply.bytes}) : mapped_[to_size(peer)].pair_log(info_.rank);

    std::unique_lock lock{mutex_};
    const TransferMatch match = match_transfers(peer, theirs);
    lock.unlock();
    if (match.conflict != TransferMatch::Conflict::none) {
      failure_state_.fail(describer.of(match, peer));
    } else if (match.own_call && (reply.is_absent() || theirs.state.has_left != 0)) {
      fail_for_lost(peer);
    }
    return !failure_state_.has_failed();
  }

  // The rest need the mutex.

  TransferMatch match_transfers(int peer, const PairLog& theirs) {
    TransferMatch match{log.pair_log(peer), theirs};
    for (const std::size_t direction : {0U, 1U})
      log.confirmed_position(peer, direction).store(match.confirmed[direction]);
    return match;
  }

  [[nodiscard]] bool is_confirmed(const LoggedTransfer& transfer) const {
    return transfer.alltoallv != 0
               ? transfer.alltoallv <= log.confirmed()
               : transfer.position <= log.confirmed_position(transfer.signature.root(), transfer.direction());
  }

  /// Frees the oldest entries that are confirmed, and returns the index of the next.
  std::uint64_t retire_transfers() {
    std::uint64_t index = log.counters().retired;
    const std::uint64_t end = log.counters().transfers;
    if (index == end) return index;
    while (index < end && is_confirmed(log.transfer(index))) ++index;
    return log.counters().retired = index;
  }

  /// The index of the oldest unconfirmed transfer with each peer, all_to_all_v calls apart.
  std::map<int, std::uint64_t> oldest_transfers() {
    std::map<int, std::uint64_t> oldest;
    for (std::uint64_t index = retire_transfers(), end = log.counters().transfers; index < end; ++index) {
      const LoggedTransfer& transfer = log.transfer(index);
      if (transfer.alltoallv == 0 && !is_confirmed(transfer))
        oldest.emplace(transfer.signature.root(), index);
    }
    return oldest;
  }

  const CommInfo& info_;
  const CommControlPlane& control_;
  FailureState& failure_state_;
  const LastCalls& last_calls_;
  std::mutex mutex_;               // guards what is confirmed, and so keeps the log's other entries in place
  std::vector<SharedLog> mapped_;  // by rank
  std::optional<DescriptorServer> log_server_;
  int failed_mappings_ = 0;
  std::optional<DigestAllReduce> all_reduce_;
  std::uint64_t unbalanced_ = 0;
  bool has_examined_ = false;
  std::pair<std::uint64_t, std::uint64_t> urgent_counts_;
  Clock::time_point urgent_since_{}, next_urgent_round_{};
};

}  // namespace tutti::detail::nccl
