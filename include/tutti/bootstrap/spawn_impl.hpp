#pragma once

#include <chrono>
#include <cstdio>
#include <exception>
#include <iostream>

#include <tutti/bootstrap/rank_processes.hpp>
#include <tutti/bootstrap/spawn.hpp>
#include <tutti/os/backoff.hpp>
#include <tutti/os/exit_hooks.hpp>
#include <tutti/os/fork_shared_array.hpp>

namespace tutti::detail {

/// Runs in the rank's process, and returns its exit status.
inline int run_spawned_rank(int rank, int (*run)(void*), void* body, bool& lost_a_peer) {
  int status = 1;
  try {
    status = run(body);
  } catch (const PeerError& error) {
    lost_a_peer = true;
    std::fprintf(stderr, "[%d] %s\n", rank, error.what());
  } catch (const std::exception& error) {
    std::fprintf(stderr, "[%d] %s\n", rank, error.what());
  } catch (...) {
    std::fprintf(stderr, "[%d] threw something that is not a std::exception\n", rank);
  }
  ExitHook::run_all();
  std::cout.flush();
  return status != 0 && status % 256 == 0 ? 1 : status;  // only the low byte reaches the parent
}

TUTTI_INLINE int spawn_ranks(int ranks, int (*run)(void*), void* body, SpawnOptions options,
                             const Site& site) {
  if (ranks < 1 || ranks > max_local_ranks)
    refuse("spawn", site, {"cannot start ", ranks, " ranks; the number must be from 1 to ", max_local_ranks});
  const LaunchConfig config{.local_size = ranks};
  const ForkSharedArray<bool> lost_a_peer{ranks};
  RankProcesses processes;
  std::cout.flush();
  for (int rank = 0; rank < ranks; ++rank)
    processes.start(config, [&] { return run_spawned_rank(rank, run, body, lost_a_peer[rank]); });

  FirstFailure failure;
  Deadline deadline{Milliseconds::max()};
  for (Backoff backoff; processes.any_running() && !deadline.passed(); backoff.pause()) {
    while (const auto ended = processes.reap()) {
      failure.record(*ended, lost_a_peer[ended->rank]);
      if (failure.exit && !options.keep_going) deadline = deadline.or_after(std::chrono::seconds{10});
    }
  }
  if (!failure.exit) return 0;
  std::fprintf(stderr, "tutti::spawn: %s\n", failure.describe().c_str());
  return failure.exit->status();
}

}  // namespace tutti::detail
