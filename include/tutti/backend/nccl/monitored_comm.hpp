#pragma once

#include <atomic>
#include <chrono>
#include <concepts>
#include <cstdint>
#include <ctime>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include <tutti/backend/nccl/assertion_slot.hpp>
#include <tutti/backend/nccl/first_call_deadlock.hpp>
#include <tutti/backend/nccl/graph_blocks.hpp>
#include <tutti/backend/nccl/launch_counters.hpp>
#include <tutti/backend/nccl/p2p_connector.hpp>
#include <tutti/backend/nccl/watchdog/peer_monitor.hpp>
#include <tutti/backend/nccl/watchdog/polling_thread.hpp>
#include <tutti/os/backoff.hpp>

namespace tutti::detail::nccl {

/// One rank's end of a communicator: NCCL's handle, the comparison with the other ranks, the watchdog thread,
/// and the waits that cannot hang.
///
/// A kernel that is mismatched or aborted ends like any other, and later work on its device reads what it
/// wrote. So a wait succeeds only if no communicator of the device can have run such a kernel, and a
/// communicator that fails with unfinished calls fails the device's others at once. Their ranks do the same,
/// so the failure reaches every rank that could receive such data before the kernels are aborted.
class MonitoredComm : public std::enable_shared_from_this<MonitoredComm> {
 public:
  using List = std::vector<std::shared_ptr<MonitoredComm>>;

  static constexpr Milliseconds tick{50};
  /// From a failure to the abort of its kernels. It is passed on from rank to rank meanwhile.
  static constexpr Milliseconds abort_delay{150};
  static constexpr Milliseconds longest_abort{500};

  /// With no control plane, the ranks' calls are not compared. `scratch` is the P2pConnector's.
  MonitoredComm(CommInfo members, std::shared_ptr<ControlPlane> plane,
                std::shared_ptr<CommHandle> communicator, std::byte* scratch)
      : info{std::move(members)},
        handle{std::move(communicator)},
        control{std::move(plane), info},
        connector{info, control, *handle, scratch} {
    if (!control || info.size == 1) return;
    control.serve(Topic::has_finished, [this](int /*sender*/, ByteReader /*body*/) {
      return std::string{bytes_of(!launches.may_be_unfinished())};
    });
    control.serve(Topic::has_stopped_kernels, [this](int /*sender*/, ByteReader /*body*/) {
      const bool is_idle = !launches.may_be_unfinished() || handle->has_stopped_kernels();
      return std::string{bytes_of(failure_state.has_failed() && is_idle)};
    });
    checker.emplace(info, control, failure_state, last_calls, [this] { watchdog_.wake(); });
    peer_monitor_.emplace(info, control, failure_state, last_calls, *checker);
    deadlock_detector_.emplace(info, control, connector, checker->log, last_calls);
  }
  MonitoredComm(const MonitoredComm&) = delete;
  MonitoredComm& operator=(const MonitoredComm&) = delete;
  ~MonitoredComm() { stop(); }

  /// Starts to answer other ranks, and to watch them.
  TUTTI_INLINE static void start(const std::shared_ptr<MonitoredComm>& comm);

  /// Those of this process that are on `device`, or on any.
  TUTTI_INLINE static List all(std::optional<int> device = {});

  [[nodiscard]] int device() const { return handle->device(); }

  /// Tells the other ranks, and stops. Unless it has failed, all calls are finished and confirmed.
  TUTTI_INLINE void leave();

  [[nodiscard]] bool has_left_healthy() const { return has_left_; }

  /// After a failure, blocks until the watchdog has aborted the kernels, so that none writes to the buffers
  /// of a call that has thrown. The caller must not have the lock. NCCL's abort stops them first, and may
  /// then wait for a graph or a stopped rank, so this gives up after `longest_abort`, for good. With
  /// registered memory it also waits for the peers' kernels.
  TUTTI_INLINE void await_abort();

  /// Whether a peer's call may have thrown without this rank's knowing: that peer's log shows it or, with no
  /// shared logs, this process has been stopped and may not have read its messages yet.
  [[gnu::always_inline]] bool may_have_missed_failure() const {
    return checker && (checker->maps_logs() ? checker->find_failed_rank().has_value() : is_out_of_date());
  }

  /// After `may_have_missed_failure`, throws that failure if there is one.
  TUTTI_INLINE void catch_up_with_peers(std::string_view what, const Site& site);

  /// Throws if the communicator has failed.
  [[gnu::always_inline]] CommHandle::Lock lock(const Op& op) {
    CommHandle::Lock lock = handle->try_lock();
    if (lock && !failure_state.has_failed()) [[likely]]
      return lock;
    lock.reset();
    return this->lock(name_of(op), op.site);
  }

  TUTTI_INLINE CommHandle::Lock lock(std::string_view what, const Site& site);

  /// Throws for an error of NCCL's. On a non-blocking communicator, first waits until the call has taken
  /// effect, for which the caller has the lock.
  TUTTI_INLINE void complete(ncclResult_t result, std::string_view what, const Site& site);

  TUTTI_INLINE void complete(const DetachedCall& call, std::string_view what, const Site& site);

  /// Blocks the host until `ready`, or until the communicator fails.
  template <std::predicate Ready>
  void await(std::string_view what, const Site& site, const Ready& ready) {
    const WaitClock::TimePoint start = WaitClock::now();
    Backoff backoff{Milliseconds{1}};
    for (bool done = ready(), connecting = false; !done || connecting; done = done || ready()) {
      failure_state.check(what, site);
      const auto waited = WaitClock::now() - start;
      if (has_outlasted_timeout(waited)) fail_for_stall();
      if (waited < std::chrono::microseconds{500} && !connecting) {
        std::this_thread::yield();
        continue;
      }
      if (!handle->can_poll_in_background()) poll_nccl();
      connecting = advance_connectors();
      backoff.pause();
    }
    // An abort ends the wait too, with the results unfinished. A peer tells of its own before it begins.
    failure_state.check(what, site);
  }

  /// Blocks the host until the calls of the launches up to `launch` are known to match on all their ranks.
  void await_confirmation(std::uint64_t launch, std::string_view what, const Site& site) {
    await(what, site, [&] { return try_confirm(launch); });
  }

  [[nodiscard]] TUTTI_INLINE bool has_confirmed(std::uint64_t launch);

  TUTTI_INLINE bool try_confirm(std::uint64_t launch);

  /// Throws if `other`'s calls disagree with what its ranks have logged by now.
  TUTTI_INLINE void compare_now(MonitoredComm& other, std::string_view what, const Site& site);

  /// For work that has just finished on the device: throws unless all that it can have read is right.
  TUTTI_INLINE void verify_device(std::string_view what, const Site& site);

  /// The same for a caller that waits for no rank: it does not throw, and gives up on a comparison that takes
  /// longer than a request may.
  TUTTI_INLINE void compare_device_briefly();

  /// Fails the communicator if a kernel's assertion has failed. The garbage of a mismatched call can cause
  /// that too, so this does nothing, and returns false, until the calls before the kernel are confirmed.
  TUTTI_INLINE bool try_report_assertion();

  TUTTI_INLINE void inherit_failures();

  /// If this one has failed with unfinished calls, fails the device's others.
  TUTTI_INLINE void fail_device() const;

  /// Whether the stream or event that CUDA answered `query` about has finished.
  bool has_finished(cudaError_t query, std::string_view what, const Site& site) const {
    if (query == cudaSuccess || query == cudaErrorNotReady) return query == cudaSuccess;
    cudaGetLastError();
    info.raise(
        ErrorKind::backend, what, site,
        {"cannot wait for the device: ", cudaGetErrorString(query), " (", cudaGetErrorName(query), ")"});
  }

  /// The watchdog, which can name who is missing, gets time to report first.
  [[nodiscard]] bool has_outlasted_timeout(Clock::duration waited) const {
    const Milliseconds grace =
        std::chrono::seconds{1} + (peer_monitor_ ? peer_monitor_->timeout_offset() : Milliseconds{0});
    return std::chrono::duration_cast<Milliseconds>(waited) - grace > info.timeout;
  }

  TUTTI_INLINE void fail_for_stall();

  /// Fails the communicator if NCCL has met an error while it ran earlier calls.
  TUTTI_INLINE void poll_nccl();

  /// Answers peers that want to connect, on any communicator. True while a handshake is under way.
  TUTTI_INLINE static bool advance_connectors();

  /// Has the watchdog time a CUDA call that may wait for a stream.
  class TimedCudaCall {
   public:
    explicit TimedCudaCall(MonitoredComm& comm) : comm_{comm} { ++comm.timed_calls_begun_; }
    TimedCudaCall(const TimedCudaCall&) = delete;
    TimedCudaCall& operator=(const TimedCudaCall&) = delete;
    ~TimedCudaCall() { ++comm_.timed_calls_ended_; }

   private:
    MonitoredComm& comm_;
  };

  const CommInfo info;
  const std::shared_ptr<CommHandle> handle;
  CommControlPlane control;
  FailureState failure_state{info, control, [this] {
                               if (checker && !has_left_) checker->log.counters().has_failed = 1;
                               spread_failure();
                             }};
  LastCalls last_calls{info, control};
  LaunchCounters launches;
  GraphBlocks graph_blocks;
  AssertionSlot assertions;
  P2pConnector connector;
  std::optional<MismatchChecker> checker;  ///< empty on one rank, and with no control plane

 private:
  struct Registry {
    std::mutex mutex;
    std::vector<std::weak_ptr<MonitoredComm>> all;
  };

  /// One in the process, across shared libraries too. It is never destroyed.
  [[gnu::visibility("default")]] TUTTI_INLINE static Registry& registry();

  /// Milliseconds behind `Clock`, and several times as quick to read.
  static Clock::duration coarse_now() {
    timespec time{};
    ::clock_gettime(CLOCK_MONOTONIC_COARSE, &time);
    return std::chrono::seconds{time.tv_sec} + std::chrono::nanoseconds{time.tv_nsec};
  }

  /// A peer that cannot reach this rank throws only after its request has timed out, which takes longer.
  [[nodiscard]] bool is_out_of_date() const {
    return coarse_now() - up_to_date_at_.load() > ControlPlane::request_timeout;
  }

  /// A peer's kernel writes straight into registered memory, and can be far back in that peer's stream.
  TUTTI_INLINE void await_peers_kernels() const;

  TUTTI_INLINE void stop();

  /// As `fail_device`, with a thread for each communicator, since telling a stopped rank takes long.
  TUTTI_INLINE void spread_failure();

  TUTTI_INLINE void inherit_failure_of(const MonitoredComm& other);

  /// An error of NCCL's is often only the consequence of a rank's death, which takes a moment to show.
  TUTTI_INLINE void fail_for(ncclResult_t result, std::string_view during);

  /// The watchdog thread. After a failure it aborts NCCL's kernels, so that the user's own waits come back.
  TUTTI_INLINE void watch();

  TUTTI_INLINE void look_for_crossed_launches();

  TUTTI_INLINE void look_for_failure();

  const Clock::time_point created_at_ = Clock::now();
  const pid_t process_ = ::getpid();
  std::atomic<bool> has_left_{false};
  std::atomic<bool> has_awaited_abort_{false};
  /// The messages that came before this have been read, or have waited for too short a time to matter.
  std::atomic<Clock::duration> up_to_date_at_{coarse_now()};
  std::atomic<std::uint64_t> timed_calls_begun_{0}, timed_calls_ended_{0};
  std::optional<PeerMonitor> peer_monitor_;
  std::optional<FirstCallDeadlockDetector> deadlock_detector_;
  std::uint64_t progress_ = 0;
  WaitClock::TimePoint in_call_since_ = WaitClock::now();
  PollingThread watchdog_;
};

}  // namespace tutti::detail::nccl
