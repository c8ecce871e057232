#pragma once

// tutti-run is two processes, so that whichever is killed, the other ends the job: the launcher, which the
// user started and which only passes signals on, and its child the supervisor, the parent of the ranks.

#include <csignal>
#include <cstdio>
#include <exception>
#include <span>

#include "tutti-run/check/checkup.hpp"
#include "tutti-run/supervisor.hpp"

namespace tutti::detail {

/// Returns the supervisor's status.
inline int await_supervisor(pid_t supervisor, const Signals& signals) {
  int wait_status = 0;
  // It reaps others too, as the first process of a container must.
  for (pid_t reaped = 0; reaped != supervisor; reaped = ::waitpid(-1, &wait_status, WNOHANG)) {
    if (reaped > 0 || !signals.bell().wait_for(POLLIN, Deadline{std::chrono::seconds{1}})) continue;
    while (const auto event = signals.take()) {
      if (event->signal != SIGCHLD) event->forward_to(supervisor);
    }
  }
  const Ending ending{0, wait_status};
  if (WIFSIGNALED(wait_status)) {
    end_descendants();
    std::fprintf(stderr, "tutti-run: its supervising process %s\n", ending.describe().c_str());
  }
  return ending.status();
}

/// Undoes what a parent can leave behind that would break a launcher.
inline void start_afresh() {
  std::signal(SIGCHLD, SIG_DFL);
  // If a standard descriptor is closed, a pipe must not take its number.
  for (int number = STDIN_FILENO; number <= STDERR_FILENO; ++number) {
    if (::fcntl(number, F_GETFD) < 0 && ::open("/dev/null", O_RDWR) < 0) raise_errno({"open /dev/null"});
  }
}

inline int count_ranks(CommandLine::Per per) {
  if (const int gpus = per == CommandLine::Per::cpu ? 0 : check::count_gpus(); gpus > 0) return gpus;
  if (per == CommandLine::Per::gpu)
    raise(ErrorKind::backend, {"-n gpu asks for GPUs, and there are none; see tutti-run --check"});
  return check::count_cpus();
}

/// Returns in both processes.
inline int launch(const CommandLine& command) {
  const Signals signals;
  adopt_orphans();
  const pid_t launcher = ::getpid();
  const pid_t supervisor = ::fork();
  if (supervisor < 0) raise_errno({"fork"});
  if (supervisor > 0) return await_supervisor(supervisor, signals);

  ::prctl(PR_SET_NAME, "tutti-ranks");  // so that killing tutti-run by name spares it
  ::prctl(PR_SET_PDEATHSIG, Signals::orphaned());
  if (::getppid() != launcher) return 1;
  try {
    return Supervisor{command, signals}.run();
  } catch (...) {
    end_descendants();
    throw;
  }
}

/// The whole of tutti-run.
inline int launcher_main(std::span<const char* const> words, const check::Build& build) {
  try {
    CommandLine command{words.subspan(words.empty() ? 0 : 1)};
    if (command.help) return std::fputs(launcher_usage, stdout) < 0 ? 1 : 0;
    start_afresh();
    if (command.check) return check::Checkup{command, build}.run();
    if (command.placement.local_size == 0) command.set_local_size(count_ranks(command.per));
    return launch(command);
  } catch (const ArgumentError& error) {
    std::fprintf(stderr, "tutti-run: %s\nSee tutti-run --help.\n", reason_of(error));
    return 2;
  } catch (const Error& error) {
    std::fprintf(stderr, "tutti-run: %s\n", reason_of(error));
    return 1;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "tutti-run: %s\n", error.what());
    return 1;
  }
}

}  // namespace tutti::detail
