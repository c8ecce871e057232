#pragma once

#include <algorithm>
#include <cstddef>
#include <mutex>
#include <span>
#include <string>
#include <utility>

#include <tutti/backend/nccl/watchdog/comm_control_plane.hpp>
#include <tutti/core/failure_texts.hpp>
#include <tutti/core/recorder.hpp>

namespace tutti::detail::nccl {

/// Ranks' last calls, from their flight recorders. A rank keeps a copy of its successor's, for when that one
/// is stopped or dead.
class LastCalls {
 public:
  LastCalls(const CommInfo& info, CommControlPlane& control) : info_{info}, control_{control} {
    control.serve(Topic::last_calls, [this](int /*sender*/, ByteReader /*body*/) { return own(); });
    control.serve(Topic::last_calls_of_successor, [this](int /*sender*/, ByteReader /*body*/) {
      const std::lock_guard lock{mutex_};
      return successors_;
    });
  }

  Recorder recorder;

  [[nodiscard]] int successor() const { return (info_.rank + 1) % info_.size; }
  [[nodiscard]] int predecessor_of(int rank) const { return (rank + info_.size - 1) % info_.size; }

  /// Each of these gives lines of an error message.
  [[nodiscard]] std::string own() const {
    const std::string history = recorder.history();
    return text(
        {"\n  rank ", info_.rank, history.empty() ? " has made no call on it" : " last called:", history});
  }

  [[nodiscard]] std::string of(int rank) const {
    if (rank == info_.rank) return own();
    if (Reply reply = control_.call_once(rank, Topic::last_calls); reply.answered()) return reply.bytes;
    const std::string copy = control_.call_once(predecessor_of(rank), Topic::last_calls_of_successor).bytes;
    return copy.empty() ? text({"\n  rank ", rank, " does not answer"})
                        : copy + "\n  (as of its last answer; it may have got further)";
  }

  /// Those of the first few of `ranks`.
  [[nodiscard]] std::string of(std::span<const int> ranks) const {
    std::string lines;
    for (const int rank : ranks.first(std::min(failures::listed_late_ranks, ranks.size()))) lines += of(rank);
    return lines;
  }

  /// Renews the copy, and tells whether the successor is there.
  Reply::Status poll_successor() {
    Reply reply = control_.call(successor(), Topic::last_calls);
    const std::lock_guard lock{mutex_};
    if (reply.answered()) successors_ = std::move(reply.bytes);
    return reply.status;
  }

 private:
  const CommInfo& info_;
  const CommControlPlane& control_;
  std::mutex mutex_;
  std::string successors_;
};

}  // namespace tutti::detail::nccl
