#pragma once

#include <csignal>
#include <cstddef>
#include <cstdio>
#include <exception>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <tutti/bootstrap/processes.hpp>
#include <tutti/os/backoff.hpp>
#include <tutti/os/environment.hpp>

namespace tutti::detail::check {

/// What one process of a trial is doing, or why it has failed.
struct Progress {
  char words[1024];
  bool has_failed;
  bool lost_a_peer;

  void set(TextParts pieces) { std::snprintf(words, sizeof words, "%s", text(pieces).c_str()); }
};

using TrialBody = std::function<void(int local_rank, Progress&)>;

inline int take_part_in_trial(const TrialBody& body, int local_rank, Progress& progress) {
  ::unsetenv("TUTTI_TRACE");  // that file holds the user's own timeline
  try {
    body(local_rank, progress);
    return 0;
  } catch (const std::exception& error) {
    const auto* own = dynamic_cast<const Error*>(&error);
    const std::string_view reason = own != nullptr ? reason_of(*own) : error.what();
    progress.set({reason.substr(0, reason.rfind("\n  in "))});  // the call is tutti-run's, not the user's
    progress.has_failed = true;
    progress.lost_a_peer = dynamic_cast<const PeerError*>(&error) != nullptr;
    return 1;
  }
}

/// Runs `body` in a process for each local rank, since a driver may crash or hang in any call. Returns what
/// went wrong first, or nothing.
inline std::string trial(const Placement& placement, Milliseconds patience, const TrialBody& body) {
  constexpr std::chrono::seconds last_words{2};  // so that a rank's own timeout, which says more, comes first
  const SharedWithForks<Progress> progress{to_size(placement.local_size)};
  Processes processes;
  for (int rank = 0; rank < placement.local_size; ++rank)
    processes.start(placement, [&] { return take_part_in_trial(body, rank, progress[rank]); });

  Blame blame;
  Deadline deadline{patience + last_words};
  for (Backoff backoff; !processes.running().empty() && !deadline.passed(); backoff.pause()) {
    while (const auto ending = processes.reap()) blame.note(*ending, progress[ending->rank].lost_a_peer);
    if (blame.first) deadline = deadline.or_after(blame.is_echo ? last_words : Milliseconds{0});
  }
  const std::vector<int> stuck = processes.running();
  processes.signal_all(SIGKILL);
  // One that is stuck in a driver may never end.
  deadline = Deadline{last_words};
  for (Backoff backoff; !processes.running().empty() && !deadline.passed();) {
    if (!processes.reap()) backoff.pause();
  }
  processes.forget();

  if (!blame.first && stuck.empty()) return {};
  const int rank = blame.first ? blame.first->rank : stuck.front();
  const std::string who = placement.local_size == 1 ? "the probe" : text({"rank ", placement.rank_of(rank)});
  const char* words = progress[rank].words;
  if (progress[rank].has_failed) return placement.local_size == 1 ? words : text({who, ": ", words});
  return text({who, " ", blame.first ? blame.first->describe() : "hung for " + to_text(patience),
               *words == '\0' ? "" : " in ", words});
}

/// One rank's part in an all-reduce that `sum` runs in place, which throws unless every element is right.
inline void verify_sum(int rank, int size, const std::function<void(std::span<int>)>& sum) {
  // A broken link between GPUs can pass the small size and spoil the large one, as they travel differently.
  for (const int count : {8, 1 << 18}) {
    std::vector<int> values(to_size(count));
    for (int index = 0; index < count; ++index) values[to_size(index)] = index % 1009 + rank % 97 + 1;
    sum(values);
    int base = 0;
    for (int other = 0; other < size; ++other) base += other % 97 + 1;
    for (int index = 0; index < count; ++index) {
      if (const int due = index % 1009 * size + base; values[to_size(index)] != due) {
        raise(ErrorKind::backend,
              {"a wrong sum: element ", index, " of ", count, " is ", values[to_size(index)], ", not ", due});
      }
    }
  }
}

}  // namespace tutti::detail::check
