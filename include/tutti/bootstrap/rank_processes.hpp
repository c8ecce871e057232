#pragma once

#include <algorithm>
#include <concepts>
#include <csignal>
#include <cstdio>
#include <optional>
#include <vector>

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <tutti/bootstrap/launch_config.hpp>
#include <tutti/bootstrap/rank_exit.hpp>
#include <tutti/core/error.hpp>

namespace tutti::detail {

/// The processes of a job's ranks on this machine. None outlives this object, or the thread that made it.
class RankProcesses {
 public:
  RankProcesses() = default;
  RankProcesses(const RankProcesses&) = delete;
  RankProcesses& operator=(const RankProcesses&) = delete;

  ~RankProcesses() {
    signal_all(SIGKILL);
    for (const pid_t process : running_) {
      while (process != 0 && ::waitpid(process, nullptr, 0) < 0 && errno == EINTR) {
      }
    }
  }

  /// Forks the next rank, which runs `body` and exits with its result.
  template <std::invocable Body>
  void start(const LaunchConfig& config, Body&& body) {
    running_.reserve(running_.size() + 1);
    std::fflush(nullptr);  // or the child would write the parent's buffered output again
    const pid_t parent = ::getpid();
    const pid_t child = ::fork();
    if (child < 0) raise_errno({"fork rank ", running_.size()});
    if (child == 0) {
      [&]() noexcept {
        ::prctl(PR_SET_PDEATHSIG, SIGKILL);
        if (::getppid() != parent) ::_exit(1);
        config.export_for(static_cast<int>(running_.size()));
        const int status = body();
        std::fflush(nullptr);
        ::_exit(status);  // the parent's static objects are not the child's to destroy
      }();
    }
    running_.push_back(child);
  }

  /// How this process ended, if it is a rank that has ended and is not yet reaped.
  std::optional<RankExit> reap(pid_t process) {
    for (std::size_t rank = 0; process != 0 && rank < running_.size(); ++rank) {
      if (running_[rank] == process) return reap_rank(rank);
    }
    return std::nullopt;
  }

  /// Any rank that has ended and is not yet reaped.
  std::optional<RankExit> reap() {
    for (std::size_t rank = 0; rank < running_.size(); ++rank) {
      if (const auto ended = reap_rank(rank)) return ended;
    }
    return std::nullopt;
  }

  /// Gives up the processes: for when they cannot be ended, or were reaped elsewhere and their ids may be
  /// reused.
  void release() { running_.clear(); }

  [[nodiscard]] bool any_running() const {
    return std::any_of(running_.begin(), running_.end(), [](pid_t process) { return process != 0; });
  }

  [[nodiscard]] std::vector<int> running() const {
    std::vector<int> ranks;
    for (std::size_t rank = 0; rank < running_.size(); ++rank) {
      if (running_[rank] != 0) ranks.push_back(static_cast<int>(rank));
    }
    return ranks;
  }

  void signal_all(int signal) const {
    for (const pid_t process : running_) {
      if (process != 0) ::kill(process, signal);
    }
  }

 private:
  std::optional<RankExit> reap_rank(std::size_t rank) {
    int wait_status = 0;
    const pid_t reaped = running_[rank] == 0 ? 0 : ::waitpid(running_[rank], &wait_status, WNOHANG);
    if (reaped == 0) return std::nullopt;
    running_[rank] = 0;
    if (reaped < 0) raise_errno({"learn how rank ", rank, " ended (is SIGCHLD ignored?)"});
    return RankExit{static_cast<int>(rank), wait_status};
  }

  std::vector<pid_t> running_;  // 0 once reaped
};

}  // namespace tutti::detail
