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

#include <tutti/backend/nccl/comm_config.hpp>
#include <tutti/backend/nccl/enqueue.hpp>
#include <tutti/backend/nccl/inspect.hpp>
#include <tutti/backend/nccl/nvtx_range.hpp>
#include <tutti/backend/nccl/pooled_buffers.hpp>
#include <tutti/backend/nccl/raw_group.hpp>
#include <tutti/backend/nccl/staging_buffer.hpp>
#include <tutti/backend/nccl/stream_events.hpp>
#include <tutti/backend/nccl/stream_id.hpp>
#include <tutti/backend/nccl/survivor_election.hpp>
#include <tutti/comm/trace.hpp>

namespace tutti::detail::nccl {

/// kernels/launcher.cuh defines it.
template <RowKernel Kernel>
struct RowKernelLauncher;

/// One rank's end of a communicator over NCCL. See the Engine concept for its contracts.
class Engine {
 public:
  using Calls = std::span<const Call<Engine, cudaStream_t>>;
  class Task;

  /// The handle's device is the current one.
  Engine(CommInfo info, std::shared_ptr<ControlPlane> plane, const std::shared_ptr<CommHandle>& handle,
         const CommConfig& config)
      : config_{config},
        scratch_{allocate(2, handle->device())},
        comm_{std::make_shared<MonitoredComm>(std::move(info), std::move(plane), handle, scratch_.get())} {
    FirstCallDeadlockDetector::note_thread();
    MonitoredComm::start(comm_);
  }
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  TUTTI_INLINE ~Engine();

  TUTTI_INLINE static std::unique_ptr<Engine> connect(const JobConfig& job, const Options& options,
                                                      const Site& site);
  TUTTI_INLINE static std::unique_ptr<Engine> borrow(ncclComm_t comm, bool checked, const Options& options,
                                                     const Site& site);
  TUTTI_INLINE std::unique_ptr<Engine> split(const CommInfo* child, int color, const Options& options,
                                             const Site& site);
  TUTTI_INLINE std::unique_ptr<Engine> shrink(const Site& site);
  TUTTI_INLINE void leave() noexcept;

  [[nodiscard]] const CommInfo& info() const { return comm_->info; }
  [[nodiscard]] int device() const { return comm_->device(); }
  [[nodiscard]] ncclComm_t native_handle() const { return comm_->handle->expose(); }
  [[nodiscard]] StreamId stream_id(cudaStream_t stream) const { return identify_stream(stream, device()); }
  [[nodiscard]] const CommControlPlane& control() const { return comm_->control; }

  /// On a thread that has chosen none, the one that all of the process's communicators use.
  static int current_device() {
    const MonitoredComm::List all = has_context() ? MonitoredComm::List{} : MonitoredComm::all();
    const bool on_one = !all.empty() && MonitoredComm::all(all[0]->device()).size() == all.size();
    return on_one ? all[0]->device() : nccl::current_device();
  }

  static int device_count() { return count_devices(); }

  TUTTI_FORCE_INLINE void inspect(const Op& op) const {
    if (!has_device || config_.checks || needs_float8_reductions(op)) [[unlikely]]
      inspect_with_cuda(op);
  }

  void run(const Op& op, cudaStream_t stream) {
    if (!is_one_nccl_call(op, stream)) {
      const Call<Engine, cudaStream_t> call{this, stream, op};
      return run_all({&call, 1});
    }
    run_by(op, stream, [&] { enqueue_alone(op, stream, comm_->lock(op)); });
  }

  /// The same as `run`, unless the call is traced or would have to wait before its launch. See LockingEngine.
  TUTTI_FORCE_INLINE bool try_run(const Op& op, cudaStream_t stream, const std::atomic<bool>& busy) {
    const CommHandle::Lock lock = comm_->handle->try_lock(CommHandle::LockHolder::try_run);
    if (!lock || busy || comm_->failure_state.has_failed() || config_.checks || trace_ ||
        !is_one_nccl_call(op, stream) || must_make_room(op)) [[unlikely]]
      return false;
    const NvtxRange range{names_.of(op.kind)};
    log_alone(op, stream);
    enqueue_alone(op, stream, lock);
    return true;
  }

  [[nodiscard]] bool is_running() const { return comm_->handle->holder() == CommHandle::LockHolder::try_run; }

  /// Logs and traces `op` as `run` does, but leaves it to `launch` to enqueue it, and then to call
  /// `note_own_work`.
  template <std::invocable Launcher>
  void run_by(const Op& op, cudaStream_t stream, Launcher launch) {
    const Trace::Span span{trace_.get(), op, info().size};
    const NvtxRange range{names_.of(op.kind)};
    if (must_make_room(op)) make_room(is_transfer(op.kind) ? 0 : 1, is_transfer(op.kind) ? 1 : 0, op);
    log_alone(op, stream);
    if (config_.checks && comm_->checker) compare_before_launch(op);
    launch();
  }

  /// None for a call on the side stream: an asynchronous launch knows the stream that it was made on.
  [[nodiscard]] PooledBuffers pooled_buffers(const Op& op, cudaStream_t stream) const {
    const bool is_own = stream == side_stream_.get();
    return {is_own ? Region{} : op.in, is_own ? Region{} : op.out, stream, device(), comm_->graph_blocks};
  }

  /// Has `enqueue` enqueue work on the buffers, any of which may be pooled.
  template <std::invocable Enqueue>
  void with_pooled_buffers(const KernelContext<cudaStream_t>& context, Enqueue enqueue) {
    const auto pooled = [&](const Region& buffer) {
      return PooledBuffers{buffer, {}, context.stream, device(), comm_->graph_blocks};
    };
    for (const Region& buffer : context.buffers) pooled(buffer).check(info(), context.what, context.site);
    enqueue();
    for (const Region& buffer : context.buffers) pooled(buffer).record(context.stream);
  }

  template <RowKernel Kernel>
  void run_kernel(const Kernel& kernel, const KernelContext<cudaStream_t>& context) {
    static_assert(
        requires { sizeof(RowKernelLauncher<Kernel>); },
        "tutti: on Nccl this call launches a kernel; include <tutti/nccl.cuh>, and compile with nvcc");
    const DeviceScope scope{device()};
    const MonitoredComm::TimedCudaCall timed{*comm_};  // a launch blocks while the device's queue is full
    with_pooled_buffers(context, [&] { RowKernelLauncher<Kernel>::launch(kernel, context.stream); });
    note_own_work(context.stream);
  }

  void expect_kernels_allowed(std::string_view what, const Site& site) const {
    expect_no_raw_group(what, site);
  }
  TUTTI_INLINE KernelAssertion make_assertion(AssertionSource source);

  /// Lets `synchronize` wait for what tutti itself has put on `stream`. The device is the current one.
  void note_own_work(cudaStream_t stream) {
    if (stream != cudaStreamLegacy && (stream != side_stream_.get() || is_capturing(stream)))
      own_work_.record(stream);
  }

  TUTTI_INLINE static void run_all(Calls calls);
  TUTTI_INLINE void run_on_host(const Op& op);

  TUTTI_INLINE void copy(const Copy& copy, cudaStream_t stream, std::string_view what, const Site& site);

  TUTTI_INLINE void finish(cudaStream_t stream, std::string_view what, const Site& site);
  TUTTI_INLINE void synchronize(const Site& site);

  TUTTI_FORCE_INLINE void check(std::string_view what, const Site& site) const {
    comm_->failure_state.check(what, site);
  }
  TUTTI_INLINE void look_for_failure();
  void await_abort() { comm_->await_abort(); }
  TUTTI_INLINE void fail(const Failure& failure);
  void decline_shrink() { election_.decline_shrink(); }

  static Allocation allocate(std::size_t bytes, int device) { return allocate_on_device(bytes, device); }
  TUTTI_INLINE Allocation allocate_symmetric(std::size_t bytes, const Site& site);
  /// Registers the input of `op` for as long as the result lives.
  TUTTI_INLINE std::shared_ptr<void> register_buffer(const Op& op);

 private:
  class Launch;

  /// From half full, the log is compared this often, so that it seldom fills up and blocks the host.
  static constexpr std::uint64_t launches_between_comparisons = 256;
  /// Whether this thread has made a call. NCCL returns to its caller's device after each, which on a new
  /// thread would be device 0.
  static constinit inline thread_local bool has_device = false;

  TUTTI_FORCE_INLINE static bool needs_float8_reductions(const Op& op) {
    return reduces(op.kind) && is_float8(op.dtype);
  }

  [[gnu::noinline]] void inspect_with_cuda(Op op) const {
    if (!has_device) {
      const DeviceScope scope{device()};
      has_device = true;
      FirstCallDeadlockDetector::note_thread();
    }
    if (needs_float8_reductions(op)) expect_float8_reductions(info(), op, device());
    if (config_.checks) {
      expect_on_device(info(), op, op.in, "input", device());
      expect_on_device(info(), op, op.out, "output", device());
    }
  }

  TUTTI_INLINE static std::unique_ptr<Engine> create(CommInfo info,
                                                     const std::shared_ptr<ControlPlane>& plane, int device,
                                                     const CommConfig& config, const ncclUniqueId& id,
                                                     const Site& site);
  TUTTI_INLINE void map_logs(MonitoredComm& waiter, std::string_view what, const Site& site);
  [[nodiscard]] TUTTI_INLINE bool defers_destroy() const;
  TUTTI_INLINE void align_windows(const Site& site);
  TUTTI_INLINE void await_stream(cudaStream_t stream, std::string_view what, const Site& site);
  TUTTI_INLINE void verify_all_launches(std::string_view what, const Site& site);
  TUTTI_INLINE std::function<bool()> begin_drain(std::string_view what, const Site& site);
  TUTTI_INLINE void make_room(std::size_t collectives, std::size_t transfers, const Op& op);

  /// Returns the launch's number.
  [[gnu::always_inline]] std::uint64_t begin_launch() {
    const std::uint64_t launch = comm_->launches.made.load(std::memory_order_relaxed) + 1;
    comm_->launches.made.store(launch, std::memory_order_release);
    return launch;
  }

  [[gnu::always_inline]] void note_use_of(cudaStream_t stream) {
    if (stream != cudaStreamLegacy && stream != side_stream_.get())
      comm_->launches.any_on_users_stream.store(true, std::memory_order_relaxed);
  }

  [[gnu::always_inline]] void note_enqueued(const Op& op, cudaStream_t stream) {
    LaunchCounters& launches = comm_->launches;
    // NCCL drops a collective with no elements.
    if (stream == cudaStreamLegacy &&
        (op.in.bytes != 0 || op.out.bytes != 0 || op.kind == Kind::barrier || is_transfer(op.kind)))
      launches.last_on_default_stream.store(launches.made.load(std::memory_order_relaxed),
                                            std::memory_order_release);
  }

  [[gnu::always_inline]] bool is_one_nccl_call(const Op& op, cudaStream_t stream) {
    return !StagingBuffer::is_needed_for(op) && op.kind != Kind::all_to_all && info().size != 1 &&
           raw_group.depth == 0 && !PooledBuffers::may_apply_to(op, stream) && !comm_->connector.lacks(op) &&
           !could_write_to_failed_peer();
  }

  /// NCCL's kernels write straight into a peer's registered memory, which that peer reuses once its call has
  /// thrown. A rank that was stopped meanwhile can make its call before the peer's message reaches it.
  [[gnu::always_inline]] bool could_write_to_failed_peer() {
    return comm_->handle->registrations.has_had_any() && comm_->may_have_missed_failure();
  }

  /// Whether `make_room` has anything to do.
  [[gnu::always_inline]] bool must_make_room(const Op& op) {
    if (!comm_->checker) return false;
    const CallLog& log = comm_->checker->log;
    const std::size_t transfers = is_transfer(op.kind) ? 1 : 0;
    if (log.has_room(1 - transfers, transfers, 2)) [[likely]]
      return false;
    return is_comparison_due() || !log.has_room(1 - transfers, transfers);
  }

  [[nodiscard, gnu::always_inline]] bool is_comparison_due() const {
    return comm_->launches.made.load(std::memory_order_relaxed) % launches_between_comparisons == 0;
  }

  [[gnu::always_inline]] void enqueue_alone(const Op& op, cudaStream_t stream, const CommHandle::Lock& lock) {
    // The call's name is made only if it fails.
    if (const ncclResult_t result = enqueue(op, info(), lock->get(), stream); result != ncclSuccess)
        [[unlikely]]
      comm_->complete(result, name_of(op), Site{op.site});
    note_enqueued(op, stream);
  }

  /// Logs a launch of one call, for which the log has room.
  [[gnu::always_inline]] void log_alone(const Op& op, cudaStream_t stream) {
    MonitoredComm& comm = *comm_;
    const Signature signature{op, info().size};
    const std::uint64_t launch = begin_launch();
    note_use_of(stream);
    comm.last_calls.recorder.record(signature, op.site);
    if (!comm.checker) return;
    CallLog& log = comm.checker->log;
    if (is_transfer(op.kind)) {
      log.add_transfer(signature, launch, op.site);
      log.publish();
    } else {
      log.add_collective(signature, comm.handle->registrations.placement_of(op), launch, op.site);
      log.publish_collectives();
    }
  }

  /// Of two ranks that log and then compare, at least one sees the other's call.
  TUTTI_INLINE void compare_before_launch(const Op& op);

  void expect_no_raw_group(std::string_view what, const Site& site) const {
    if (raw_group.depth != 0) [[unlikely]]
      info().refuse(what, site,
                    {"this call copies, computes, waits or is asynchronous, so it cannot be between "
                     "ncclGroupStart and ncclGroupEnd; use a tutti::Group, or end NCCL's group first"});
  }

  CommConfig config_;
  Allocation scratch_;  // two bytes, for transfers whose data does not matter
  // Before the staging memory, so that it goes later: it times the wait for the device when memory is freed.
  std::shared_ptr<MonitoredComm> comm_;
  SurvivorElection election_{comm_->info, comm_->control};
  StagingBuffer staging_{device(), info().size};
  OwnedStream side_stream_ = make_stream(config_.stream_priority);
  Event fork_ = make_event();
  Event default_stream_reached_ = make_event();
  StreamEvents own_work_;
  std::unique_ptr<Trace> trace_ = Trace::open(info());
  NvtxRangeNames names_{info().name};
  std::vector<std::uint32_t> windows_;  // those that all ranks had after the last allocate_symmetric
  std::uint32_t windows_made_ = 0;
  std::atomic<bool> has_left_{false};
  int exceptions_ = std::uncaught_exceptions();
  OwningProcess process_;

  // The launch under way. They are members so that their storage serves the next.
  std::vector<Engine*> engines_;
  std::vector<Op> staged_;
  std::vector<CommHandle::Lock> locks_;
};

}  // namespace tutti::detail::nccl
