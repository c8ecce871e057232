#pragma once

// tutti-run is two processes, so that whichever is killed, the other ends the job: the launcher, which the
// user started and which only passes signals on, and its child the supervisor, the parent of the ranks.

#include <csignal>
#include <cstdio>

#include "supervisor.hpp"

namespace tutti_run {

/// Returns the supervisor's status.
inline int wait_for_supervisor(pid_t supervisor, const Signals& signals) {
  int wait_status = 0;
  // It reaps others too, as the first process of a container must.
  for (pid_t reaped = 0; reaped != supervisor; reaped = ::waitpid(-1, &wait_status, WNOHANG)) {
    if (reaped > 0 || !signals.descriptor().wait_for(POLLIN, Deadline{std::chrono::seconds{1}})) continue;
    while (const auto event = signals.take()) {
      if (event->signal != SIGCHLD) event->forward_to(supervisor);
    }
  }
  const RankExit ended{0, wait_status};
  if (WIFSIGNALED(wait_status)) {
    end_descendants();
    std::fprintf(stderr, "tutti-run: its supervising process %s\n", ended.describe().c_str());
  }
  return ended.status();
}

/// Runs the job. It returns the exit status in both processes.
inline int launch(const CommandLine& command) {
  const Signals signals;
  adopt_orphans();
  const pid_t launcher = ::getpid();
  const pid_t supervisor = ::fork();
  if (supervisor < 0) raise_errno({"fork"});
  if (supervisor > 0) return wait_for_supervisor(supervisor, signals);

  ::prctl(PR_SET_NAME, "tutti-ranks");  // so that killing tutti-run by name spares it
  ::prctl(PR_SET_PDEATHSIG, Signals::launcher_died());
  if (::getppid() != launcher) return 1;
  try {
    return Supervisor{command, signals}.run();
  } catch (...) {
    end_descendants();
    throw;
  }
}

}  // namespace tutti_run
