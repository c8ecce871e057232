#pragma once

#include <atomic>
#include <chrono>
#include <map>
#include <string>
#include <vector>

#include <tutti/backend/nccl/backlog.hpp>
#include <tutti/backend/nccl/handle.hpp>
#include <tutti/backend/nccl/health.hpp>
#include <tutti/backend/nccl/lookout.hpp>
#include <tutti/backend/nccl/progress.hpp>

namespace tutti::detail::nccl {

/// The thread that keeps a communicator's time. It compares this rank's counts with those of the next rank
/// and of its partners in sends and receives: if any rank lags or is gone, some rank that watches it finds
/// out and tells all. After a failure it aborts the NCCL communicator, so that blocked waits come back.
class Watchdog {
 public:
  static constexpr Milliseconds tick{50};

  Watchdog(const Team& team, const Mailbox* mailbox, const Progress& progress, Backlog& backlog,
           Health& health, Handle& handle)
      : team_{team},
        mailbox_{mailbox},
        progress_{progress},
        backlog_{backlog},
        health_{health},
        handle_{handle} {
    publish();  // before NCCL's communicator exists, so that afterwards no report means that a rank has left
    lookout_.start([this] { run(); });
  }

  void stop() { lookout_.stop(); }

  /// Set while the caller is inside NCCL, which an abort should not pull away from under it.
  std::atomic<bool> in_call{false};

  /// Tells those who watch this rank its final counts, since its store is about to close.
  void say_farewell() const {
    for (int rank = 0; mailbox_ != nullptr && rank < team_.size; ++rank) {
      if (rank != team_.rank && (successor_of(rank) == team_.rank || progress_.has_transfers_with(rank))) {
        mailbox_->deliver(rank, {"farewell/", team_.rank}, progress_.report());
      }
    }
  }

  /// Fails the communicator for an error of NCCL's, which is often only the echo of a rank's death.
  [[gnu::cold]] void fail_for(ncclResult_t result, std::string_view during) const {
    const std::string explanation = explain(result);
    health_.read_mail();
    for (int rank = 0;
         result != ncclInvalidArgument && mailbox_ != nullptr && rank < team_.size && !health_.has_failed();
         ++rank) {
      StoreClient line = mailbox_->dial(rank);
      line.await_greeting();
      if (is_gone(line))
        health_.fail(
            {Fault::peer, text({team_.who(rank), " of ", team_.label(), " died or left: ", explanation})});
    }
    health_.fail({Fault::backend, text({"NCCL failed ", during, ": ", explanation})});
  }

  /// The last calls of the first few ranks.
  [[gnu::cold]] [[nodiscard]] std::string stories() const {
    if (mailbox_ == nullptr) return Report{progress_.report(), team_.rank}.story(team_.rank);
    std::string all;
    for (int rank = 0; rank < std::min(team_.size, most_stories); ++rank)
      all += story_of(rank, mailbox_->dial(rank).get(mailbox_->key({"report"})));
    return all;
  }

 private:
  static constexpr int most_stories = 8;

  /// What is known of a rank that this one watches.
  struct Watch {
    Report report;
    Clock::time_point lagging_since{};
    bool seemed_gone = false;
  };

  [[nodiscard]] int successor_of(int rank) const { return (rank + 1) % team_.size; }

  void run() {
    while (!health_.has_failed()) {
      if (!lookout_.rest(tick)) return;
      try {
        look_around();
      } catch (const std::exception& error) {
        health_.fail({Fault::backend, text({"the watchdog failed: ", error.what()})});
      }
    }
    // A tick is ample for a call that saw no failure to show in `in_call`, so calls need no fence.
    // One that stays in NCCL is waiting for a peer to connect, and only the abort will end that.
    const Deadline grace{Milliseconds{500}};
    do {
      if (!lookout_.rest(tick)) return;
    } while (in_call.load() && !grace.passed());
    handle_.end(false, Deadline{std::chrono::seconds{1}});
  }

  void publish() const {
    if (mailbox_ != nullptr) mailbox_->own().set(mailbox_->key({"report"}), progress_.report());
  }

  void look_around() {
    publish();
    health_.read_mail();
    ncclResult_t state = ncclSuccess;
    if (handle_.get() != nullptr) ncclCommGetAsyncError(handle_.get(), &state);
    if (state != ncclSuccess && state != ncclInProgress) return fail_for(state, "while it ran earlier calls");
    for (int rank = 0; mailbox_ != nullptr && rank < team_.size && !health_.has_failed(); ++rank) {
      if (rank != team_.rank && (rank == successor_of(team_.rank) || progress_.has_transfers_with(rank)))
        look_at(rank, watches_[rank]);
    }
  }

  void look_at(int rank, Watch& watch) {
    const Counts due = progress_.with(rank).mirrored();
    if (const std::string farewell = mailbox_->own().get(mailbox_->key({"farewell/", rank}));
        !farewell.empty()) {
      watch.report = {farewell, team_.rank};
      if (watch.report.counts.lags(due))
        lose(rank, " left before it had matched the calls of ", watch.report);
      return;
    }

    if (backlog_.concerns(rank)) look_for_deadlock(rank);
    StoreClient& line = lines_.to(*mailbox_, rank);
    const std::string report = line.get(mailbox_->key({"report"}));
    // Seen twice, because its farewell may still have been on the way the first time.
    const bool gone = is_gone(line) || (line.is_open() && report.empty() && due != Counts{});
    if (std::exchange(watch.seemed_gone, gone) && gone)
      return lose(rank, " died or left, and is missed by ", watch.report,
                  "\n  (as of its last report; it may have got further)");

    const Counts before = watch.report.counts;
    if (!report.empty()) watch.report = {report, team_.rank};
    const Clock::time_point now = Clock::now();
    if (watch.lagging_since == Clock::time_point{} || !watch.report.counts.lags(due) ||
        watch.report.counts != before) {
      watch.lagging_since = now;
    } else if (std::chrono::duration_cast<Milliseconds>(now - watch.lagging_since) >= team_.timeout) {
      fail_for_absentees(rank, watch.report, due);
    } else if (rank == successor_of(team_.rank) && watch.report.counts.collectives < due.collectives &&
               now - watch.lagging_since > 4 * tick) {
      look_for_leavers(due.collectives);
    }
  }

  void look_for_deadlock(int rank) {
    const std::string launched = lines_.to(*mailbox_, rank).get(mailbox_->key({"launched"}));
    const Report theirs{launched, team_.rank};
    const auto oldest = backlog_.oldest_unmatched(rank, theirs.counts);
    if (oldest && oldest->counts.lags(theirs.counts.mirrored()))
      health_.fail(deadlock(team_, text({oldest->line, theirs.story(rank)})));
  }

  /// A rank that is late does not miss one that has left, so those who wait for it ask around, a few ranks
  /// in each tick.
  void look_for_leavers(std::uint64_t collectives) {
    constexpr int per_tick = 4;
    const Deadline enough{tick};
    for (int asked = 0; asked < std::min(team_.size - 2, per_tick) && !enough.passed(); ++asked) {
      const int witness = (team_.rank + 1 + next_witness_) % team_.size;
      next_witness_ = (next_witness_ + 1) % (team_.size - 2);
      const int rank = successor_of(witness);
      const std::string farewell = mailbox_->dial(witness).get(mailbox_->key({"farewell/", rank}));
      const Report last{farewell, team_.rank};
      if (!farewell.empty() && last.counts.collectives < collectives)
        return lose(rank, " left before it had matched the calls of ", last);
    }
  }

  void lose(int rank, const char* how, const Report& last, const char* caveat = "") const {
    health_.fail({Fault::peer, text({team_.who(rank), " of ", team_.label(), how, "rank ", team_.rank,
                                     last.story(rank), caveat})});
  }

  [[nodiscard]] std::string story_of(int rank, const std::string& report) const {
    return report.empty() ? text({"\n  rank ", rank, " does not answer"})
                          : Report{report, team_.rank}.story(rank);
  }

  void fail_for_absentees(int laggard, const Report& last_seen, const Counts& due) const {
    const bool in_collective = last_seen.counts.collectives < due.collectives;
    const std::uint64_t call = last_seen.counts.collectives + 1;
    std::vector<int> absent;
    std::string stories;
    for (int rank = 0; rank < team_.size; ++rank) {
      if (rank != laggard && (!in_collective || rank == team_.rank)) continue;
      const std::string report = rank == laggard ? "" : mailbox_->dial(rank).get(mailbox_->key({"report"}));
      if (!report.empty() && Report{report, team_.rank}.counts.collectives >= call) continue;
      absent.push_back(rank);
      if (absent.size() <= most_stories)
        stories += rank == laggard ? last_seen.story(rank) : story_of(rank, report);
    }
    const std::string awaited = in_collective
                                    ? text({"call ", call, ", ", progress_.recorder().collective(call)})
                                    : text({"a send or a recv of rank ", team_.rank});
    health_.fail({Fault::timeout, text({team_.who(absent), " of ", team_.label(), " did not arrive within ",
                                        to_text(team_.timeout), " for ", awaited, stories,
                                        in_collective ? "" : story_of(team_.rank, progress_.report())})});
  }

  const Team& team_;
  const Mailbox* mailbox_;
  const Progress& progress_;
  Backlog& backlog_;
  Health& health_;
  Handle& handle_;
  Lines lines_;
  std::map<int, Watch> watches_;
  int next_witness_ = 0;
  Lookout lookout_;  // last, so that it stops first
};

}  // namespace tutti::detail::nccl
