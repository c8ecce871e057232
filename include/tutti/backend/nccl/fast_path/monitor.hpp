#pragma once

#include <atomic>
#include <concepts>
#include <optional>
#include <vector>

#include <tutti/backend/nccl/fast_path/job.hpp>
#include <tutti/backend/nccl/watchdog/polling_thread.hpp>
#include <tutti/core/comm_info.hpp>

namespace tutti::detail::fast_path {

/// What a rank's kernels have reported.
inline std::optional<Failure> failure_in(Notices& notices, const CommInfo& info) {
  const auto ranks_with = [&](Trouble trouble) {
    std::vector<int> ranks;
    for (int rank = 0; rank < info.size; ++rank) {
      if (std::atomic_ref{notices.troubles[rank]}.load() == static_cast<std::uint64_t>(trouble))
        ranks.push_back(rank);
    }
    return ranks;
  };
  if (const auto ranks = ranks_with(Trouble::disagrees); !ranks.empty()) {
    return Failure{ErrorKind::mismatch, text({info.who(ranks), " and ", info.who(info.rank), " of ",
                                              info.label(), " disagree about a call on the FastPath"})};
  }
  if (const auto ranks = ranks_with(Trouble::absent); !ranks.empty()) {
    return Failure{ErrorKind::timeout, text({info.who(ranks), " of ", info.label(), " did not arrive within ",
                                             to_text(info.timeout), " for a call on the FastPath"})};
  }
  if (ranks_with(Trouble::overlapped).empty()) return std::nullopt;
  return Failure{ErrorKind::mismatch,
                 text({info.who(info.rank), " of ", info.label(),
                       " ran two calls of one FastPath at once; order each graph that holds its calls with "
                       "the other calls, or make a FastPath for each"})};
}

/// The thread that carries failures both ways: a kernel's to the communicator, and the communicator's to the
/// kernels, which then stop waiting. They also do when it is destroyed.
class Monitor {
 public:
  /// `engine` must outlive it.
  template <Object Engine>
  Monitor(Notices& notices, Engine& engine) {
    thread_.start([this, &notices, &engine] {
      try {
        while (thread_.sleep(Milliseconds{20})) {
          if (const auto failure = failure_in(notices, engine.info())) {
            engine.look_for_failure();  // the ranks' logs tell more, unless a graph made the calls
            engine.fail(*failure);
          }
          engine.check("FastPath", Site{});
        }
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the user's next call throws it
      }
      std::atomic_ref{notices.stop}.store(1);
    });
  }

 private:
  nccl::PollingThread thread_;
};

}  // namespace tutti::detail::fast_path
