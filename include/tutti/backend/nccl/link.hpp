#pragma once

#include <atomic>
#include <chrono>
#include <concepts>
#include <memory>
#include <optional>
#include <string_view>
#include <thread>
#include <utility>

#include <tutti/backend/nccl/watchdog.hpp>

namespace tutti::detail::nccl {

/// A rank's tie to its peers: NCCL's communicator, under watch, and the waits that cannot hang on it.
class Link {
 public:
  Link(Team members, const std::shared_ptr<Switchboard>& switchboard, std::shared_ptr<Handle> communicator)
      : team{std::move(members)},
        handle{std::move(communicator)},
        mailbox{switchboard ? std::make_unique<Mailbox>(switchboard, team) : nullptr} {}
  Link(const Link&) = delete;
  Link& operator=(const Link&) = delete;

  ~Link() {
    watchdog.stop();
    // ncclCommDestroy can wait for peers, who may be waiting to hear that this rank left another
    // communicator.
    handle->end(!health.has_failed(), Deadline{Milliseconds{250}});
  }

  /// A scope in which NCCL may be called with `comm`.
  class Use {
   public:
    Use(Link& link, std::string_view what, const Site& site) : Use{link} { link.health.check(what, site); }
    Use(Link& link, const Op& op) : Use{link} {
      if (link.health.has_failed()) [[unlikely]]
        link.health.check(name_of(op), op.site);
    }
    Use(const Use&) = delete;
    Use& operator=(const Use&) = delete;
    ~Use() { in_call_.store(false, std::memory_order_release); }

    ncclComm_t comm;

   private:
    explicit Use(Link& link) : in_call_{link.watchdog.in_call} {
      in_call_.store(true, std::memory_order_relaxed);
      comm = link.handle->get();
    }

    std::atomic<bool>& in_call_;
  };

  /// Throws for an error of NCCL's. On a non-blocking communicator, first waits until the call has taken
  /// effect.
  void settle(ncclResult_t result, std::string_view what, const Site& site) {
    if (result != ncclSuccess) [[unlikely]]
      settle_slowly(result, what, site);
  }

  /// Blocks the host until `ready`, or until the communicator fails.
  template <std::predicate Ready>
  void await(std::string_view what, const Site& site, const Ready& ready) {
    const Clock::time_point start = Clock::now();
    for (Naps naps{Milliseconds{1}}; !ready();) {
      health.check(what, site);
      const auto waited = Clock::now() - start;
      // The watchdog, which can name who is missing, gets a head start.
      if (std::chrono::duration_cast<Milliseconds>(waited) - std::chrono::seconds{1} > team.timeout)
        fail_for_stall();
      waited < std::chrono::microseconds{500} ? std::this_thread::yield() : naps.take();
    }
    // An abort ends the wait too, with the results unfinished. A peer tells of its own before it begins.
    health.read_mail();
    health.check(what, site);
  }

  /// Whether the stream or event that CUDA answered `query` about has finished.
  bool has_finished(cudaError_t query, std::string_view what, const Site& site) {
    if (query == cudaSuccess || query == cudaErrorNotReady) return query == cudaSuccess;
    cudaGetLastError();
    team.raise(
        Fault::backend, what, site,
        {"cannot wait for the device: ", cudaGetErrorString(query), " (", cudaGetErrorName(query), ")"});
  }

  const Team team;
  const std::shared_ptr<Handle> handle;
  const std::unique_ptr<Mailbox> mailbox;  ///< null if the communicator, or its ancestor, is borrowed
  Progress progress{team.size};
  Backlog backlog;
  Health health{team, mailbox.get()};
  Watchdog watchdog{team, mailbox.get(), progress, backlog, health, *handle};

 private:
  [[gnu::noinline]] void settle_slowly(ncclResult_t result, std::string_view what, const Site& site) {
    await(what, site, [&] {
      if (result == ncclInProgress && !health.has_failed()) ncclCommGetAsyncError(handle->get(), &result);
      return result != ncclInProgress;
    });
    if (result != ncclSuccess) watchdog.fail_for(result, text({"in ", what}));
    health.check(what, site);
  }

  [[gnu::cold]] void fail_for_stall() {
    health.fail({Fault::timeout,
                 text({"calls on ", team.label(), " did not finish within ", to_text(team.timeout),
                       "; if the ranks disagree about one, TUTTI_CHECK=1 shows how", watchdog.stories()})});
  }
};

}  // namespace tutti::detail::nccl
