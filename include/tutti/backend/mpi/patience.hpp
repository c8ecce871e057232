#pragma once

#include <algorithm>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <thread>
#include <utility>

#include <tutti/backend/cpu/order_check.hpp>
#include <tutti/backend/mpi/link.hpp>
#include <tutti/bootstrap/job_config.hpp>

namespace tutti::detail::mpi {

/// Whether the launcher has put more ranks on this machine than it has cores.
inline bool is_crowded() {
  static const bool crowded = [] {
    const LauncherVariables* launcher = detect_launcher();
    return launcher != nullptr && launcher->local_size != nullptr &&
           parse_int(env_string(launcher->local_size).value_or("")) > ::sysconf(_SC_NPROCESSORS_ONLN);
  }();
  return crowded;
}

/// The pauses between the polls of one wait. MPI has nothing to sleep on, so they spin, or yield if ranks
/// share cores, and then nap for a small share of the time waited.
class Pauses {
 public:
  void take() {
    constexpr int unclocked_polls = 16;
    constexpr Clock::duration wakeful = std::chrono::microseconds{300};
    constexpr Clock::duration longest_nap = Milliseconds{2};
    if (is_crowded() && waited_ < wakeful) std::this_thread::yield();
    if (polls_ < unclocked_polls) {
      ++polls_;
      return;
    }
    const Clock::time_point now = Clock::now();
    if (since_ == Clock::time_point{}) since_ = now;
    waited_ = now - since_;
    if (waited_ >= wakeful) std::this_thread::sleep_for(std::min(waited_ / 32, longest_nap));
  }

  [[nodiscard]] Milliseconds waited() const { return std::chrono::duration_cast<Milliseconds>(waited_); }

 private:
  int polls_ = 0;
  Clock::time_point since_{};
  Clock::duration waited_{};
};

/// One wait for other ranks, which every so often looks for a reason why they will never come.
class Patience : public Pauses {
 public:
  /// What is waited for.
  struct Wait {
    Link& link;
    const Op& op;        ///< the call that throws
    const Header& own;   ///< the call that waits, which may be an earlier one
    std::uint64_t call;  ///< its number; 0 in a send or a receive
    std::span<const int> absent;
  };

  [[nodiscard]] bool is_due() const { return waited() >= next_look_; }

  /// The caller holds the link's mutex, and has polled in vain.
  [[gnu::cold]] void look(const Wait& wait) {
    next_look_ = waited() + between_looks;
    if (waited() >= wait.link.info.timeout) fail_for_absentees(wait);
    look_for_deadlock(wait);
  }

 private:
  static constexpr Milliseconds between_looks{20};

  /// A query goes from each rank that is stuck to the one that it waits for. If it comes back, they all wait
  /// for each other. Their calls follow it, as text.
  struct Query {
    int asker;
    int hops;
    std::uint64_t stall;  ///< tells the asker's wait from its later ones
    std::uint64_t
        received;  ///< by the last sender from the addressee; if more are on their way, it may go on
  };

  [[gnu::cold]] void look_for_deadlock(const Wait& wait) {
    Link& link = wait.link;
    const auto queries = std::exchange(link.queries, {});
    const std::uint64_t stall = mix(mix(link.info.id, link.mail.activity()), to_size(wait.absent[0]));
    if (std::exchange(stall_, stall) != stall || !link.mail.is_quiet()) return;
    for (const auto& [sender, words] : queries) {
      ByteReader reader{words};
      const auto query = reader.take<Query>();
      if (query.received != link.mail.with(sender).sent) continue;
      if (query.asker == link.info.rank && query.stall == stall) {
        link.fail_in(wait.op, ErrorKind::mismatch,
                     {cpu::deadlock_summary(link.info, link.checks), reader.rest()});
      }
      if (query.asker != link.info.rank && query.hops < link.info.size) pass_on(wait, query, reader.rest());
    }
    // Ever more rarely, since they pile up at a rank that is only late.
    if (waited() < next_query_) return;
    next_query_ = 2 * waited();
    pass_on(wait, {link.info.rank, 0, stall, 0}, {});
  }

  [[gnu::cold]] static void pass_on(const Wait& wait, const Query& query, std::string_view calls) {
    constexpr int most_calls = 16;
    const int awaited = wait.absent[0];
    std::string words;
    put(words, Query{query.asker, query.hops + 1, query.stall, wait.link.mail.with(awaited).received});
    words += calls;
    if (query.hops < most_calls)
      append(words, {"\n  rank ", wait.link.info.rank, " waits for rank ", awaited, ": ", wait.own.call()});
    wait.link.mail.send(awaited, Tag::query, words);
  }

  [[noreturn, gnu::cold]] static void fail_for_absentees(const Wait& wait) {
    constexpr std::size_t most_stories = 8;
    Link& link = wait.link;
    std::string stories;
    for (const int rank : wait.absent.first(std::min(wait.absent.size(), most_stories)))
      stories += link.story_of(rank);
    link.fail_in(wait.op, ErrorKind::timeout,
                 {link.info.who(wait.absent), " of ", link.info.label(), " did not arrive within ",
                  to_text(link.info.timeout), " for ", link.awaited_call(wait.own, wait.call), stories,
                  cpu::timeout_advice(link.checks)});
  }

  Milliseconds next_look_ = between_looks;
  Milliseconds next_query_{100};
  std::uint64_t stall_ = 0;
};

}  // namespace tutti::detail::mpi
