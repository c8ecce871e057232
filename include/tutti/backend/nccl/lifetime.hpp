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

// How communicators come to be, and how they end.
namespace tutti::detail::nccl {

inline std::unique_ptr<Engine> Engine::connect(const Options& options, const Site& site) {
  return connect(JobConfig{options, site}, options, site);
}

inline std::unique_ptr<Engine> Engine::connect(const JobConfig& job, const Options& options,
                                               const Site& site) {
  Settings settings = Settings{}.with(options);
  count_devices();
  expect_matching_library();
  PeerInfo own = describe_this_rank(settings);
  const auto plane = std::make_shared<ControlPlane>(job.one_machine == true, own);
  const ncclUniqueId own_id = job.rank == 0 ? make_unique_id() : ncclUniqueId{};
  RendezvousResult rendezvous = run_rendezvous(job, own, bytes_of(own_id), site);
  plane->peers = std::move(rendezvous.peers);
  for (const PeerInfo& peer : plane->peers) settings.merge(peer);

  const int device = choose_device(options, job, plane->peers, site);
  expect(cudaSetDevice(device), "select the CUDA device");
  return create(std::move(rendezvous.info), plane, device, settings,
                ByteReader{rendezvous.root_payload}.take<ncclUniqueId>(), site);
}

/// It comes before NCCL's communicator is made, which no rank finishes before all have begun.
inline void Engine::map_logs(Transport& waiter, std::string_view what, const Site& site) {
  if (!transport_->agreement) return;
  const Deadline deadline{waiter.info.timeout};
  waiter.await(what, site, [&] {
    check(what, site);
    const std::optional<int> missing = transport_->agreement->map_logs();
    if (missing && deadline.passed())
      waiter.health.fail(transport_->agreement->diagnosis.of_late_rank(*missing, what, waiter.info.timeout));
    return !missing;
  });
}

inline std::unique_ptr<Engine> Engine::create(CommInfo info, const std::shared_ptr<ControlPlane>& plane,
                                              int device, const Settings& settings, const ncclUniqueId& id,
                                              const Site& site) {
  DeferredDestroys::instance().vote();
  const auto handle = std::make_shared<Handle>(device);
  auto engine = std::make_unique<Engine>(std::move(info), plane, handle, settings);
  Transport& transport = *engine->transport_;
  engine->map_logs(transport, "init", site);
  const auto creation = handle->create(transport.info.size, id, transport.info.rank, settings.config());
  try {
    transport.complete(*creation, "init", site);
  } catch (const PeerError&) {
    // The peer may have failed after it was made. Others hold it then, and this rank must shrink it with
    // them.
    creation->await(Deadline{Milliseconds{500}});
    if (creation->result() != ncclSuccess) throw;
  }
  return engine;
}

inline std::unique_ptr<Engine> Engine::split(const CommInfo* child, int color, const Options& options,
                                             const Site& site) {
  const DeviceScope scope{device()};
  const Settings settings = settings_.with(options);
  DeferredDestroys::instance().vote();
  const auto handle = std::make_shared<Handle>(device());
  std::unique_ptr<Engine> engine;
  try {
    if (child != nullptr) {
      engine = std::make_unique<Engine>(*child, channel().plane(), handle, settings);
      engine->map_logs(*transport_, "split", site);
    }
    const auto creation = transport_->handle->split(transport_->lock("split", site), handle,
                                                    child != nullptr ? color : NCCL_SPLIT_NOCOLOR,
                                                    child != nullptr ? child->rank : 0, settings.config());
    transport_->complete(*creation, "split", site);
  } catch (const Error& error) {
    // The other ranks would wait in NCCL's split.
    const Failure failure = transport_->health.has_failed() ? transport_->health.failure()
                            : engine && engine->transport_->health.has_failed()
                                ? engine->transport_->health.failure()
                                : Failure{ErrorKind::backend, reason_of(error)};
    fail(failure);
    if (engine) engine->fail(failure);
    handle->abort(Deadline{Milliseconds{0}});
    throw;
  }
  return engine;
}

inline std::unique_ptr<Engine> Engine::shrink(const Site& site) {
  if (!channel())
    info().refuse(
        "shrink", site,
        {"ranks that come from borrow_unchecked have no way to find each other; use tutti::borrow"});
  if (election_.has_resigned()) info().raise(ErrorKind::peer, "shrink", site, {left_behind});
  const DeviceScope scope{device()};
  // Now, or they would fail later and take the new communicator with them.
  transport_->fail_device();
  for (constexpr std::size_t attempts = 8;;) {
    const Survivors survivors = election_.run();
    if (std::ranges::find(survivors.ranks, info().rank) == survivors.ranks.end())
      info().raise(ErrorKind::peer, "shrink", site, {left_behind});
    DeferredDestroys::instance().destroy_without_vote();
    try {
      return create(info().subset(survivors.ranks, ~survivors.attempt), channel().plane(), device(),
                    settings_, survivors.id, site);
    } catch (const PeerError&) {  // one of them has died since
      if (survivors.attempt >= attempts) throw;
    }
  }
}

/// Lets this rank's calls finish and be confirmed, since its peers need that, and then tells them that it has
/// gone.
inline void Engine::leave() noexcept {
  if (process_ != ::getpid() || has_left_.exchange(true)) return;
  constexpr const char* what = "the destructor";
  if (trace_) trace_->flush();
  if (auto* const calls = Launch::deferred())
    std::erase_if(*calls, [this](const auto& call) { return call.engine == this; });
  const Health& health = transport_->health;
  const bool user_knows = health.was_thrown() || std::uncaught_exceptions() > exceptions_;
  try {
    const DeviceScope scope{device()};
    const RelaxedCapture relaxed;
    // An exception may be why this rank's calls will never be matched.
    const Deadline patience{std::uncaught_exceptions() > exceptions_ ? Milliseconds{500}
                                                                     : Milliseconds::max()};
    check(what, {});
    const std::function<bool()> is_drained =
        transport_->launches.may_be_unfinished() ? begin_drain(what, {}) : [] { return true; };
    bool finished = false;
    transport_->await(what, {}, [&] {
      return (finished = is_drained() && transport_->try_confirm(UINT64_MAX)) || patience.passed();
    });
    if (!finished)
      fail({ErrorKind::peer, text({info().who(info().rank), " of ", info().label(),
                                   " left with an exception, before its calls had finished"})});
  } catch (const std::exception& error) {  // it has failed, or CUDA has unloaded
    if (!transport_->has_confirmed(UINT64_MAX)) fail({ErrorKind::backend, error.what()});
  }
  // No call is left to throw it. The communicator on which it began reports it, and no other.
  if (!user_knows && health.has_failed() && health.failure().kind == ErrorKind::mismatch &&
      !transport_->has_inherited_failure())
    std::fprintf(stderr, "tutti::MismatchError: %s\n", health.failure().message.c_str());
  transport_->leave();
  // After `exit` no destructor may follow, while stuck kernels hold up freeing and the network may hold data.
  if (!transport_->has_left_healthy()) {
    transport_->handle->abort(Deadline{std::chrono::seconds{1}});
  } else if (defers_destroy()) {
    DeferredDestroys::instance().add(transport_->handle, info(), channel().plane());
  }
}

/// ncclCommDestroy can wait for peers, who may be waiting to hear that this rank left another communicator.
/// So it goes on in the background, where on one machine it invalidates no capture.
inline Engine::~Engine() {
  leave();
  if (process_ == ::getpid() && transport_->has_left_healthy()) {
    defers_destroy() ? DeferredDestroys::instance().vote()
                     : transport_->handle->destroy(Deadline{Milliseconds{250}});
  }
  scratch_.reset();  // while the transport can time the wait for the device
}

/// Whether the handle is tutti's to destroy, and spans machines.
inline bool Engine::defers_destroy() const {
  for (int rank = 0; transport_->handle->owned() && rank < info().size; ++rank) {
    if (details_of(channel().peer(rank)).nccl_host != details_of(channel().peer(0)).nccl_host) return true;
  }
  return false;
}

}  // namespace tutti::detail::nccl
