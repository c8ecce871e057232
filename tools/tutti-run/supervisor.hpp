#pragma once

#include <cstdio>
#include <optional>
#include <string>
#include <vector>

#include <sys/resource.h>

#include "tutti-run/command_line.hpp"
#include "tutti-run/descendants.hpp"
#include "tutti-run/relay.hpp"
#include "tutti-run/signals.hpp"

namespace tutti::detail {

/// Starts a job's ranks on this machine, and sees them and all their descendants to the end.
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
    // The ranks stay in the launcher's process group, for the terminal's sake. Outside it, this process
    // survives a SIGKILL to the group, and can end those that left.
    ::setsid();

    while (stage_ != Stage::over) {
      relay_.pump(signals_.bell(), deadline_);
      read_signals();
      reap();
      if (deadline_.passed()) escalate();
    }
    processes_.signal_all(SIGKILL);
    if (!end_descendants()) relay_.say({"some of the job's processes do not end, even after SIGKILL"});
    processes_.forget();
    return conclude();
  }

 private:
  enum class Stage { running, terminating, over };
  static constexpr std::chrono::seconds time_for_last_words{3};
  /// For what a rank's script left running, such as a `tee` with a few lines to go.
  static constexpr Milliseconds time_for_leftovers{500};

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
    const Descriptor nothing{::open("/dev/null", O_RDONLY | O_CLOEXEC)};

    int error = 0;
    for (int local_rank = 0; local_rank < command_.placement.local_size && error == 0; ++local_rank) {
      const int rank = command_.placement.rank_of(local_rank);
      const Descriptor output = relay_.connect(rank, STDOUT_FILENO);
      const Descriptor errors = relay_.connect(rank, STDERR_FILENO);
      Pipe verdict = Pipe::open();
      processes_.start(command_.placement, [&] {
        if (rank != 0) ::dup2(nothing.get(), STDIN_FILENO);
        ::dup2(output.get(), STDOUT_FILENO);
        ::dup2(errors.get(), STDERR_FILENO);
        ::setrlimit(RLIMIT_NOFILE, &inherited);
        signals_.restore_mask();
        ::execvp(arguments.front(), arguments.data());
        const int reason = errno;
        return verdict.writer.write(bytes_of(reason)) ? 127 : 126;
      });
      verdict.writer = {};
      if (::read(verdict.reader.get(), &error, sizeof error) != sizeof error) error = 0;
    }
    return error;
  }

  void read_signals() {
    while (const auto event = signals_.take()) {
      if (event->signal == SIGCHLD) {
        // Of several ranks that ended since the last look, the signal names the earliest.
        if (const auto ending = processes_.reap(event->sender)) note(*ending);
      } else if (event->signal == SIGUSR1 || event->signal == SIGUSR2) {
        processes_.signal_all(event->signal);
      } else if (event->signal == Signals::orphaned()) {
        stop_signal_ = SIGKILL;
        stage_ = Stage::over;
      } else {
        stop_on(*event);
      }
    }
  }

  void stop_on(const Signals::Event& event) {
    const bool insists = event.typed && stop_signal_ != 0;
    // A typed signal can end the ranks before it arrives here, and the verdict must stay the last line.
    if (stop_signal_ == 0 && stage_ != Stage::over)
      relay_.say({"stopping on signal ", event.signal, " (", ::strsignal(event.signal), ")"});
    stop_signal_ = event.signal;
    if (!event.typed) signal_job(event.signal);
    begin_terminating();
    if (insists) deadline_ = Deadline{Milliseconds{0}};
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
      siginfo_t ended{};
      if (::waitid(P_ALL, 0, &ended, WEXITED | WNOHANG | WNOWAIT) != 0) stage_ = Stage::over;
      if (ended.si_pid == 0) break;
      if (const auto ending = processes_.reap(ended.si_pid)) {
        note(*ending);
      } else {
        ::waitpid(ended.si_pid, nullptr, WNOHANG);  // an adopted orphan
      }
    }
    if (stage_ == Stage::running && processes_.running().empty())
      deadline_ = deadline_.or_after(time_for_leftovers);
  }

  void note(Ending ending) {
    ending.rank = command_.placement.rank_of(ending.rank);
    relay_.drain(ending.rank);
    // How a rank ends once the launcher has turned on it is no news.
    if (ending.status() == 0 || (stage_ != Stage::running && blame_.first)) return;
    blame_.note(ending, relay_.lost_a_peer(ending.rank));
    if (stage_ != Stage::running) return;
    relay_.say({"rank ", ending.rank, " ", ending.describe()});
    if (!command_.keep_going) deadline_ = deadline_.or_after(time_for_last_words);
  }

  void escalate() {
    std::vector<int> ranks = processes_.running();
    for (int& rank : ranks) rank = command_.placement.rank_of(rank);
    if (!ranks.empty() && stage_ != Stage::over) {
      relay_.say({"sending ", stage_ == Stage::running ? "SIGTERM" : "SIGKILL",
                  ranks.size() == 1 ? " to rank " : " to ranks ", list_ranks(ranks)});
    }
    if (stage_ == Stage::running) {
      signal_job(SIGTERM);
      begin_terminating();
    } else {
      if (!ranks.empty() && !blame_.first) blame_.note({ranks.front(), W_EXITCODE(0, SIGKILL)}, false);
      stage_ = Stage::over;
    }
  }

  int conclude() {
    relay_.close();
    if (blame_.first) relay_.say({blame_.verdict()});
    // Like any program, it waits for a slow reader of its output, until it is told to stop.
    for (Deadline parting{Milliseconds::max()}; !relay_.idle() && !parting.passed(); read_signals()) {
      if (stop_signal_ != 0) parting = parting.or_after(std::chrono::seconds{1});
      relay_.pump(signals_.bell(), parting);
    }
    return blame_.first ? blame_.first->status() : relay_.failed() ? 1 : 0;
  }

  const CommandLine& command_;
  const Signals& signals_;
  Relay relay_;
  Processes processes_;
  Blame blame_;
  Stage stage_ = Stage::running;
  Deadline deadline_{Milliseconds::max()};  // of the stage
  int stop_signal_ = 0;
};

}  // namespace tutti::detail
