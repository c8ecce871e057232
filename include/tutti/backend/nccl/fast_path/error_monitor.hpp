#pragma once

#include <atomic>
#include <concepts>
#include <optional>
#include <vector>

#include <tutti/backend/nccl/fast_path/kernel_args.hpp>
#include <tutti/backend/nccl/watchdog/polling_thread.hpp>
#include <tutti/comm/backend.hpp>
#include <tutti/core/failure_texts.hpp>

namespace tutti::detail::fast_path {

/// What a rank's kernels have reported.
inline std::optional<Failure> failure_in(KernelStatus& status, const CommInfo& info) {
  const auto ranks_with = [&](KernelError error) {
    std::vector<int> ranks;
    for (int rank = 0; rank < info.size; ++rank) {
      if (std::atomic_ref{status.errors[rank]}.load() == static_cast<std::uint64_t>(error))
        ranks.push_back(rank);
    }
    return ranks;
  };
  if (const auto ranks = ranks_with(KernelError::mismatch); !ranks.empty()) {
    return Failure{
        ErrorKind::mismatch,
        text({info.who(ranks), " and ", info.who(info.rank), " of ", info.label(),
              " disagree about a call on the FastPath, or replay their graphs in different orders"})};
  }
  if (const auto ranks = ranks_with(KernelError::timeout); !ranks.empty()) {
    return failures::late(info, ranks, info.timeout, "a call on the FastPath", {});
  }
  if (ranks_with(KernelError::concurrent_launch).empty()) return std::nullopt;
  return Failure{ErrorKind::mismatch,
                 text({info.who(info.rank), " of ", info.label(),
                       " ran two calls of one FastPath at once; order each graph that holds its calls with "
                       "the other calls, or make a FastPath for each"})};
}

/// The thread that carries failures both ways: a kernel's to the communicator, and the communicator's to the
/// kernels, which then stop waiting. Its destructor stops them too.
class ErrorMonitor {
 public:
  /// `engine` must outlive it.
  template <Object Engine>
  ErrorMonitor(KernelStatus& status, Engine& engine) {
    thread_.start([this, &status, &engine] {
      try {
        while (thread_.sleep(Milliseconds{20})) {
          if (const auto failure = failure_in(status, engine.info())) {
            // The ranks' logs give a better message, unless a graph made the calls.
            if constexpr (PollingEngine<Engine>) engine.look_for_failure();
            engine.fail(*failure);
          }
          engine.check("FastPath", Site{});
        }
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the user's next call throws it
      }
      std::atomic_ref{status.abort}.store(1);
    });
  }

 private:
  nccl::PollingThread thread_;
};

}  // namespace tutti::detail::fast_path
