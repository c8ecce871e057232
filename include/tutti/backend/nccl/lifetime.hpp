#pragma once

#include <algorithm>
#include <cstdio>
#include <exception>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>

#include <tutti/backend/nccl/deferred_destroy.hpp>
#include <tutti/backend/nccl/launch.hpp>
#include <tutti/backend/nccl/peer_info.hpp>

// The creation and the teardown of communicators.
namespace tutti::detail::nccl {

TUTTI_INLINE void Engine::fail(const Failure& failure) {
  if (process_.is_current()) comm_->failure_state.fail(failure);
}

TUTTI_INLINE std::unique_ptr<Engine> Engine::connect(const JobConfig& job, const Options& options,
                                                     const Site& site) {
  CommConfig config = CommConfig{}.with(options);
  count_devices();
  expect_matching_library();
  PeerInfo own = describe_this_rank(config);
  const auto plane = std::make_shared<ControlPlane>(job.one_machine == true, own);
  const ncclUniqueId own_id = job.rank == 0 ? make_unique_id() : ncclUniqueId{};
  RendezvousResult rendezvous = run_rendezvous(job, own, bytes_of(own_id), site);
  plane->peers = std::move(rendezvous.peers);
  for (const PeerInfo& peer : plane->peers) config.merge(peer);

  const int device = choose_device(options, job, plane->peers, site);
  expect(cudaSetDevice(device), "select the CUDA device");
  return create(std::move(rendezvous.info), plane, device, config,
                ByteReader{rendezvous.root_payload}.take<ncclUniqueId>(), site);
}

/// It comes before NCCL's communicator is made, which no rank finishes before all have begun.
TUTTI_INLINE void Engine::map_logs(MonitoredComm& waiter, std::string_view what, const Site& site) {
  if (!comm_->checker) return;
  const Deadline deadline{waiter.info.timeout};
  waiter.await(what, site, [&] {
    check(what, site);
    const std::optional<int> missing = comm_->checker->map_logs();
    if (missing && deadline.passed())
      waiter.failure_state.fail(comm_->checker->describer.of_late_rank(*missing, what, waiter.info.timeout));
    return !missing;
  });
}

TUTTI_INLINE std::unique_ptr<Engine> Engine::create(CommInfo info, const std::shared_ptr<ControlPlane>& plane,
                                                    int device, const CommConfig& config,
                                                    const ncclUniqueId& id, const Site& site) {
  DeferredDestroys::instance().vote();
  const auto handle = std::make_shared<CommHandle>(device);
  auto engine = std::make_unique<Engine>(std::move(info), plane, handle, config);
  MonitoredComm& comm = *engine->comm_;
  engine->map_logs(comm, "init", site);
  const auto creation = handle->create(comm.info.size, id, comm.info.rank, config.to_nccl());
  try {
    comm.complete(*creation, "init", site);
  } catch (const PeerError&) {
    // The peer may have failed after it was made. Others hold it then, and this rank must shrink it with
    // them.
    creation->await(Deadline{Milliseconds{500}});
    if (creation->result() != ncclSuccess) throw;
  }
  return engine;
}

TUTTI_INLINE std::unique_ptr<Engine> Engine::split(const CommInfo* child, int color, const Options& options,
                                                   const Site& site) {
  const DeviceScope scope{device()};
  const CommConfig config = config_.with(options);
  DeferredDestroys::instance().vote();
  const auto handle = std::make_shared<CommHandle>(device());
  std::unique_ptr<Engine> engine;
  try {
    if (child != nullptr) {
      engine = std::make_unique<Engine>(*child, control().plane(), handle, config);
      engine->map_logs(*comm_, "split", site);
    }
    const auto creation = comm_->handle->split(comm_->lock("split", site), handle,
                                               child != nullptr ? color : NCCL_SPLIT_NOCOLOR,
                                               child != nullptr ? child->rank : 0, config.to_nccl());
    comm_->complete(*creation, "split", site);
  } catch (const Error& error) {
    // The other ranks would wait in NCCL's split.
    const Failure failure = comm_->failure_state.has_failed() ? comm_->failure_state.failure()
                            : engine && engine->comm_->failure_state.has_failed()
                                ? engine->comm_->failure_state.failure()
                                : Failure{ErrorKind::backend, reason_of(error)};
    fail(failure);
    if (engine) engine->fail(failure);
    handle->abort(Deadline{Milliseconds{0}});
    throw;
  }
  return engine;
}

TUTTI_INLINE std::unique_ptr<Engine> Engine::shrink(const Site& site) {
  if (!control())
    info().refuse(
        "shrink", site,
        {"ranks that come from borrow_unchecked have no way to find each other; use tutti::borrow"});
  if (election_.has_declined()) info().raise(ErrorKind::peer, "shrink", site, {left_behind});
  const DeviceScope scope{device()};
  // Now, or they would fail later and take the new communicator with them.
  comm_->fail_device();
  for (constexpr std::size_t attempts = 8;;) {
    const Survivors survivors = election_.run();
    if (std::ranges::find(survivors.ranks, info().rank) == survivors.ranks.end())
      info().raise(ErrorKind::peer, "shrink", site, {left_behind});
    DeferredDestroys::instance().destroy_without_vote();
    try {
      return create(info().subset(survivors.ranks, ~survivors.attempt), control().plane(), device(), config_,
                    survivors.id, site);
    } catch (const PeerError&) {  // one of them has died since
      if (survivors.attempt >= attempts) throw;
    }
  }
}

/// Lets this rank's calls finish and be confirmed, since its peers need that, and then tells them that it has
/// gone.
TUTTI_INLINE void Engine::leave() noexcept {
  if (has_left_.exchange(true)) return;
  constexpr const char* what = "the destructor";
  if (trace_) trace_->flush();
  if (auto* const calls = Launch::deferred())
    std::erase_if(*calls, [this](const auto& call) { return call.engine == this; });
  const FailureState& failure_state = comm_->failure_state;
  const bool user_knows = failure_state.was_thrown() || std::uncaught_exceptions() > exceptions_;
  try {
    const DeviceScope scope{device()};
    const RelaxedCapture relaxed;
    // An exception may be why this rank's calls will never be matched.
    const Deadline deadline{std::uncaught_exceptions() > exceptions_ ? Milliseconds{500}
                                                                     : Milliseconds::max()};
    check(what, {});
    const std::function<bool()> is_drained =
        comm_->launches.may_be_unfinished() ? begin_drain(what, {}) : [] { return true; };
    bool finished = false;
    comm_->await(what, {}, [&] {
      return (finished = is_drained() && comm_->try_confirm(UINT64_MAX)) || deadline.passed();
    });
    if (!finished)
      fail(failures::lost(info(), info().rank, {" left with an exception, before its calls had finished"}));
    comm_->try_report_assertion();
  } catch (const std::exception& error) {  // it has failed, or CUDA has unloaded
    if (!comm_->has_confirmed(UINT64_MAX)) fail({ErrorKind::backend, error.what()});
  }
  // No call is left to throw it. The communicator on which it began reports it, and no other.
  if (!user_knows && failure_state.has_failed() && !failure_state.failure().is_inherited) {
    const ErrorKind kind = failure_state.failure().kind;
    const char* const message = failure_state.failure().message.c_str();
    if (kind == ErrorKind::mismatch) std::fprintf(stderr, "tutti::MismatchError: %s\n", message);
    if (kind == ErrorKind::argument) std::fprintf(stderr, "tutti::ArgumentError: %s\n", message);
  }
  comm_->leave();
  // After `exit` no destructor may follow, while stuck kernels hold up freeing and the network may hold data.
  if (!comm_->has_left_healthy()) {
    comm_->handle->abort(Deadline{std::chrono::seconds{1}});
  } else if (defers_destroy()) {
    DeferredDestroys::instance().add(comm_->handle, info(), control().plane());
  }
}

/// ncclCommDestroy can wait for peers, who may be waiting to hear that this rank left another communicator.
/// So it goes on in the background, where on one machine it invalidates no capture.
TUTTI_INLINE Engine::~Engine() {
  leave();
  if (comm_->has_left_healthy()) {
    defers_destroy() ? DeferredDestroys::instance().vote()
                     : comm_->handle->destroy(Deadline{Milliseconds{250}});
  }
  // While the MonitoredComm can time the wait for the device.
  comm_->graph_blocks.release_all();
  comm_->assertions.release();
  scratch_.reset();
}

/// Whether the handle is tutti's to destroy, and spans machines.
TUTTI_INLINE bool Engine::defers_destroy() const {
  for (int rank = 0; comm_->handle->owned() && rank < info().size; ++rank) {
    if (details_of(control().peer(rank)).nccl_host != details_of(control().peer(0)).nccl_host) return true;
  }
  return false;
}

}  // namespace tutti::detail::nccl
