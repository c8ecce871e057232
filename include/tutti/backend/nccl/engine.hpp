#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/backend/nccl/enqueue.hpp>
#include <tutti/backend/nccl/inspect.hpp>
#include <tutti/backend/nccl/pool_streams.hpp>
#include <tutti/backend/nccl/ranges.hpp>
#include <tutti/backend/nccl/raw_group.hpp>
#include <tutti/backend/nccl/settings.hpp>
#include <tutti/backend/nccl/staging.hpp>
#include <tutti/backend/nccl/stream_events.hpp>
#include <tutti/backend/nccl/stream_id.hpp>
#include <tutti/backend/nccl/survivors.hpp>
#include <tutti/comm/trace.hpp>

namespace tutti::detail::nccl {

/// One rank's end of a communicator over NCCL. See the Engine concept for its contracts.
class Engine {
 public:
  using Calls = std::span<const Call<Engine, cudaStream_t>>;
  class Task;

  /// The handle's device is the current one.
  Engine(CommInfo info, std::shared_ptr<ControlPlane> plane, const std::shared_ptr<Handle>& handle,
         const Settings& settings)
      : settings_{settings},
        scratch_{allocate(2, handle->device())},
        transport_{std::make_shared<Transport>(std::move(info), std::move(plane), handle, scratch_.get())} {
    BlockedLaunch::note_thread();
    Transport::start(transport_);
  }
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  ~Engine();

  static std::unique_ptr<Engine> connect(const Options& options, const Site& site);
  static std::unique_ptr<Engine> connect(const JobConfig& job, const Options& options, const Site& site);
  static std::unique_ptr<Engine> borrow(ncclComm_t comm, bool checked, const Options& options,
                                        const Site& site);
  std::unique_ptr<Engine> split(const CommInfo* child, int color, const Options& options, const Site& site);
  std::unique_ptr<Engine> shrink(const Site& site);
  void leave() noexcept;

  [[nodiscard]] const CommInfo& info() const { return transport_->info; }
  [[nodiscard]] int device() const { return transport_->device(); }
  [[nodiscard]] ncclComm_t native_handle() const { return transport_->handle->expose(); }
  [[nodiscard]] StreamId stream_id(cudaStream_t stream) const { return identify_stream(stream, device()); }
  [[nodiscard]] const ControlChannel& channel() const { return transport_->channel; }

  /// On a thread that has chosen none, the one that all of the process's communicators use.
  static int current_device() {
    const Transport::List all = has_context() ? Transport::List{} : Transport::all();
    const bool on_one = !all.empty() && Transport::all(all[0]->device()).size() == all.size();
    return on_one ? all[0]->device() : nccl::current_device();
  }

  template <DType>
  static constexpr Kernel kernel() {
    return nullptr;
  }

  template <DType>
  static constexpr ScaledKernel scaled_kernel() {
    return nullptr;
  }

  void inspect(const Op& op) const {
    // NCCL returns to its caller's device after each call, which on a new thread would be device 0.
    static constinit thread_local bool has_device = false;
    if (!has_device) [[unlikely]] {
      const DeviceScope scope{device()};
      has_device = true;
      BlockedLaunch::note_thread();
    }
    if (reduces(op.kind) && is_float8(op.dtype)) expect_float8_reductions(info(), op, device());
    if (settings_.checks) [[unlikely]] {
      expect_on_device(info(), op, op.in, "input", device());
      expect_on_device(info(), op, op.out, "output", device());
    }
  }

  void run(const Op& op, cudaStream_t stream) {
    if (!is_one_nccl_call(op)) {
      const Call<Engine, cudaStream_t> call{this, stream, op};
      return run_all({&call, 1});
    }
    run_by(op, stream, [&] { enqueue_alone(op, stream, transport_->lock(op)); });
  }

  /// The same as `run`, unless the call would have to wait before its launch. See LockingEngine.
  bool try_run(const Op& op, cudaStream_t stream, const std::atomic<bool>& busy) {
    const Handle::Lock lock = transport_->handle->try_lock(Handle::Holder::try_run);
    if (!lock || busy || transport_->health.has_failed() || settings_.checks || !is_one_nccl_call(op) ||
        is_log_half_full(op)) [[unlikely]]
      return false;
    const Trace::Span span{trace_.get(), op, info().size};
    const Range range{names_.of(op.kind)};
    log_alone(op, stream);
    enqueue_alone(op, stream, lock);
    return true;
  }

  [[nodiscard]] bool is_running() const { return transport_->handle->holder() == Handle::Holder::try_run; }

  /// Logs and traces `op` as `run` does, but leaves it to `launch` to enqueue it, and then to call
  /// `note_own_work`.
  template <std::invocable Launcher>
  void run_by(const Op& op, cudaStream_t stream, Launcher launch) {
    const Trace::Span span{trace_.get(), op, info().size};
    const Range range{names_.of(op.kind)};
    const PooledBuffers pooled{op.in, op.out, stream, device()};
    pooled.check(info(), name_of(op), op.site);
    if (is_log_half_full(op)) make_room(is_transfer(op.kind) ? 0 : 1, is_transfer(op.kind) ? 1 : 0, op);
    log_alone(op, stream);
    if (settings_.checks && transport_->agreement) compare_before_launch(op);
    launch();
    pooled.record(stream);
  }

  /// Lets `synchronize` wait for what tutti itself has put on `stream`. The device is the current one.
  void note_own_work(cudaStream_t stream) {
    if (stream != cudaStreamLegacy && (stream != side_stream_.get() || is_capturing(stream)))
      own_work_.record(stream);
  }

  static void run_all(Calls calls);
  void run_on_host(const Op& op);

  void copy(const Copy& copy, cudaStream_t stream, std::string_view what, const Site& site) {
    expect_no_raw_group(what, site);
    const DeviceScope scope{device()};
    const Transport::TimedCall timed{*transport_};  // a copy of pageable memory waits for the stream
    const PooledBuffers pooled{
        {const_cast<std::byte*>(copy.from), copy.width}, {copy.to, copy.width}, stream, device()};
    pooled.check(info(), what, site);
    enqueue_copy(copy, stream);
    pooled.record(stream);
    note_own_work(stream);
  }

  void finish(cudaStream_t stream, std::string_view what, const Site& site);
  void synchronize(const Site& site);

  void check(std::string_view what, const Site& site) const { transport_->health.check(what, site); }
  void look_for_failure();
  void fail(const Failure& failure) { transport_->health.fail(failure); }
  void decline_shrink() { election_.decline_shrink(); }

  static Allocation allocate(std::size_t bytes, int device) { return allocate_on_device(bytes, device); }
  Allocation allocate_symmetric(std::size_t bytes, const Site& site);
  /// Registers the input of `op` for as long as the result lives.
  std::shared_ptr<void> register_buffer(const Op& op);

 private:
  class Launch;

  static std::unique_ptr<Engine> create(CommInfo info, const std::shared_ptr<ControlPlane>& plane, int device,
                                        const Settings& settings, const ncclUniqueId& id, const Site& site);
  void map_logs(Transport& waiter, std::string_view what, const Site& site);
  [[nodiscard]] bool defers_destroy() const;
  void align_windows(const Site& site);
  void await_stream(cudaStream_t stream, std::string_view what, const Site& site);
  void verify_all_launches(std::string_view what, const Site& site);
  std::function<bool()> begin_drain(std::string_view what, const Site& site);
  void make_room(std::size_t collectives, std::size_t transfers, const Op& op);

  /// None for a call on the side stream: an asynchronous launch knows the stream that it was made on.
  [[nodiscard]] PooledBuffers pooled_buffers(const Op& op, cudaStream_t stream) const {
    const bool is_own = stream == side_stream_.get();
    return {is_own ? Region{} : op.in, is_own ? Region{} : op.out, stream, device()};
  }

  /// Returns the launch's number.
  [[gnu::always_inline]] std::uint64_t begin_launch() {
    const std::uint64_t launch = transport_->launches.made.load(std::memory_order_relaxed) + 1;
    transport_->launches.made.store(launch, std::memory_order_release);
    return launch;
  }

  [[gnu::always_inline]] void note_use_of(cudaStream_t stream) {
    if (stream != cudaStreamLegacy && stream != side_stream_.get())
      transport_->launches.any_on_users_stream.store(true, std::memory_order_relaxed);
  }

  [[gnu::always_inline]] void note_enqueued(const Op& op, cudaStream_t stream) {
    Launches& launches = transport_->launches;
    // NCCL drops a collective with no elements.
    if (stream == cudaStreamLegacy && (op.in.bytes != 0 || op.out.bytes != 0 || op.kind >= Kind::barrier))
      launches.last_on_default_stream.store(launches.made.load(std::memory_order_relaxed),
                                            std::memory_order_release);
  }

  [[gnu::always_inline]] bool is_one_nccl_call(const Op& op) {
    return !Staging::is_needed_for(op) && op.kind != Kind::all_to_all && info().size != 1 &&
           raw_group.depth == 0 && !PooledBuffers::may_be_in(op) && !transport_->connector.lacks(op);
  }

  [[gnu::always_inline]] bool is_log_half_full(const Op& op) {
    const std::size_t transfers = is_transfer(op.kind) ? 1 : 0;
    return transport_->agreement && !transport_->agreement->log.has_room(1 - transfers, transfers, 2);
  }

  [[gnu::always_inline]] void enqueue_alone(const Op& op, cudaStream_t stream, const Handle::Lock& lock) {
    // The call's name is made only if it fails.
    if (const ncclResult_t result = enqueue(op, info(), lock->get(), stream); result != ncclSuccess)
        [[unlikely]]
      transport_->complete(result, name_of(op), op.site);
    note_enqueued(op, stream);
  }

  /// Logs a launch of one call, for which the log has room.
  [[gnu::always_inline]] void log_alone(const Op& op, cudaStream_t stream) {
    Transport& transport = *transport_;
    const Signature signature{op, info().size};
    const std::uint64_t launch = begin_launch();
    note_use_of(stream);
    transport.last_calls.recorder.record(signature, op.site);
    if (!transport.agreement) return;
    CallLog& log = transport.agreement->log;
    is_transfer(op.kind)
        ? log.add_transfer(signature, launch, op.site)
        : log.add_collective(signature, transport.handle->registrations.placement_of(op), launch, op.site);
    log.publish();
  }

  /// Of two ranks that log and then compare, at least one sees the other's call.
  void compare_before_launch(const Op& op) {
    std::atomic_thread_fence(std::memory_order_seq_cst);
    transport_->compare_now(*transport_, name_of(op), op.site);
  }

  void expect_no_raw_group(std::string_view what, const Site& site) const {
    if (raw_group.depth != 0) [[unlikely]]
      info().refuse(what, site,
                    {"this call copies, waits or is asynchronous, so it cannot be between ncclGroupStart and "
                     "ncclGroupEnd; use a tutti::Group, or end NCCL's group first"});
  }

  Settings settings_;
  Allocation scratch_;  // two bytes, for transfers whose data does not matter
  // Before the staging memory, so that it goes later: it times the wait for the device when memory is freed.
  std::shared_ptr<Transport> transport_;
  SurvivorElection election_{transport_->info, transport_->channel};
  Staging staging_{device(), info().size};
  OwnedStream side_stream_ = make_stream(settings_.stream_priority);
  Event fork_ = make_event();
  Event default_stream_reached_ = make_event();
  StreamEvents own_work_;
  std::unique_ptr<Trace> trace_ = Trace::open(info());
  RangeNames names_{info().name};
  std::vector<std::uint32_t> windows_;  // those that all ranks had after the last allocate_symmetric
  std::uint32_t windows_made_ = 0;
  std::atomic<bool> has_left_{false};
  int exceptions_ = std::uncaught_exceptions();
  pid_t process_ = ::getpid();

  // The launch under way. They are members so that their storage serves the next.
  std::vector<Engine*> engines_;
  std::vector<Op> staged_;
  std::vector<Handle::Lock> locks_;
};

}  // namespace tutti::detail::nccl
