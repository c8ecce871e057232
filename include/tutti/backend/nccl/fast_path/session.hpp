#pragma once

#include <algorithm>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <tutti/backend/nccl/fast_path/choice.hpp>
#include <tutti/backend/nccl/fast_path/memory.hpp>
#include <tutti/backend/nccl/fast_path/monitor.hpp>
#include <tutti/backend/nccl/fast_path/queue.hpp>
#include <tutti/backend/nccl/fast_path/release.hpp>
#include <tutti/comm/submit.hpp>

namespace tutti::detail::fast_path {

/// What every rank must ask for alike.
struct Terms {
  std::size_t max_bytes;
  std::size_t two_pass_bytes;
  std::size_t any_topology;

  friend bool operator==(const Terms&, const Terms&) = default;
};

/// One rank's end of a fast path, from the ranks' agreement to their parting, which are both collective.
template <Backend B>
class Session {
 public:
  Session(CommState<B>& comm, const Terms& terms, const void* kernel, std::uint32_t threads, const Site& site)
      : comm_{comm.shared_from_this()}, site_{site} {
    expect_same(terms);
    objection_ = objection_to_size(info().size);
    if (!objection_.empty()) return;

    const nccl::DeviceScope scope{comm.engine().device()};
    const nccl::RelaxedCapture relaxed;
    queue_.emplace(kernel, threads);
    const std::vector<Place> places = gather(Place::of(comm.engine().device()));
    Survey own = survey(places, kernel);
    const std::vector<Survey> surveys = gather(own);
    objection_ = objection_to(surveys, terms.any_topology != 0);
    if (!objection_.empty()) return;

    const Limits limits{static_cast<std::uint32_t>(info().size), lanes_for(surveys), threads, terms.max_bytes,
                        terms.two_pass_bytes};
    key_ = text({"fast_path/", info().id, "/", comm.next_salt()});
    if (const auto& plane = comm.engine().channel().plane()) plane->store().set(key_, "mapped");
    connect(places, limits, own);
    objection_ = objection_to(gather(own), terms.any_topology != 0);
    if (!objection_.empty()) {
      part();
      return;
    }
    limits_ = limits;
    monitor_.emplace(memory_->notices(), comm.engine());
  }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;

  ~Session() {
    if (!monitor_) return;
    const nccl::DeviceScope scope{comm_->engine().device()};
    try {
      if (std::uncaught_exceptions() == exceptions_) {
        part();
        return;
      }
      walk_out();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it has failed, or CUDA has unloaded
    }
    monitor_.reset();
    release_alone(memory_, comm_->engine().device(), comm_->engine().channel().plane(), info().world_ranks,
                  key_);
  }

  [[nodiscard]] CommState<B>& comm() const { return *comm_; }
  /// Why NCCL runs all calls; empty if it does not.
  [[nodiscard]] const std::string& objection() const { return objection_; }

  /// Throws for bad arguments. Then launches the kernel, or returns false if `ops` are for NCCL.
  bool try_run(std::span<Op> ops, cudaStream_t stream) {
    if (!monitor_ || ops.empty()) return false;
    auto& engine = comm_->engine();
    engine.check(name_of(ops[0]), ops[0].site);
    for (Op& op : ops) {
      Validation{op, info()}.run();
      engine.inspect(op);
    }
    Job job{wiring_, choose(ops, limits_)};
    if (job.plan.algorithm == Algorithm::nccl) return false;

    const typename CommState<B>::CallGuard turn{*comm_, name_of(ops[0]), ops[0].site};
    Op whole = ops[0];
    whole.origin = origin_named<"FastPath">();
    for (const Op& op : ops.subspan(1)) whole.out.bytes = whole.in.bytes += op.in.bytes;
    engine.run_by(whole, stream, [&] { launch(job, stream, whole); });
    return true;
  }

 private:
  [[nodiscard]] const CommInfo& info() const { return comm_->info(); }

  template <Transferable T>
  std::vector<T> gather(const T& value) {
    return gather_values(*comm_, value, origin_named<"FastPath">(), site_);
  }

  void expect_same(const Terms& own) {
    const std::vector<Terms> all = gather(own);
    const auto other = std::ranges::find_if(all, [&](const Terms& terms) { return terms != all[0]; });
    if (other == all.end()) return;
    const auto line = [](std::ptrdiff_t rank, const Terms& terms) {
      return text({"\n  rank ", rank, ": max_bytes ", terms.max_bytes, ", two_pass_bytes ",
                   terms.two_pass_bytes, ", any_topology ", terms.any_topology});
    };
    comm_->engine().fail({ErrorKind::mismatch, text({"ranks disagree about a FastPath on ", info().label(),
                                                     line(0, all[0]), line(other - all.begin(), *other)})});
    comm_->engine().check("FastPath", site_);
  }

  [[nodiscard]] Survey survey(std::span<const Place> places, const void* kernel) const {
    const int device = comm_->engine().device();
    Survey own;
    // This loads the kernel. At its first launch that could wait for a peer's, which waits for this one.
    cudaFuncAttributes attributes{};
    int count = 0;
    if (worked(cudaFuncGetAttributes(&attributes, kernel)) &&
        worked(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device))) {
      own.multiprocessors = static_cast<std::uint32_t>(count);
    }
    for (std::size_t rank = 0; rank < places.size(); ++rank)
      own.paths[rank] = path_between(device, places[to_size(info().rank)], places[rank]);
    return own;
  }

  /// Notes in `own` what did not work.
  void connect(std::span<const Place> places, const Limits& limits, Survey& own) {
    const std::vector<Offer> offers = gather(memory_->allocate(limits.memory_bytes()));
    wiring_.rank = static_cast<std::uint32_t>(info().rank);
    wiring_.ranks = limits.ranks;
    wiring_.slab_packs = limits.slab_packs();
    const Milliseconds patience = std::min<Milliseconds>(info().timeout, std::chrono::years{100});
    wiring_.patience_ns = static_cast<std::uint64_t>(std::chrono::nanoseconds{patience}.count());
    if (offers[wiring_.rank].address == 0) {
      own.multiprocessors = 0;
      return;
    }
    wiring_.notices = &memory_->notices();
    for (std::size_t rank = 0; rank < places.size(); ++rank) {
      wiring_.memory[rank] = memory_->map(offers[rank], places[wiring_.rank], places[rank]);
      if (wiring_.memory[rank] == nullptr) own.paths[rank] = Path::none;
    }
  }

  /// The call has taken its place in the order, so the peers would wait for a launch that CUDA refuses.
  void launch(Job& job, cudaStream_t stream, const Op& op) {
    const nccl::DeviceScope scope{comm_->engine().device()};
    try {
      queue_->launch(job, stream, [&] { comm_->engine().note_own_work(stream); });
    } catch (const BackendError& error) {
      const std::string_view message = error.what();
      comm_->engine().fail({ErrorKind::backend, std::string{message.substr(message.find(' ') + 1)}});
      comm_->engine().check(name_of(op), op.site);
    }
  }

  /// A peer reads this rank's memory after this rank's kernel has ended, and CUDA wants mappings closed
  /// before the memory is freed. Hence the barrier.
  void part() {
    comm_->engine().synchronize(site_);
    monitor_.reset();
    memory_->unmap();
    if (const auto& plane = comm_->engine().channel().plane()) plane->store().erase(key_);
    run_on_host(*comm_, {.kind = Kind::barrier, .origin = origin_named<"FastPath">(), .site = site_});
    memory_->free();
  }

  /// An exception may be this rank's alone, so it does not wait for the others.
  void walk_out() {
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
  Site site_;
  int exceptions_ = std::uncaught_exceptions();
  std::string objection_;
  Limits limits_;
  Wiring wiring_{};
  std::shared_ptr<SharedMemory> memory_ = std::make_shared<SharedMemory>();
  std::string key_;  // in the control plane's store while this rank may use the others' memory
  std::optional<Queue> queue_;
  std::optional<Monitor> monitor_;  // there if the kernel is used
};

}  // namespace tutti::detail::fast_path
