#pragma once

#include <cstring>
#include <optional>
#include <string>

#include <sys/wait.h>

#include <tutti/core/text.hpp>

namespace tutti::detail {

/// How a rank's process ended.
struct RankExit {
  int rank;
  int wait_status;

  /// As a shell reports it: the exit status, or 128 plus the signal.
  [[nodiscard]] int status() const {
    return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
  }

  [[nodiscard]] std::string describe() const {
    if (!WIFSIGNALED(wait_status)) return text({"exited with status ", status()});
    return text(
        {"was killed by signal ", WTERMSIG(wait_status), " (", ::strsignal(WTERMSIG(wait_status)), ")"});
  }
};

/// Finds the rank that failed first. It need not be the first to end: it may take longer to exit than the
/// peers that fail because of it. So a rank that lost a peer counts only until one fails that did not.
struct FirstFailure {
  std::optional<RankExit> exit{};
  bool lost_a_peer = false;

  void record(const RankExit& ended, bool ended_with_peer_error) {
    if (ended.status() == 0 || (exit && (ended_with_peer_error || !lost_a_peer))) return;
    exit = ended;
    lost_a_peer = ended_with_peer_error;
  }

  [[nodiscard]] std::string describe() const {
    return text({"rank ", exit->rank, " failed first: it ", exit->describe(),
                 lost_a_peer ? ", after it lost a peer" : ""});
  }
};

}  // namespace tutti::detail
