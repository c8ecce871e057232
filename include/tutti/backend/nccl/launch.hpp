#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include <tutti/backend/nccl/engine.hpp>

// All that is enqueued other than by one call of NCCL's: groups, staged calls, first transfers and copies.
namespace tutti::detail::nccl {

/// Packs, logs, makes NCCL's calls in one group for each communicator, and unpacks.
class Engine::Launch {
 public:
  explicit Launch(Calls calls)
      : calls_{calls}, first_{*calls.front().engine}, engines_{first_.engines_}, staged_{first_.staged_} {
    engines_.clear();
    staged_.clear();
    // NCCL launches a group's communicators in series, so all ranks must take them in one order.
    for (const auto& call : calls) {
      if (std::ranges::find(engines_, call.engine) == engines_.end())
        engines_.insert(std::ranges::upper_bound(engines_, id_of(call.engine), {}, id_of), call.engine);
    }
  }

  void run() {
    const Op& lead = calls_.front().op;
    const Trace::Span span{first_.trace_.get(), lead, first_.info().size, calls_.size()};
    const NvtxRange range{first_.names_.of(lead.kind, calls_.size())};
    for (Engine* engine : engines_) {
      if (engine->could_write_to_failed_peer()) engine->comm_->catch_up_with_peers(name(), lead.site);
    }
    // These can fail for this rank alone, and then the calls must take no place in the order.
    for (Engine* engine : engines_) expect_within_limits(*engine);
    for (const auto& [engine, stream, op] : calls_)
      engine->pooled_buffers(op, stream).check(engine->info(), name_of(op), op.site);
    for (Engine* engine : engines_) engine->staging_.begin_launch();
    for (const auto& call : calls_) staged_.push_back(pack(call));
    try {
      for (Engine* engine : engines_) log(*engine);
      for (std::span<Engine* const> rest = engines_; !rest.empty();) {
        // A thread that drives several ranks of one communicator must launch them together.
        const auto count = static_cast<std::size_t>(std::ranges::count(rest, id_of(rest.front()), id_of));
        connect_and_launch(rest.first(count));
        rest = rest.subspan(count);
      }
      for (std::size_t index = 0; index < calls_.size(); ++index) unpack(calls_[index], staged_[index]);
      for (const auto& [engine, stream, op] : calls_) engine->pooled_buffers(op, stream).record(stream);
    } catch (const std::exception& error) {
      first_.locks_.clear();
      for (Engine* engine : engines_) fail_too(*engine, error);
      throw;
    }
  }

  /// The calls that this thread has made since it opened a group of NCCL's.
  [[gnu::visibility("default")]] static std::vector<Call<Engine, cudaStream_t>>*& deferred() {
    static constinit thread_local std::vector<Call<Engine, cudaStream_t>>* calls = nullptr;
    return calls;
  }

  /// An unchecked communicator's calls join that group, since its peers may make raw calls in theirs.
  static void run_in_raw_group(Calls calls) {
    std::vector<Call<Engine, cudaStream_t>> joining, later;
    for (const auto& call : calls) {
      const auto& [engine, stream, op] = call;
      const bool joins = !engine->control() && engine->info().size != 1;
      if (joins && op.kind != Kind::barrier && StagingBuffer::is_needed_for(op))
        engine->expect_no_raw_group(name_of(op), op.site);
      (joins ? joining : later).push_back(call);
    }
    if (!joining.empty()) Launch{joining}.run();
    if (deferred() == nullptr) deferred() = new std::vector<Call<Engine, cudaStream_t>>;
    deferred()->insert(deferred()->end(), later.begin(), later.end());
    raw_group.at_end = run_deferred;
  }

 private:
  enum class OpFilter { collectives, transfers, all };

  static std::uint64_t id_of(const Engine* engine) { return engine->info().id; }
  static bool is_in_alltoallv(const Op& op) {
    return is_transfer(op.kind) && op.origin == origin_named<"all_to_all_v">();
  }
  static bool ends_alltoallv(const Op& op, const CommInfo& info) {
    return is_in_alltoallv(op) && op.kind == Kind::recv && op.root == info.size - 1;
  }

  /// ncclGroupEnd cannot throw, so an error stays with the communicators.
  static ncclResult_t run_deferred(ncclResult_t result) {
    const std::unique_ptr<std::vector<Call<Engine, cudaStream_t>>> calls{std::exchange(deferred(), nullptr)};
    try {
      for (const auto& [engine, stream, op] : *calls) {
        const CommHandle::Lock lock = engine->comm_->lock(op);
        engine->comm_->complete(result, "ncclGroupEnd", op.site);
      }
      if (!calls->empty()) Launch{*calls}.run();
      return result;
    } catch (const std::exception& error) {
      for (const auto& call : *calls) fail_too(*call.engine, error);
      return ncclInvalidUsage;
    }
  }

  /// Its peers would wait for the rest of the launch.
  static void fail_too(Engine& engine, const std::exception& error) {
    engine.comm_->inherit_failures();
    engine.fail({ErrorKind::backend, error.what()});
  }

  /// One rank's collectives are copies: NCCL's average on one rank loses the end of the buffer.
  static bool is_copy(const Call<Engine, cudaStream_t>& call) {
    return call.engine->info().size == 1 && !is_transfer(call.op.kind) && call.op.kernel.scaling == nullptr;
  }

  static Op pack(const Call<Engine, cudaStream_t>& call) {
    if (is_copy(call) || !StagingBuffer::is_needed_for(call.op)) return call.op;
    const DeviceScope scope{call.engine->device()};
    return call.engine->staging_.pack(call.op, call.stream);
  }

  static void unpack(const Call<Engine, cudaStream_t>& call, const Op& staged) {
    Engine& engine = *call.engine;
    engine.note_enqueued(call.op, call.stream);
    if (engine.info().size != 1 && !StagingBuffer::is_needed_for(call.op)) return;
    const DeviceScope scope{engine.device()};
    if (is_copy(call)) {
      enqueue_copy({call.op.out.data, call.op.in.data, call.op.in.bytes}, call.stream);
    } else if (StagingBuffer::is_needed_for(call.op)) {
      engine.staging_.unpack(call.op, staged, call.stream);
    }
    if (engine.info().size == 1 || StagingBuffer::stages_output(call.op)) engine.note_own_work(call.stream);
  }

  template <std::predicate<const Op&> Chosen>
  [[nodiscard]] std::size_t count(const Engine& engine, Chosen chosen) const {
    return static_cast<std::size_t>(std::ranges::count_if(
        calls_, [&](const auto& call) { return call.engine == &engine && chosen(call.op); }));
  }

  [[nodiscard]] std::size_t count_transfers(const Engine& engine) const {
    return count(engine, [](const Op& op) { return is_transfer(op.kind); });
  }

  [[nodiscard]] std::size_t count_alltoallvs(const Engine& engine) const {
    return count(engine, [&](const Op& op) { return ends_alltoallv(op, engine.info()); });
  }

  /// A launch's transfers are logged as a whole.
  void expect_within_limits(const Engine& engine) const {
    const auto& checker = engine.comm_->checker;
    if (!checker || calls_.size() <= SharedLog::max_unconfirmed_collectives) return;
    if (count_transfers(engine) > checker->log.transfer_capacity() ||
        count_alltoallvs(engine) > SharedLog::max_unconfirmed_collectives) {
      engine.info().refuse(
          "a group", calls_.front().op.site,
          {"a group takes at most ", checker->log.transfer_capacity(), " sends and receives and ",
           SharedLog::max_unconfirmed_collectives, " calls of all_to_all_v on one communicator"});
    }
  }

  /// Logs the collectives and then the transfers, which is the order in which NCCL runs them.
  void log(Engine& engine) const {
    MonitoredComm& comm = *engine.comm_;
    CallLog* const log = comm.checker ? &comm.checker->log : nullptr;
    const std::uint64_t launch = engine.begin_launch();
    std::size_t collectives = count(engine, [](const Op& op) { return !is_transfer(op.kind); });
    for (const auto& [owner, stream, op] : calls_) {
      if (owner != &engine) continue;
      const Signature signature{op, engine.info().size};
      engine.note_use_of(stream);
      comm.last_calls.recorder.record(signature, op.site);
      if (log == nullptr || is_transfer(op.kind)) continue;
      if (!log->has_room(1, 0, 2)) engine.make_room(1, 0, op);
      log->add_collective(signature.followed(--collectives != 0), comm.handle->registrations.placement_of(op),
                          launch, op.site);
      log->publish();
    }
    if (log == nullptr) return;
    if (const std::size_t transfers = count_transfers(engine); transfers != 0) {
      if (const std::size_t alltoallvs = count_alltoallvs(engine); !log->has_room(alltoallvs, transfers, 2))
        engine.make_room(alltoallvs, transfers, calls_.front().op);
      for (const auto& [owner, stream, op] : calls_) {
        if (owner != &engine || !is_transfer(op.kind)) continue;
        const Signature signature{op, engine.info().size};
        if (op.root != engine.info().rank) log->add_transfer(signature, launch, op.site);
        if (ends_alltoallv(op, engine.info())) log->add_alltoallv(signature, launch, op.site);
      }
      log->publish();
    }
    if (engine.config_.checks) engine.compare_before_launch(calls_.front().op);
  }

  [[nodiscard]] const char* name() const {
    return calls_.size() == 1 ? name_of(calls_.front().op) : "a group";
  }

  /// `engines` are ranks of one communicator.
  void connect_and_launch(std::span<Engine* const> engines) {
    if (lacks_connection(engines, OpFilter::collectives)) connect(engines, OpFilter::collectives);
    if (!lacks_connection(engines, OpFilter::transfers)) return launch(engines, OpFilter::all);
    // NCCL would connect the transfers first, while a peer that does not group waits in the collectives.
    launch(engines, OpFilter::collectives);
    connect(engines, OpFilter::transfers);
    launch(engines, OpFilter::transfers);
  }

  static OpFilter filter_for(const Op& op) {
    return is_transfer(op.kind) ? OpFilter::transfers : OpFilter::collectives;
  }

  [[nodiscard]] bool lacks_connection(std::span<Engine* const> engines, OpFilter filter) const {
    return std::ranges::any_of(engines, [&](const Engine* engine) {
      return count(*engine, [&](const Op& op) {
               return filter_for(op) == filter && engine->comm_->connector.lacks(op);
             }) != 0;
    });
  }

  void connect(std::span<Engine* const> engines, OpFilter filter) const {
    for (Engine* engine : engines) {
      P2pConnector& connector = engine->comm_->connector;
      for (const auto& call : calls_) {
        if (call.engine != engine || filter_for(call.op) != filter) continue;
        // All ranks make an all_to_all_v with all, so NCCL's own handshake suits it, and connects what
        // follows.
        if (can_interrupt && is_in_alltoallv(call.op)) break;
        connector.want(call.op);
      }
      connector.begin(engines.size() == 1 && count_alltoallvs(*engine) == 0);
    }
    for (Engine* engine : engines) {
      engine->comm_->await(name(), calls_.front().op.site,
                           [&] { return engine->comm_->connector.is_ready(); });
    }
  }

  void launch(std::span<Engine* const> engines, OpFilter filter) {
    const Site& site = calls_.front().op.site;
    for (Engine* engine : engines) first_.locks_.push_back(engine->comm_->lock(calls_.front().op));
    // Transfers go last. NCCL makes some collectives of sends and receives, which must not match the user's.
    ncclResult_t result = pncclGroupStart();
    for (const OpFilter next : {OpFilter::collectives, OpFilter::transfers}) {
      for (std::size_t index = 0;
           index < calls_.size() && result == ncclSuccess && (filter == next || filter == OpFilter::all);
           ++index) {
        const auto& [engine, stream, op] = calls_[index];
        if (filter_for(op) != next || id_of(engine) != id_of(engines.front()) || is_copy(calls_[index]))
          continue;
        result = enqueue(staged_[index], engine->info(), engine->comm_->handle->get(), stream);
        if (result == ncclInProgress) result = ncclSuccess;
        if (is_in_alltoallv(op) || (op.kind == Kind::all_to_all && op.in.bytes != 0))
          engine->comm_->connector.assume_all_connected();
      }
    }
    const ncclResult_t ended = pncclGroupEnd();
    for (Engine* engine : engines)
      engine->comm_->complete(result == ncclSuccess ? ended : result, name(), site);
    first_.locks_.clear();
  }

  Calls calls_;
  Engine& first_;
  std::vector<Engine*>& engines_;
  std::vector<Op>& staged_;
};

TUTTI_INLINE void Engine::run_all(Calls calls) {
  raw_group.depth != 0 ? Launch::run_in_raw_group(calls) : Launch{calls}.run();
}

TUTTI_INLINE void Engine::compare_before_launch(const Op& op) {
  std::atomic_thread_fence(std::memory_order_seq_cst);
  comm_->compare_now(*comm_, name_of(op), op.site);
}

TUTTI_INLINE void Engine::copy(const Copy& copy, cudaStream_t stream, std::string_view what,
                               const Site& site) {
  expect_no_raw_group(what, site);
  const DeviceScope scope{device()};
  const MonitoredComm::TimedCudaCall timed{*comm_};  // a copy of pageable memory waits for the stream
  const PooledBuffers pooled{{const_cast<std::byte*>(copy.from), copy.width},
                             {copy.to, copy.width},
                             stream,
                             device(),
                             comm_->graph_blocks};
  pooled.check(info(), what, site);
  enqueue_copy(copy, stream);
  pooled.record(stream);
  note_own_work(stream);
}

TUTTI_INLINE KernelAssertion Engine::make_assertion(AssertionSource source) {
  const MonitoredComm::TimedCudaCall timed{*comm_};
  source.launch = comm_->launches.made;
  return {comm_->assertions.record_on(device(), allocate_mapped), source};
}

/// For a log that is half full.
TUTTI_INLINE void Engine::make_room(std::size_t collectives, std::size_t transfers, const Op& op) {
  const CallLog& log = comm_->checker->log;
  if (is_comparison_due()) comm_->try_confirm(UINT64_MAX);
  if (log.has_room(collectives, transfers)) return;
  // Each look at a slower peer's log costs that peer a cache miss in its next call.
  constexpr std::chrono::microseconds between_comparisons{50};
  Clock::time_point next = Clock::now() + between_comparisons;
  comm_->await(name_of(op), op.site, [&] {
    if (Clock::now() < next) return false;
    next = Clock::now() + between_comparisons;
    comm_->try_confirm(UINT64_MAX);
    return log.has_room(collectives, transfers);
  });
}

}  // namespace tutti::detail::nccl
