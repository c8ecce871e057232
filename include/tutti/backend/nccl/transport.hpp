#pragma once

#include <atomic>
#include <chrono>
#include <concepts>
#include <cstdint>
#include <memory>
#include <mutex>
#include <numeric>
#include <optional>
#include <string_view>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include <tutti/backend/nccl/blocked_launch.hpp>
#include <tutti/backend/nccl/connector.hpp>
#include <tutti/backend/nccl/watchdog/peer_watch.hpp>
#include <tutti/backend/nccl/watchdog/polling_thread.hpp>
#include <tutti/os/backoff.hpp>

namespace tutti::detail::nccl {

/// A communicator's launches, numbered from 1. The thread in a call writes them, and any reads them.
struct Launches {
  std::atomic<std::uint64_t> made{0};
  /// The last there that has reached NCCL, and so ends after all before it.
  std::atomic<std::uint64_t> last_on_default_stream{0};
  std::atomic<std::uint64_t> verified{0};  ///< up to here they are known to have finished, and are confirmed
  /// It is never cleared, because a graph that was captured there can be replayed at any time.
  std::atomic<bool> any_on_users_stream{false};

  [[nodiscard]] bool may_be_unfinished() const { return any_on_users_stream || verified != made; }

  void verify_through(std::uint64_t launch) {
    for (std::uint64_t seen = verified; seen < launch && !verified.compare_exchange_weak(seen, launch);) {
    }
  }
};

/// One rank's end of a communicator: NCCL's handle, the comparison with the other ranks, the watchdog thread,
/// and the waits that cannot hang.
///
/// A kernel that is mismatched or aborted ends like any other, and later work on its device reads what it
/// wrote. So a wait succeeds only if no communicator of the device can have run such a kernel, and a
/// communicator that fails with unfinished calls fails the device's others at once. Their ranks do the same,
/// so the failure reaches every rank that could receive such data before the kernels are aborted.
class Transport : public std::enable_shared_from_this<Transport> {
 public:
  using List = std::vector<std::shared_ptr<Transport>>;

  static constexpr Milliseconds tick{50};
  /// From a failure to the abort of its kernels. It is passed on from rank to rank meanwhile.
  static constexpr Milliseconds abort_delay{150};

  /// With no control plane, the ranks' calls are not compared. `scratch` is the Connector's.
  Transport(CommInfo members, std::shared_ptr<ControlPlane> plane, std::shared_ptr<Handle> communicator,
            std::byte* scratch)
      : info{std::move(members)},
        handle{std::move(communicator)},
        channel{std::move(plane), info},
        connector{info, channel, *handle, scratch} {
    if (!channel || info.size == 1) return;
    channel.serve(Topic::has_finished, [this](int /*sender*/, ByteReader /*body*/) {
      return std::string{bytes_of(!launches.may_be_unfinished())};
    });
    agreement.emplace(info, channel, health, last_calls, [this] { watchdog_.wake(); });
    peer_watch_.emplace(info, channel, health, last_calls, *agreement);
    blocked_launch_.emplace(info, channel, connector, agreement->log, last_calls);
  }
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  ~Transport() { stop(); }

  /// Starts to answer other ranks, and to watch them.
  static void start(const std::shared_ptr<Transport>& transport) {
    transport->channel.open();
    transport->watchdog_.start([self = transport.get()] { self->watch(); });
    const std::lock_guard lock{registry().mutex};
    std::erase_if(registry().all, [](const auto& known) { return known.expired(); });
    registry().all.push_back(transport);
  }

  /// Those of this process that are on `device`, or on any.
  static List all(std::optional<int> device = {}) {
    List found;
    {
      const std::lock_guard lock{registry().mutex};
      for (const auto& known : registry().all) found.push_back(known.lock());
    }
    std::erase_if(found, [&, process = ::getpid()](const auto& other) {
      return !other || other->process_ != process || (device && other->device() != *device);
    });
    return found;
  }

  [[nodiscard]] int device() const { return handle->device(); }

  /// Tells the other ranks, and stops. Unless it has failed, all calls are finished and confirmed.
  void leave() {
    watchdog_.stop();
    if (health.has_failed()) {
      fail_device();
      if (peer_watch_) health.pass_on_to(last_calls.predecessor_of(info.rank));
      if (peer_watch_ && launches.may_be_unfinished())
        std::this_thread::sleep_until(health.failed_at() + abort_delay);
    } else if (peer_watch_) {
      peer_watch_->announce_leave();
    }
    has_left_ = !health.has_failed();
    stop();
    health.fail_locally({ErrorKind::peer, "this rank has left the communicator, as its process is ending"});
  }

  /// Whether its failure began on another communicator, of this rank or of a peer.
  [[nodiscard]] bool has_inherited_failure() const {
    return health.has_failed() && health.failure().message.find(inherited) != std::string::npos;
  }

  [[nodiscard]] bool has_left_healthy() const { return has_left_; }

  /// Throws if the communicator has failed.
  [[gnu::always_inline]] Handle::Lock lock(const Op& op) {
    Handle::Lock lock = handle->try_lock();
    if (lock && !health.has_failed()) [[likely]]
      return lock;
    lock.reset();
    return this->lock(name_of(op), op.site);
  }

  [[gnu::noinline]] Handle::Lock lock(std::string_view what, const Site& site) {
    Handle::Lock lock;
    await(what, site, [&] { return (lock = handle->try_lock()) != nullptr; });
    return lock;
  }

  /// Throws for an error of NCCL's. On a non-blocking communicator, first waits until the call has taken
  /// effect, for which the caller has the lock.
  void complete(ncclResult_t result, std::string_view what, const Site& site) {
    if (result == ncclSuccess) return;
    await(what, site, [&] {
      if (result == ncclInProgress && !health.has_failed()) ncclCommGetAsyncError(handle->get(), &result);
      return result != ncclInProgress;
    });
    if (result != ncclSuccess) fail_for(result, text({"in ", what}));
    health.check(what, site);
  }

  void complete(const DetachedCall& call, std::string_view what, const Site& site) {
    await(what, site, [&] { return call.done(); });
    complete(static_cast<ncclResult_t>(call.result()), what, site);
  }

  /// Blocks the host until `ready`, or until the communicator fails.
  template <std::predicate Ready>
  void await(std::string_view what, const Site& site, const Ready& ready) {
    const Clock::time_point start = Clock::now();
    Backoff backoff{Milliseconds{1}};
    for (bool done = ready(), connecting = false; !done || connecting; done = done || ready()) {
      health.check(what, site);
      const auto waited = Clock::now() - start;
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
    health.check(what, site);
  }

  /// Blocks the host until the calls of the launches up to `launch` are known to match on all their ranks.
  void await_confirmation(std::uint64_t launch, std::string_view what, const Site& site) {
    await(what, site, [&] { return try_confirm(launch); });
  }

  [[nodiscard]] bool has_confirmed(std::uint64_t launch) {
    return !agreement || agreement->has_confirmed(launch);
  }

  bool try_confirm(std::uint64_t launch) {
    if (has_confirmed(launch)) return true;
    agreement->hurry();
    return agreement->has_confirmed(launch);
  }

  /// Throws if `other`'s calls disagree with what its ranks have logged by now.
  void compare_now(Transport& other, std::string_view what, const Site& site) {
    if (other.health.has_failed() || other.has_confirmed(UINT64_MAX)) return;
    const Agreement::Snapshot snapshot = other.agreement->begin_snapshot();
    await(what, site, [&] { return other.agreement->is_consistent(snapshot) || other.health.has_failed(); });
  }

  /// For work that has just finished on the device: throws unless all that it can have read is right.
  void verify_device(std::string_view what, const Site& site) {
    for (const auto& other : all(device())) {
      compare_now(*other, what, site);
      inherit_failure_of(*other);
    }
    health.check(what, site);
  }

  /// The same for a caller that waits for no rank: it does not throw, and gives up on a comparison that takes
  /// longer than a request may.
  void compare_device_briefly() {
    const Deadline deadline{ControlPlane::request_timeout};
    for (const auto& other : health.has_failed() ? List{} : all(device())) {
      if (other->health.has_failed() || other->has_confirmed(UINT64_MAX)) continue;
      const Agreement::Snapshot snapshot = other->agreement->begin_snapshot();
      for (Backoff backoff;
           !other->agreement->is_consistent(snapshot) && !other->health.has_failed() && !deadline.passed();)
        backoff.pause();
    }
    inherit_failures();
  }

  void inherit_failures() {
    for (const auto& other : all(device())) inherit_failure_of(*other);
  }

  /// If this one has failed with unfinished calls, fails the device's others.
  void fail_device() const {
    for (const auto& other : all(device())) other->inherit_failure_of(*this);
  }

  /// Whether the stream or event that CUDA answered `query` about has finished.
  bool has_finished(cudaError_t query, std::string_view what, const Site& site) const {
    if (query == cudaSuccess || query == cudaErrorNotReady) return query == cudaSuccess;
    cudaGetLastError();
    info.raise(
        ErrorKind::backend, what, site,
        {"cannot wait for the device: ", cudaGetErrorString(query), " (", cudaGetErrorName(query), ")"});
  }

  /// The watchdog, which can name who is missing, gets a head start.
  [[nodiscard]] bool has_outlasted_timeout(Clock::duration waited) const {
    const Milliseconds head_start =
        std::chrono::seconds{1} + (peer_watch_ ? peer_watch_->stagger() : Milliseconds{0});
    return std::chrono::duration_cast<Milliseconds>(waited) - head_start > info.timeout;
  }

  [[gnu::cold]] void fail_for_stall() {
    if (health.has_failed()) return;
    std::vector<int> ranks(to_size(info.size));
    std::iota(ranks.begin(), ranks.end(), 0);
    health.fail({ErrorKind::timeout,
                 text({"calls on ", info.label(), " did not finish within ", to_text(info.timeout),
                       channel ? last_calls.of(ranks) : last_calls.own()})});
  }

  /// Fails the communicator if NCCL has met an error while it ran earlier calls.
  void poll_nccl() {
    ncclResult_t state = ncclSuccess;
    if (const Handle::Lock lock = handle->try_lock();
        lock && handle->get() != nullptr && !health.has_failed())
      ncclCommGetAsyncError(handle->get(), &state);
    if (state != ncclSuccess && state != ncclInProgress) fail_for(state, "while it ran earlier calls");
  }

  /// Answers peers that want to connect, on any communicator. True while a handshake is under way.
  static bool advance_connectors() {
    bool connecting = false;
    for (const auto& other : Connector::any_has_work() ? all() : List{}) {
      const ncclResult_t result = other->health.has_failed() ? ncclSuccess : other->connector.advance();
      connecting = connecting || result == ncclInProgress;
      if (result != ncclSuccess && result != ncclInProgress) other->fail_for(result, "to connect two ranks");
    }
    return connecting;
  }

  /// Has the watchdog time a CUDA call that may wait for a stream.
  class TimedCall {
   public:
    explicit TimedCall(Transport& transport) : transport_{transport} { ++transport.timed_calls_begun_; }
    TimedCall(const TimedCall&) = delete;
    TimedCall& operator=(const TimedCall&) = delete;
    ~TimedCall() { ++transport_.timed_calls_ended_; }

   private:
    Transport& transport_;
  };

  const CommInfo info;
  const std::shared_ptr<Handle> handle;
  ControlChannel channel;
  Health health{info, channel, [this] { spread_failure(); }};
  LastCalls last_calls{info, channel};
  Launches launches;
  Connector connector;
  std::optional<Agreement> agreement;  ///< empty on one rank, and with no control plane

 private:
  static constexpr const char* inherited = " has failed too: ";

  struct Registry {
    std::mutex mutex;
    std::vector<std::weak_ptr<Transport>> all;
  };

  /// One in the process, across shared libraries too. It is never destroyed.
  [[gnu::visibility("default")]] static Registry& registry() {
    static Registry& transports = *new Registry;
    return transports;
  }

  void stop() {
    channel.close();
    watchdog_.stop();
    connector.cancel();
  }

  /// As `fail_device`, with a thread for each communicator, since telling a stopped rank takes long.
  void spread_failure() {
    if (has_left_ || !launches.may_be_unfinished()) return;
    const auto in_background = [](auto call) {
      try {
        std::thread{std::move(call)}.detach();
      } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): the watchdog does it later
      }
    };
    in_background([self = shared_from_this(), in_background] {
      for (const auto& other : all(self->device())) {
        if (!other->health.has_cause()) in_background([self, other] { other->inherit_failure_of(*self); });
      }
    });
  }

  void inherit_failure_of(const Transport& other) {
    if (health.has_failed() || !other.health.has_cause() || other.has_left_ ||
        !other.launches.may_be_unfinished() || other.health.failed_at() < created_at_)
      return;
    const Failure& cause = other.health.failure();
    health.fail(
        {cause.kind, text({cause.message, "\n  so ", info.label(), inherited, info.who(info.rank),
                           " had unfinished calls of ", in_quotes(other.info.name), " on the same device"})});
  }

  /// An error of NCCL's is often only the consequence of a rank's death, which takes a moment to show.
  [[gnu::cold]] void fail_for(ncclResult_t result, std::string_view during) {
    const std::string explanation = explain(result);
    for (const Deadline grace{2 * tick}; result != ncclInvalidArgument && channel;) {
      const bool last_round = grace.passed();
      for (int rank = 0; rank < info.size && !health.has_failed(); ++rank) {
        if (channel.call_once(rank, Topic::collective_count).state == Reply::State::gone)
          health.fail({ErrorKind::peer,
                       text({info.who(rank), " of ", info.label(), " died or left: ", explanation})});
      }
      if (last_round || health.has_failed()) break;
      std::this_thread::sleep_for(tick);
    }
    health.fail({ErrorKind::backend, text({"NCCL failed ", during, ": ", explanation})});
  }

  /// The watchdog thread. After a failure it aborts NCCL's kernels, so that the user's own waits come back.
  void watch() {
    for (Clock::time_point next = Clock::now() + tick; !health.has_failed();) {
      if (!watchdog_.sleep(next - Clock::now())) return;
      const bool at_tick = Clock::now() >= next;
      try {
        if (at_tick) look_for_failure();
        if (agreement) agreement->advance_waves(at_tick);
      } catch (const std::exception& error) {
        health.fail({ErrorKind::backend, text({"the watchdog failed: ", error.what()})});
      }
      if (at_tick) next = Clock::now() + tick;
    }
    fail_device();  // a launch may have begun as it failed
    for (const Deadline delay{abort_delay}; !delay.passed();) {
      if (!watchdog_.sleep(tick)) return;
    }
    connector.cancel();
    handle->abort(Deadline{Milliseconds{0}});
  }

  void look_for_crossed_launches() {
    if (!blocked_launch_->tick(!handle->try_lock() || !connector.is_ready(), launches.made)) return;
    for (const auto& other : all()) {
      if (other.get() == this || !other->blocked_launch_) continue;
      if (const auto failure = blocked_launch_->find_cycle_with(*other->blocked_launch_))
        return health.fail(*failure);
    }
  }

  void look_for_failure() {
    if (handle->can_poll_in_background()) poll_nccl();
    if (peer_watch_ && !health.has_failed()) peer_watch_->tick();
    if (blocked_launch_ && !health.has_failed()) look_for_crossed_launches();

    // A launch blocks in NCCL while it connects, or while the device's queue is full.
    const std::uint64_t ended = timed_calls_ended_;
    const bool in_call = timed_calls_begun_ != ended || !handle->try_lock();
    const std::uint64_t progress = launches.made + ended;
    if (!in_call || std::exchange(progress_, progress) != progress) in_call_since_ = Clock::now();
    if (!has_outlasted_timeout(Clock::now() - in_call_since_)) return;
    fail_for_stall();
    for (const auto& other : all(device())) {
      if (other->launches.may_be_unfinished()) other->fail_for_stall();
    }
  }

  const Clock::time_point created_at_ = Clock::now();
  const pid_t process_ = ::getpid();
  std::atomic<bool> has_left_{false};
  std::atomic<std::uint64_t> timed_calls_begun_{0}, timed_calls_ended_{0};
  std::optional<PeerWatch> peer_watch_;
  std::optional<BlockedLaunch> blocked_launch_;
  std::uint64_t progress_ = 0;
  Clock::time_point in_call_since_ = Clock::now();
  PollingThread watchdog_;
};

}  // namespace tutti::detail::nccl
