#pragma once

#include <chrono>
#include <concepts>
#include <cstdio>
#include <exception>
#include <iostream>
#include <type_traits>

#include <tutti/bootstrap/processes.hpp>
#include <tutti/os/backoff.hpp>
#include <tutti/os/exit_hooks.hpp>

namespace tutti {

/// What `spawn` does once a rank has failed.
struct SpawnOptions {
  /// Whether the others may run on for as long as they like. If not, they are killed after ten seconds.
  bool keep_going = false;
};

/// A rank's program: it takes nothing, and returns nothing or an exit status.
template <class Body>
concept RankBody = std::invocable<Body&> && (std::is_void_v<std::invoke_result_t<Body&>> ||
                                             std::same_as<std::invoke_result_t<Body&>, int>);

namespace detail {

template <RankBody Body>
int run_rank(int rank, Body& body, bool& lost_a_peer) {
  int status = 1;
  try {
    if constexpr (std::is_void_v<std::invoke_result_t<Body&>>) {
      body();
      status = 0;
    } else {
      status = body();
    }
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

}  // namespace detail

/// Forks `ranks` processes that each run `body`, in which `init` finds the others. Returns 0 if all
/// succeed, else the status of the first that failed. CUDA does not survive a fork, so call this first.
template <RankBody Body>
int spawn(int ranks, Body&& body, SpawnOptions options = {}, Site site = Site::current()) {
  if (ranks < 1 || ranks > detail::max_local_ranks) {
    detail::refuse(
        "spawn", site,
        {"cannot start ", ranks, " ranks; the number must be from 1 to ", detail::max_local_ranks});
  }
  const detail::Placement placement{.local_size = ranks};
  const detail::SharedWithForks<bool> echoes{detail::to_size(ranks)};  // whether each ended with a PeerError
  detail::Processes processes;
  std::cout.flush();
  for (int rank = 0; rank < ranks; ++rank)
    processes.start(placement, [&] { return detail::run_rank(rank, body, echoes[rank]); });

  detail::Blame blame;
  detail::Deadline grace{std::chrono::milliseconds::max()};
  for (detail::Backoff backoff; !processes.running().empty() && !grace.passed(); backoff.pause()) {
    while (const auto ending = processes.reap()) {
      blame.note(*ending, echoes[ending->rank]);
      if (blame.first && !options.keep_going) grace = grace.or_after(std::chrono::seconds{10});
    }
  }
  if (!blame.first) return 0;
  std::fprintf(stderr, "tutti::spawn: %s\n", blame.verdict().c_str());
  return blame.first->status();
}

}  // namespace tutti
