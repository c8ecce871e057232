#pragma once

#include <csignal>
#include <optional>

#include <sys/signalfd.h>

#include <tutti/os/descriptor.hpp>
#include "namespace.hpp"

namespace tutti_run {

/// The signals that the launcher acts on, as events to read. A forked child reads its own.
class Signals {
 public:
  struct Event {
    int signal;
    pid_t sender;
    /// Whether it was typed at the terminal, which sends it to the ranks too.
    bool from_terminal;

    void forward_to(pid_t process) const {
      ::sigqueue(process, signal, sigval{.sival_int = from_terminal ? 1 : 0});
    }
  };

  /// Tells the supervisor that the launcher is gone.
  static int launcher_died() { return SIGRTMIN; }

  Signals() {
    sigset_t watched;
    ::sigemptyset(&watched);
    ::sigaddset(&watched, launcher_died());
    for (const int signal : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2}) {
      struct sigaction inherited{};
      ::sigaction(signal, nullptr, &inherited);
      if (inherited.sa_handler != SIG_IGN) ::sigaddset(&watched, signal);  // as nohup expects
    }
    events_ = Descriptor{::signalfd(-1, &watched, SFD_CLOEXEC | SFD_NONBLOCK)};
    if (!events_) raise_errno({"watch for signals"});
    // A reader of the ranks' output that leaves must not end the supervisor.
    ::sigaddset(&watched, SIGPIPE);
    ::sigprocmask(SIG_BLOCK, &watched, &inherited_mask_);
  }

  void restore_mask() const { ::sigprocmask(SIG_SETMASK, &inherited_mask_, nullptr); }

  [[nodiscard]] const Descriptor& descriptor() const { return events_; }

  [[nodiscard]] std::optional<Event> take() const {
    signalfd_siginfo info{};
    if (::read(events_.get(), &info, sizeof info) != sizeof info) return std::nullopt;
    const auto signal = static_cast<int>(info.ssi_signo);
    const bool from_terminal = info.ssi_code == SI_KERNEL || (info.ssi_code == SI_QUEUE && info.ssi_int == 1);
    return Event{signal, static_cast<pid_t>(info.ssi_pid),
                 from_terminal && (signal == SIGINT || signal == SIGQUIT)};
  }

 private:
  Descriptor events_;
  sigset_t inherited_mask_{};
};

}  // namespace tutti_run
