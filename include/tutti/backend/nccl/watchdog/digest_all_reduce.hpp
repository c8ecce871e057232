#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <tutti/backend/nccl/watchdog/call_log.hpp>
#include <tutti/backend/nccl/watchdog/comm_control_plane.hpp>
#include <tutti/backend/nccl/watchdog/rank_tree.hpp>

// Ranks that share no memory compare their collectives by an all-reduce of their digests over the RankTree.
// One such all-reduce is a "round", and a "report" is what a subtree contributes to it.
//
// A rank that has unconfirmed collectives sends a request up the tree. The root then starts a round, one at a
// time, by sending its state down. Each rank merges the digests of its unconfirmed collectives with its
// children's reports, and reports the result to its parent. The root confirms what all ranks have logged, and
// sends its state down again. Requests merge on the way, so a rank's traffic does not depend on the number of
// ranks. An urgent request starts a round at once, and any other at the root's next tick.
namespace tutti::detail::nccl {

/// Collective `number` differs on two ranks.
struct DigestMismatch {
  std::uint64_t number;
  int first, second;
};

class DigestAllReduce {
 public:
  /// What the root tells all ranks. Each word only grows.
  struct RoundCounters {
    std::uint64_t started = 0;
    std::uint64_t finished = 0;
    std::uint64_t confirmed = 0;
    std::uint64_t unbalanced = 0;  ///< the number of an all_to_all_v whose balances do not sum to zero

    friend bool operator==(const RoundCounters&, const RoundCounters&) = default;
  };

  /// `mutex` guards the log's confirmed calls and this object. `wake` has a thread call `advance` soon.
  DigestAllReduce(const CommInfo& info, CommControlPlane& control, const CallLog& log, std::mutex& mutex,
                  std::function<void()> wake)
      : rank_{info.rank}, tree_{info}, control_{control}, log_{log}, mutex_{mutex}, wake_{std::move(wake)} {
    serve(Topic::round_request, [this](int /*child*/, ByteReader body) { merge(body.take<WantedRounds>()); });
    serve(Topic::round_progress, [this](int /*parent*/, ByteReader body) {
      const auto received = body.take<RoundCounters>();
      state_ = {std::max(state_.started, received.started), std::max(state_.finished, received.finished),
                std::max(state_.confirmed, received.confirmed),
                std::max(state_.unbalanced, received.unbalanced)};
      confirm(state_.confirmed);
    });
    serve(Topic::round_report, [this](int child, ByteReader body) {
      SubtreeDigests& report = reports_[child] = {body.take<SubtreeDigests::Header>(), {}};
      while (body.ok() && !body.rest().empty()) report.digests.push_back(body.take<Digest>());
    });
  }

  // These three need the mutex.
  [[nodiscard]] const RoundCounters& state() const { return state_; }

  /// Asks for rounds until round `number` has finished.
  void request(std::uint64_t number, bool urgent) {
    merge({number, urgent ? number : 0});
    if (urgent) wake_();
  }

  void confirm(std::uint64_t number) const {
    log_.counters().confirmed.store(std::max(log_.confirmed(), number));
  }

  /// Sends whatever is due. One thread calls it, without the mutex. This rank reports in a round only after
  /// `may_report`, which is called after the round has started and without the mutex.
  template <std::predicate MayReport>
  std::optional<DigestMismatch> advance(bool at_tick, MayReport may_report) {
    for (bool again = true; again; at_tick = false) {
      std::unique_lock lock{mutex_};
      const std::uint64_t due = at_tick ? requested_.any : requested_.urgent;
      if (tree_.is_root() && state_.started == state_.finished && due > state_.started) ++state_.started;
      std::optional<SubtreeDigests> report;
      const auto is_allowed = [&] {
        lock.unlock();
        const bool allowed = may_report();
        lock.lock();
        return allowed;
      };
      if (can_report() && is_allowed() && can_report()) {
        report = own_report();
        for (auto& [child, theirs] : reports_) {
          if (const auto mismatch = merge(*report, theirs)) return mismatch;
        }
      }
      again = report && tree_.is_root();
      if (again) finish(*report);
      const RoundCounters state = state_;
      const WantedRounds requested = requested_;
      lock.unlock();
      send(state, requested, report);
    }
    return std::nullopt;
  }

 private:
  /// The latest rounds that anyone in a subtree waits for.
  struct WantedRounds {
    std::uint64_t any = 0;
    std::uint64_t urgent = 0;

    friend bool operator==(const WantedRounds&, const WantedRounds&) = default;
  };

  /// A subtree's collectives since the last confirmed one.
  struct SubtreeDigests {
    struct Header {
      std::uint64_t round;
      std::uint64_t common;  ///< how many of them all of its ranks have logged
      std::int64_t rank;     ///< one that has logged them all
    };

    Header header;
    std::vector<Digest> digests;  ///< with the sum of the ranks' balances, up to `common`
  };

  template <std::invocable<int, ByteReader> Handler>
  void serve(Topic topic, Handler handler) {
    control_.serve(topic, [this, handler](int sender, ByteReader body) {
      const std::lock_guard lock{mutex_};
      handler(sender, body);
      wake_();
      return std::string{};
    });
  }

  void merge(const WantedRounds& request) {
    requested_ = {std::max(requested_.any, request.any), std::max(requested_.urgent, request.urgent)};
  }

  /// More than the root's state is confirmed only after a rank has left, and then no round can finish.
  [[nodiscard]] bool can_report() const {
    return state_.started > std::max(reported_, state_.finished) && log_.confirmed() == state_.confirmed &&
           std::ranges::all_of(tree_.children, [this](int child) {
             return reports_.contains(child) && reports_.at(child).header.round == state_.started;
           });
  }

  [[nodiscard]] SubtreeDigests own_report() const {
    SubtreeDigests report{{state_.started, log_.collectives() - state_.confirmed, rank_}, {}};
    for (std::uint64_t index = 1; index <= report.header.common; ++index)
      report.digests.push_back(log_.digest(state_.confirmed + index));
    return report;
  }

  std::optional<DigestMismatch> merge(SubtreeDigests& merged, const SubtreeDigests& other) const {
    const std::size_t shared = std::min(merged.digests.size(), other.digests.size());
    for (std::size_t index = 0; index < shared; ++index) {
      if (merged.digests[index].hash != other.digests[index].hash)
        return DigestMismatch{state_.confirmed + index + 1, static_cast<int>(merged.header.rank),
                              static_cast<int>(other.header.rank)};
      merged.digests[index].balance += other.digests[index].balance;
    }
    merged.header.common = std::min(merged.header.common, other.header.common);
    if (other.digests.size() > shared) merged.header.rank = other.header.rank;
    merged.digests.insert(merged.digests.end(), other.digests.begin() + static_cast<std::ptrdiff_t>(shared),
                          other.digests.end());
    return std::nullopt;
  }

  /// A round that finds an unbalanced all_to_all_v never finishes.
  void finish(const SubtreeDigests& report) {
    reported_ = state_.started;
    for (std::size_t index = 0; index < report.header.common && state_.unbalanced == 0; ++index) {
      if (report.digests[index].balance != 0) state_.unbalanced = state_.confirmed + index + 1;
    }
    if (state_.unbalanced != 0) return;
    state_.finished = state_.started;
    confirm(state_.confirmed += report.header.common);
  }

  /// What cannot be sent stays due.
  void send(const RoundCounters& state, const WantedRounds& requested,
            const std::optional<SubtreeDigests>& report) {
    for (const int child : tree_.children) {
      if (sent_[child] != state && control_.post(child, Topic::round_progress, bytes_of(state)))
        sent_[child] = state;
    }
    if (tree_.is_root()) return;
    if (requested != forwarded_ && control_.post(tree_.parent, Topic::round_request, bytes_of(requested)))
      forwarded_ = requested;
    if (!report) return;
    std::string body{bytes_of(report->header)};
    for (const Digest& digest : report->digests) put(body, digest);
    if (control_.post(tree_.parent, Topic::round_report, body)) reported_ = report->header.round;
  }

  int rank_;
  RankTree tree_;
  CommControlPlane& control_;
  const CallLog& log_;
  std::mutex& mutex_;
  std::function<void()> wake_;
  RoundCounters state_;
  WantedRounds requested_;
  std::map<int, SubtreeDigests> reports_;  // the latest of each child

  // What has been sent. Only the thread in `advance` uses these.
  std::map<int, RoundCounters> sent_;
  WantedRounds forwarded_;
  std::uint64_t reported_ = 0;
};

}  // namespace tutti::detail::nccl
