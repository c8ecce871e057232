#pragma once

#include <cstdio>
#include <optional>
#include <string>
#include <vector>

#include <sys/resource.h>

#include <tutti/bootstrap/rank_processes.hpp>
#include <tutti/core/ranks.hpp>
#include "binding.hpp"
#include "command_line.hpp"
#include "descendants.hpp"
#include "output_relay.hpp"
#include "signals.hpp"

namespace tutti_run {

/// Starts a job's ranks on this machine, and runs until they and all their descendants have ended.
class Supervisor {
 public:
  Supervisor(const CommandLine& command, const Signals& signals)
      : command_{command}, signals_{signals}, relay_{command.labels} {}

  /// Returns the job's status.
  int run() {
    adopt_orphans();
    if (const int error = start_ranks(); error != 0) {
      const std::string& program = command_.program.front();
      const bool is_here = program.find('/') == std::string::npos && ::access(program.c_str(), X_OK) == 0;
      std::fprintf(stderr, "tutti-run: cannot run %s: %s%s\n", in_quotes(program).c_str(),
                   std::strerror(error), error == ENOENT && is_here ? " (put ./ before it)" : "");
      return error == ENOENT ? 127 : 126;
    }
    // The ranks stay in the launcher's process group, so that the terminal's input and signals reach them.
    // Outside it, this process survives a SIGKILL to the group, and can end those that left.
    ::setsid();

    while (stage_ != Stage::done) {
      relay_.poll(signals_.descriptor(), deadline_);
      read_signals();
      reap();
      if (deadline_.passed()) escalate();
    }
    processes_.signal_all(SIGKILL);
    if (!end_descendants()) relay_.print({"some of the job's processes do not end, even after SIGKILL"});
    processes_.release();
    return finish();
  }

 private:
  enum class Stage { running, terminating, done };
  /// From the first failure to SIGTERM, so that the other ranks can print their own errors.
  static constexpr std::chrono::seconds failure_grace{3};
  /// For what a rank's script left running, such as a `tee` with a few lines to go.
  static constexpr Milliseconds orphan_grace{500};

  /// Returns the `errno` with which the program could not be run, or 0.
  int start_ranks() {
    std::vector<char*> arguments;
    arguments.reserve(command_.program.size() + 1);
    for (const std::string& word : command_.program) arguments.push_back(const_cast<char*>(word.c_str()));
    arguments.push_back(nullptr);
    // Two pipes for each rank can be more than the usual soft limit.
    rlimit inherited{};
    ::getrlimit(RLIMIT_NOFILE, &inherited);
    const rlimit raised{inherited.rlim_max, inherited.rlim_max};
    ::setrlimit(RLIMIT_NOFILE, &raised);
    const Descriptor null_input{::open("/dev/null", O_RDONLY | O_CLOEXEC)};
    const CpuIds allowed = command_.binds ? get_affinity() : CpuIds{};
    const std::vector<CpuIds> shares =
        command_.binds ? share_cpus(locate_cpus(allowed), to_size(command_.config.local_size))
                       : std::vector<CpuIds>{};

    int error = 0;
    for (int local_rank = 0; local_rank < command_.config.local_size && error == 0; ++local_rank) {
      const int rank = command_.config.rank_of(local_rank);
      const Descriptor output = relay_.connect(rank, STDOUT_FILENO);
      const Descriptor errors = relay_.connect(rank, STDERR_FILENO);
      Pipe exec_error = Pipe::open();
      // Before the fork, so that a failure is this process's to report.
      if (command_.binds) set_affinity(shares[to_size(local_rank)]);
      processes_.start(command_.config, [&] {
        if (rank != 0) ::dup2(null_input.get(), STDIN_FILENO);
        ::dup2(output.get(), STDOUT_FILENO);
        ::dup2(errors.get(), STDERR_FILENO);
        ::setrlimit(RLIMIT_NOFILE, &inherited);
        signals_.restore_mask();
        ::execvp(arguments.front(), arguments.data());
        const int reason = errno;
        return exec_error.writer.write(bytes_of(reason)) ? 127 : 126;
      });
      exec_error.writer = {};
      if (::read(exec_error.reader.get(), &error, sizeof error) != sizeof error) error = 0;
    }
    if (command_.binds) set_affinity(allowed);
    return error;
  }

  void read_signals() {
    while (const auto event = signals_.take()) {
      if (event->signal == SIGCHLD) {
        // Of several ranks that ended since the last read, the signal names the earliest.
        if (const auto ended = processes_.reap(event->sender)) record_exit(*ended);
      } else if (event->signal == SIGUSR1 || event->signal == SIGUSR2) {
        processes_.signal_all(event->signal);
      } else if (event->signal == Signals::launcher_died()) {
        stop_signal_ = SIGKILL;
        stage_ = Stage::done;
      } else {
        stop_on(*event);
      }
    }
  }

  void stop_on(const Signals::Event& event) {
    const bool repeated = event.from_terminal && stop_signal_ != 0;
    // A typed signal can end the ranks before it arrives here, and the first failure must stay the last line.
    if (stop_signal_ == 0 && stage_ != Stage::done)
      relay_.print({"stopping on signal ", event.signal, " (", ::strsignal(event.signal), ")"});
    stop_signal_ = event.signal;
    if (!event.from_terminal) signal_job(event.signal);
    begin_terminating();
    if (repeated) deadline_ = Deadline{Milliseconds{0}};
  }

  void signal_job(int signal) const {
    if (!signal_descendants(signal)) processes_.signal_all(signal);
  }

  void begin_terminating() {
    if (stage_ != Stage::running) return;
    signal_job(SIGCONT);  // a stopped process cannot act on a signal
    stage_ = Stage::terminating;
    deadline_ = Deadline{command_.grace};
  }

  void reap() {
    for (;;) {
      siginfo_t child{};
      if (::waitid(P_ALL, 0, &child, WEXITED | WNOHANG | WNOWAIT) != 0) stage_ = Stage::done;
      if (child.si_pid == 0) break;
      if (const auto ended = processes_.reap(child.si_pid)) {
        record_exit(*ended);
      } else {
        ::waitpid(child.si_pid, nullptr, WNOHANG);  // an adopted orphan
      }
    }
    if (stage_ == Stage::running && !processes_.any_running()) deadline_ = deadline_.or_after(orphan_grace);
  }

  void record_exit(RankExit ended) {
    ended.rank = command_.config.rank_of(ended.rank);
    relay_.drain(ended.rank);
    // Ranks that fail after they were signalled are not reported.
    if (ended.status() == 0 || (stage_ != Stage::running && failure_.exit)) return;
    failure_.record(ended, relay_.lost_a_peer(ended.rank));
    if (stage_ != Stage::running) return;
    relay_.print({"rank ", ended.rank, " ", ended.describe()});
    if (!command_.keep_going) deadline_ = deadline_.or_after(failure_grace);
  }

  void escalate() {
    std::vector<int> ranks = processes_.running();
    for (int& rank : ranks) rank = command_.config.rank_of(rank);
    if (!ranks.empty() && stage_ != Stage::done) {
      relay_.print({"sending ", stage_ == Stage::running ? "SIGTERM" : "SIGKILL",
                    ranks.size() == 1 ? " to rank " : " to ranks ", list_ranks(ranks)});
    }
    if (stage_ == Stage::running) {
      signal_job(SIGTERM);
      begin_terminating();
    } else {
      if (!ranks.empty() && !failure_.exit) failure_.record({ranks.front(), W_EXITCODE(0, SIGKILL)}, false);
      stage_ = Stage::done;
    }
  }

  int finish() {
    relay_.close();
    if (failure_.exit) relay_.print({failure_.describe()});
    // Like any program, it waits for a slow reader of its output, until it is told to stop.
    for (Deadline deadline{Milliseconds::max()}; !relay_.idle() && !deadline.passed(); read_signals()) {
      if (stop_signal_ != 0) deadline = deadline.or_after(std::chrono::seconds{1});
      relay_.poll(signals_.descriptor(), deadline);
    }
    return failure_.exit ? failure_.exit->status() : relay_.failed() ? 1 : 0;
  }

  const CommandLine& command_;
  const Signals& signals_;
  OutputRelay relay_;
  RankProcesses processes_;
  FirstFailure failure_;
  Stage stage_ = Stage::running;
  Deadline deadline_{Milliseconds::max()};  // of the stage
  int stop_signal_ = 0;
};

}  // namespace tutti_run
