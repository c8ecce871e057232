#pragma once

#include <algorithm>
#include <csignal>
#include <cstddef>
#include <cstdio>
#include <exception>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include <tutti/bootstrap/rank_processes.hpp>
#include <tutti/bootstrap/timeout.hpp>
#include <tutti/os/backoff.hpp>
#include <tutti/os/fork_shared_array.hpp>
#include "../namespace.hpp"

// A probe is one step of the check. It runs in forked processes, since a driver may crash or hang in any
// call.
namespace tutti_run {

/// How long one probe may take. NCCL can need most of a minute to start on many GPUs.
inline Milliseconds probe_timeout() {
  constexpr Milliseconds longest = std::chrono::minutes{2};
  try {
    return std::min(timeout_of({}), longest);
  } catch (const ArgumentError&) {  // check_environment reports it
    return longest;
  }
}

/// What one process of a probe is doing, or why it has failed.
struct ProbeProgress {
  char message[1024];
  bool has_failed;
  bool lost_a_peer;

  void set(TextParts pieces) { std::snprintf(message, sizeof message, "%s", text(pieces).c_str()); }
};

using ProbeBody = std::function<void(int local_rank, ProbeProgress&)>;

inline int run_probe_rank(const ProbeBody& body, int local_rank, ProbeProgress& progress) {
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

/// Runs `body` in a process for each local rank. Returns what went wrong first, or nothing.
inline std::string run_probe(const LaunchConfig& config, Milliseconds timeout, const ProbeBody& body) {
  constexpr std::chrono::seconds grace{2};  // so that a rank's own timeout, which says more, comes first
  const ForkSharedArray<ProbeProgress> progress{config.local_size};
  RankProcesses processes;
  for (int rank = 0; rank < config.local_size; ++rank)
    processes.start(config, [&] { return run_probe_rank(body, rank, progress[rank]); });

  FirstFailure failure;
  Deadline deadline{timeout + grace};
  for (Backoff backoff; processes.any_running() && !deadline.passed(); backoff.pause()) {
    while (const auto ended = processes.reap()) failure.record(*ended, progress[ended->rank].lost_a_peer);
    if (failure.exit) deadline = deadline.or_after(failure.lost_a_peer ? grace : Milliseconds{0});
  }
  const std::vector<int> stuck = processes.running();
  processes.signal_all(SIGKILL);
  // One that is stuck in a driver may never end.
  deadline = Deadline{grace};
  for (Backoff backoff; processes.any_running() && !deadline.passed();) {
    if (!processes.reap()) backoff.pause();
  }
  processes.release();

  if (!failure.exit && stuck.empty()) return {};
  const int rank = failure.exit ? failure.exit->rank : stuck.front();
  const std::string who = config.local_size == 1 ? "the probe" : text({"rank ", config.rank_of(rank)});
  const char* message = progress[rank].message;
  if (progress[rank].has_failed) return config.local_size == 1 ? message : text({who, ": ", message});
  return text({who, " ", failure.exit ? failure.exit->describe() : "hung for " + to_text(timeout),
               *message == '\0' ? "" : " in ", message});
}

}  // namespace tutti_run
