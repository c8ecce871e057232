#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include <tutti/backend/nccl/engine.hpp>

// The calls that block the host. Each waits for the device, then for the other ranks' confirmation.
namespace tutti::detail::nccl {

TUTTI_INLINE CommHandle::Lock MonitoredComm::lock(std::string_view what, const Site& site) {
  CommHandle::Lock lock;
  await(what, site, [&] { return (lock = handle->try_lock()) != nullptr; });
  return lock;
}

TUTTI_INLINE void MonitoredComm::complete(ncclResult_t result, std::string_view what, const Site& site) {
  if (result == ncclSuccess) return;
  await(what, site, [&] {
    if (result == ncclInProgress && !failure_state.has_failed())
      ncclCommGetAsyncError(handle->get(), &result);
    return result != ncclInProgress;
  });
  if (result != ncclSuccess) fail_for(result, text({"in ", what}));
  failure_state.check(what, site);
}

TUTTI_INLINE void MonitoredComm::complete(const DetachedCall& call, std::string_view what, const Site& site) {
  await(what, site, [&] { return call.done(); });
  complete(static_cast<ncclResult_t>(call.result()), what, site);
}

TUTTI_INLINE void MonitoredComm::catch_up_with_peers(std::string_view what, const Site& site) {
  if (!checker->maps_logs()) {
    control.handle_earlier_requests();
    return failure_state.check(what, site);
  }
  const Deadline message{ControlPlane::request_timeout};
  await(what, site, [&] { return message.passed(); });
  checker->fail_for_lost(checker->find_failed_rank().value_or(info.rank));
  failure_state.check(what, site);
}

TUTTI_INLINE bool MonitoredComm::try_confirm(std::uint64_t launch) {
  if (has_confirmed(launch)) return true;
  checker->compare_urgently();
  return checker->has_confirmed(launch);
}

TUTTI_INLINE bool MonitoredComm::has_confirmed(std::uint64_t launch) {
  return !checker || checker->has_confirmed(launch);
}

TUTTI_INLINE bool MonitoredComm::advance_connectors() {
  bool connecting = false;
  for (const auto& other : P2pConnector::any_has_work() ? all() : List{}) {
    const ncclResult_t result = other->failure_state.has_failed() ? ncclSuccess : other->connector.advance();
    connecting = connecting || result == ncclInProgress;
    if (result != ncclSuccess && result != ncclInProgress) other->fail_for(result, "to connect two ranks");
  }
  return connecting;
}

TUTTI_INLINE void Engine::await_stream(cudaStream_t stream, std::string_view what, const Site& site) {
  comm_->await(what, site, [&] { return comm_->has_finished(cudaStreamQuery(stream), what, site); });
}

TUTTI_INLINE void Engine::finish(cudaStream_t stream, std::string_view what, const Site& site) try {
  if (!process_.is_current()) info().refuse(what, site, {in_forked_child});
  expect_no_raw_group(what, site);
  const DeviceScope scope{device()};
  const RelaxedCapture relaxed;
  const auto last_launch_of = [stream](const MonitoredComm& comm) {
    return stream == cudaStreamLegacy ? comm.launches.last_on_default_stream.load() : 0;
  };
  const std::uint64_t own = last_launch_of(*comm_);
  const MonitoredComm::List of_device = MonitoredComm::all(device());
  std::vector<std::uint64_t> finished;
  for (const auto& other : of_device) finished.push_back(last_launch_of(*other));

  await_stream(stream, what, site);
  comm_->await_confirmation(own, what, site);
  comm_->verify_device(what, site);
  for (std::size_t index = 0; const auto& other : of_device) {
    const std::uint64_t launch = finished[index++];
    if (!other->failure_state.has_failed() && other->has_confirmed(launch))
      other->launches.verify_through(launch);
  }
} catch (const Error&) {
  if (process_.is_current()) await_abort();
  throw;
}

TUTTI_INLINE void Engine::synchronize(const Site& site) {
  constexpr const char* what = "synchronize";
  check(what, site);
  expect_no_raw_group(what, site);
  const DeviceScope scope{device()};
  const RelaxedCapture relaxed;
  comm_->await(what, site, begin_drain(what, site));
  verify_all_launches(what, site);
  comm_->graph_blocks.release_unused();
}

/// They have finished.
TUTTI_INLINE void Engine::verify_all_launches(std::string_view what, const Site& site) {
  const std::uint64_t launch = comm_->launches.made;
  comm_->await_confirmation(launch, what, site);
  comm_->verify_device(what, site);
  comm_->launches.verify_through(launch);
}

/// Returns a predicate for whether all calls so far have finished, and the work on the default stream. A
/// user's stream may have been destroyed since, an event for each call would cost more than the call, and
/// waiting for the whole device would spoil another thread's capture. NCCL runs a communicator's launches in
/// order, though, so one more on the side stream, in which this rank sends to itself, ends after all others.
TUTTI_INLINE std::function<bool()> Engine::begin_drain(std::string_view what, const Site& site) {
  MonitoredComm& comm = *comm_;
  if (is_capturing(side_stream_.get()))
    info().refuse(what, site,
                  {"an asynchronous call of this communicator is being captured; end the capture first"});

  const bool can_use_default = can_use_default_stream();
  const bool default_is_busy =
      can_use_default && !comm.has_finished(cudaStreamQuery(cudaStreamLegacy), what, site);
  if (default_is_busy)
    expect(cudaEventRecord(default_stream_reached_.get(), cudaStreamLegacy), "record an event");

  const bool is_elsewhere = comm.launches.any_on_users_stream || !can_use_default;
  if (is_elsewhere &&
      env_string("NCCL_GRAPH_MIXING_SUPPORT") == "0") {  // no launch may then follow a running graph
    const auto waiter = std::make_shared<DetachedCall>([device = device()] {
      cudaSetDevice(device);
      return cudaDeviceSynchronize();
    });
    return [=, &comm] {
      return waiter->done() && comm.has_finished(static_cast<cudaError_t>(waiter->result()), what, site);
    };
  }
  if (is_elsewhere) {
    const CommHandle::Lock lock = comm.lock(what, site);
    comm.complete(send_recv_byte(lock->get(), info().rank, scratch_.get(), side_stream_.get()), what, site);
  }
  return [=, this, &comm] {
    return comm.has_finished(cudaStreamQuery(side_stream_.get()), what, site) &&
           (!default_is_busy ||
            comm.has_finished(cudaEventQuery(default_stream_reached_.get()), what, site)) &&
           comm.has_finished(own_work_.query(), what, site);
  };
}

/// It runs on the side stream, or threads that use different communicators would queue behind each other.
TUTTI_INLINE void Engine::run_on_host(const Op& op) {
  const char* what = name_of(op);
  expect_no_raw_group(what, op.site);
  if (needs_float8_reductions(op)) expect_float8_reductions(info(), op, device());
  const DeviceScope scope{device()};
  const RelaxedCapture relaxed;
  cudaStream_t stream = side_stream_.get();
  comm_->await(what, op.site, [&] {
    return !can_use_default_stream() || comm_->has_finished(cudaStreamQuery(cudaStreamLegacy), what, op.site);
  });
  comm_->verify_device(what, op.site);

  Op staged = op;
  if (op.kind != Kind::barrier) {
    staging_.begin_launch();
    staged.in = staging_.lease(op.in.bytes, stream);
    staged.out = staging_.lease(op.out.bytes, stream);
    // Copies of pageable memory wait for the stream with no deadline, so each comes after a wait that has
    // one.
    await_stream(stream, what, op.site);
    enqueue_copy({staged.in.data, op.in.data, op.in.bytes}, stream);
    if (op.in.bytes == 0) staged.in = {};
  }
  run(staged, stream);
  await_stream(stream, what, op.site);
  verify_all_launches(what, op.site);
  enqueue_copy({op.out.data, staged.out.data, op.out.bytes}, stream);
  await_stream(stream, what, op.site);
}

TUTTI_INLINE void Engine::look_for_failure() {
  if (!comm_->handle->can_poll_in_background() && !has_left_) comm_->poll_nccl();
  comm_->compare_device_briefly();
}

}  // namespace tutti::detail::nccl
