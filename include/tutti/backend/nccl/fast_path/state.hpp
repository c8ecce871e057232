#pragma once

#include <algorithm>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <tutti/backend/nccl/fast_path/deferred_free.hpp>
#include <tutti/backend/nccl/fast_path/error_monitor.hpp>
#include <tutti/backend/nccl/fast_path/launcher.hpp>
#include <tutti/backend/nccl/fast_path/peer_memory.hpp>
#include <tutti/backend/nccl/fast_path/plan.hpp>
#include <tutti/comm/submit.hpp>

namespace tutti::detail::fast_path {

/// FastPathOptions with its defaults filled in. It must be equal on all ranks.
struct ResolvedOptions {
  std::size_t max_bytes;
  std::size_t two_shot_bytes;
  std::size_t any_topology;  ///< as wide as the others, since its bytes are sent

  friend bool operator==(const ResolvedOptions&, const ResolvedOptions&) = default;
};

/// What a FastPath owns. Its constructor and its destructor are collective.
template <Backend B>
class FastPathState {
 public:
  FastPathState(CommState<B>& comm, const ResolvedOptions& options, const void* kernel, std::uint32_t threads,
                const Site& site)
      : comm_{comm.shared_from_this()}, kernel_{kernel}, site_{site} {
    expect_same(options);
    disabled_reason_ = disabled_reason_for_size(info().size);
    if (!disabled_reason_.empty()) return;

    const nccl::DeviceScope scope{comm.engine().device()};
    const nccl::RelaxedCapture relaxed;
    launcher_.emplace(threads);
    const std::vector<GpuLocation> locations = gather(GpuLocation::of(comm.engine().device()));
    GpuTopology own = probe_topology(locations, kernel);
    const std::vector<GpuTopology> gpus = gather(own);
    disabled_reason_ = disabled_reason_for(gpus, options.any_topology != 0);
    if (!disabled_reason_.empty()) return;

    const KernelConfig config{static_cast<std::uint32_t>(info().size), channel_count(gpus), threads,
                              options.max_bytes, options.two_shot_bytes};
    key_ = text({"fast_path/", info().id, "/", comm.next_salt()});
    if (const auto& plane = comm.engine().control().plane()) plane->store().set(key_, "mapped");
    connect(locations, config, own);
    disabled_reason_ = disabled_reason_for(gather(own), options.any_topology != 0);
    if (!disabled_reason_.empty()) {
      disconnect();
      return;
    }
    config_ = config;
    monitor_.emplace(memory_->status(), comm.engine());
  }
  FastPathState(const FastPathState&) = delete;
  FastPathState& operator=(const FastPathState&) = delete;

  ~FastPathState() {
    if (!monitor_) return;
    const nccl::DeviceScope scope{comm_->engine().device()};
    try {
      if (std::uncaught_exceptions() == exceptions_) {
        disconnect();
        return;
      }
      drain_or_fail();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it has failed, or CUDA has unloaded
    }
    monitor_.reset();
    free_without_barrier(memory_, comm_->engine().device(), comm_->engine().control().plane(),
                         info().world_ranks, key_);
  }

  [[nodiscard]] CommState<B>& comm() const { return *comm_; }
  /// Why NCCL runs all calls; empty if it does not.
  [[nodiscard]] const std::string& disabled_reason() const { return disabled_reason_; }

  /// Launches the kernel for validated, independent `ops`, or returns false if they are for NCCL.
  bool try_run(std::span<const Op> ops, cudaStream_t stream) {
    if (!monitor_) return false;
    KernelArgs args{device_comm_, make_plan(ops, config_)};
    if (args.plan.algorithm == Algorithm::nccl) return false;
    run({kernel_}, args, ops, stream);
    return true;
  }

  /// The same with the epilogue inside the kernel at `address`.
  template <RowKernel Kernel>
  bool try_run(const WithEpilogue<Kernel, cudaStream_t>& call, const void* address) {
    if (!monitor_) return false;
    KernelArgs args{device_comm_,
                    make_plan_by_rows(call.op, static_cast<std::size_t>(call.kernel.rows), config_)};
    if (args.plan.algorithm == Algorithm::nccl) return false;
    comm_->engine().with_pooled_buffers(
        call.context, [&] { run({address, &call.kernel}, args, {&call.op, 1}, call.context.stream); });
    return true;
  }

  bool try_run(std::span<const Call<typename B::Engine, cudaStream_t>> calls, cudaStream_t stream) {
    if (calls.size() > max_tensors) return false;
    Op ops[max_tensors];
    std::ranges::transform(calls, ops, [](const auto& call) { return call.op; });
    return try_run(std::span{ops, calls.size()}, stream);
  }

 private:
  [[nodiscard]] const CommInfo& info() const { return comm_->info(); }

  void run(const KernelEntry& kernel, KernelArgs& args, std::span<const Op> ops, cudaStream_t stream) {
    const typename CommState<B>::CallGuard guard{*comm_, name_of(ops[0]), ops[0].site};
    Op whole = ops[0];
    whole.origin = origin_named<"FastPath">();
    for (const Op& op : ops.subspan(1)) whole.out.bytes = whole.in.bytes += op.in.bytes;
    auto& engine = comm_->engine();
    for (const Op& op : ops) engine.pooled_buffers(op, stream).check(engine.info(), name_of(op), op.site);
    // Ranks that replay graphs of equal calls in different orders then disagree.
    args.plan.digest += ++calls_;
    engine.run_by(whole, stream, [&] { launch(kernel, args, stream, whole); });
    for (const Op& op : ops) engine.pooled_buffers(op, stream).record(stream);
  }

  template <Transferable T>
  std::vector<T> gather(const T& value) {
    return gather_values(*comm_, value, origin_named<"FastPath">(), site_);
  }

  void expect_same(const ResolvedOptions& own) {
    const std::vector<ResolvedOptions> all = gather(own);
    const auto other =
        std::ranges::find_if(all, [&](const ResolvedOptions& options) { return options != all[0]; });
    if (other == all.end()) return;
    const auto line = [](std::ptrdiff_t rank, const ResolvedOptions& options) {
      return text({"\n  rank ", rank, ": max_bytes ", options.max_bytes, ", two_pass_bytes ",
                   options.two_shot_bytes, ", any_topology ", options.any_topology});
    };
    const std::string details = line(0, all[0]) + line(other - all.begin(), *other);
    comm_->fail_for_mismatch("FastPath", site_,
                             {failures::disagreement(info(), "a FastPath", details).message});
  }

  [[nodiscard]] GpuTopology probe_topology(std::span<const GpuLocation> locations, const void* kernel) const {
    const int device = comm_->engine().device();
    GpuTopology own;
    // This loads the kernel. At its first launch that could wait for a peer's, which waits for this one.
    cudaFuncAttributes attributes{};
    int count = 0;
    if (succeeded(cudaFuncGetAttributes(&attributes, kernel)) &&
        succeeded(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device))) {
      own.multiprocessors = static_cast<std::uint32_t>(count);
    }
    for (std::size_t rank = 0; rank < locations.size(); ++rank)
      own.paths[rank] = path_between(device, locations[to_size(info().rank)], locations[rank]);
    return own;
  }

  /// Allocates this rank's memory and maps the others'. What fails is marked in `own`.
  void connect(std::span<const GpuLocation> locations, const KernelConfig& config, GpuTopology& own) {
    const std::vector<MemoryHandle> handles = gather(memory_->allocate(config.memory_bytes()));
    device_comm_.rank = static_cast<std::uint32_t>(info().rank);
    device_comm_.ranks = config.ranks;
    device_comm_.staging_packs = config.staging_packs();
    const Milliseconds timeout = std::min<Milliseconds>(info().timeout, std::chrono::years{100});
    device_comm_.timeout_ns = static_cast<std::uint64_t>(std::chrono::nanoseconds{timeout}.count());
    if (handles[device_comm_.rank].address == 0) {
      own.multiprocessors = 0;
      return;
    }
    device_comm_.status = &memory_->status();
    for (std::size_t rank = 0; rank < locations.size(); ++rank) {
      device_comm_.memory[rank] = memory_->map(handles[rank], locations[device_comm_.rank], locations[rank]);
      if (device_comm_.memory[rank] == nullptr) own.paths[rank] = PathType::none;
    }
  }

  /// The call has taken its place in the order, so the peers would wait for a launch that CUDA refuses.
  void launch(const KernelEntry& kernel, KernelArgs& args, cudaStream_t stream, const Op& op) {
    const nccl::DeviceScope scope{comm_->engine().device()};
    try {
      launcher_->launch(kernel, args, stream, [&] { comm_->engine().note_own_work(stream); });
    } catch (const BackendError& error) {
      comm_->engine().fail({ErrorKind::backend, reason_of(error)});
      comm_->engine().check(name_of(op), op.site);
    }
  }

  /// A peer reads this rank's memory after this rank's kernel has ended, and CUDA wants mappings closed
  /// before the memory is freed. Hence the barrier.
  void disconnect() {
    comm_->engine().synchronize(site_);
    monitor_.reset();
    memory_->unmap();
    if (const auto& plane = comm_->engine().control().plane()) plane->store().erase(key_);
    run_on_host(*comm_, {.kind = Kind::barrier, .origin = origin_named<"FastPath">(), .site = site_});
    memory_->free();
  }

  /// Waits briefly for this rank's kernels, and not for the peers: an exception may be this rank's alone.
  void drain_or_fail() {
    const nccl::DetachedCall idle{[device = comm_->engine().device()] {
      cudaSetDevice(device);
      return cudaDeviceSynchronize();
    }};
    idle.await(Deadline{Milliseconds{500}});
    if (idle.done()) return;
    comm_->engine().fail(
        {ErrorKind::peer, text({info().who(info().rank), " left a FastPath on ", info().label(),
                                " with an exception, before its calls had finished"})});
  }

  std::shared_ptr<CommState<B>> comm_;
  const void* kernel_;
  Site site_;
  int exceptions_ = std::uncaught_exceptions();
  std::string disabled_reason_;
  KernelConfig config_;
  DeviceComm device_comm_{};
  std::uint32_t calls_ = 0;  // that the kernel runs
  std::shared_ptr<PeerMemory> memory_ = std::make_shared<PeerMemory>();
  std::string key_;  // in the control plane's store while this rank may use the others' memory
  std::optional<OrderedLauncher> launcher_;
  std::optional<ErrorMonitor> monitor_;  // set if the kernel is used
};

}  // namespace tutti::detail::fast_path
