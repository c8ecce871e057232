#pragma once

#include <exception>
#include <memory>
#include <mutex>
#include <numeric>
#include <string>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

#include <tutti/backend/nccl/monitored_comm.hpp>

// A communicator's watchdog thread, from its start to its stop. At every tick it polls NCCL, checks on the
// peers and times the call in progress.
namespace tutti::detail::nccl {

TUTTI_INLINE void MonitoredComm::start(const std::shared_ptr<MonitoredComm>& comm) {
  comm->control.open();
  comm->watchdog_.start([self = comm.get()] { self->watch(); });
  const std::lock_guard lock{registry().mutex};
  std::erase_if(registry().all, [](const auto& known) { return known.expired(); });
  registry().all.push_back(comm);
}

TUTTI_INLINE void MonitoredComm::watch() {
  for (Clock::time_point next = Clock::now() + tick; !failure_state.has_failed();) {
    if (!watchdog_.sleep(next - Clock::now())) return;
    const bool at_tick = Clock::now() >= next;
    try {
      if (at_tick) look_for_failure();
      if (checker) checker->advance_rounds(at_tick);
    } catch (const std::exception& error) {
      failure_state.fail({ErrorKind::backend, text({"the watchdog failed: ", error.what()})});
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

TUTTI_INLINE void MonitoredComm::await_abort() {
  if (!failure_state.has_failed() || has_left_ || !handle->owned() || !launches.may_be_unfinished()) return;
  const Deadline deadline{tick + abort_delay + longest_abort};
  for (Backoff backoff; !handle->has_ended() && !has_awaited_abort_ && !deadline.passed();) backoff.pause();
  if (can_interrupt && handle->registrations.has_had_any() && checker && !has_awaited_abort_)
    await_peers_kernels();
  has_awaited_abort_ = true;
}

/// A rank that does not answer is dead or stopped. Its device runs on without it, and it launches no more.
TUTTI_INLINE void MonitoredComm::await_peers_kernels() const {
  const Deadline deadline{info.timeout};
  Backoff backoff{tick};
  for (int rank = 0; rank < info.size && !deadline.passed();) {
    const Reply reply = control.call_once(rank, Topic::has_stopped_kernels);
    if (!reply.answered() || ByteReader{reply.bytes}.take<bool>()) {
      ++rank;
    } else {
      backoff.pause();
    }
  }
}

TUTTI_INLINE void MonitoredComm::look_for_failure() {
  const Clock::duration now = coarse_now();
  if (handle->registrations.has_had_any() && checker && is_out_of_date()) control.handle_earlier_requests();
  up_to_date_at_ = now;
  if (handle->can_poll_in_background()) poll_nccl();
  if (peer_monitor_ && !failure_state.has_failed()) peer_monitor_->tick();
  if (deadlock_detector_ && !failure_state.has_failed()) look_for_crossed_launches();
  try_report_assertion();

  // A launch blocks in NCCL while it connects, or while the device's queue is full.
  const std::uint64_t ended = timed_calls_ended_;
  const bool in_call = timed_calls_begun_ != ended || !handle->try_lock();
  const std::uint64_t progress = launches.made + ended;
  if (!in_call || std::exchange(progress_, progress) != progress) in_call_since_ = WaitClock::now();
  if (!has_outlasted_timeout(WaitClock::now() - in_call_since_)) return;
  fail_for_stall();
  for (const auto& other : all(device())) {
    if (other->launches.may_be_unfinished()) other->fail_for_stall();
  }
}

TUTTI_INLINE void MonitoredComm::look_for_crossed_launches() {
  if (!deadlock_detector_->tick(!handle->try_lock() || !connector.is_ready(), launches.made)) return;
  for (const auto& other : all()) {
    if (other.get() == this || !other->deadlock_detector_) continue;
    if (const auto failure = deadlock_detector_->find_cycle_with(*other->deadlock_detector_))
      return failure_state.fail(*failure);
  }
}

TUTTI_INLINE void MonitoredComm::poll_nccl() {
  ncclResult_t state = ncclSuccess;
  if (const CommHandle::Lock lock = handle->try_lock();
      lock && handle->get() != nullptr && !failure_state.has_failed())
    ncclCommGetAsyncError(handle->get(), &state);
  if (state != ncclSuccess && state != ncclInProgress) fail_for(state, "while it ran earlier calls");
}

TUTTI_INLINE void MonitoredComm::fail_for(ncclResult_t result, std::string_view during) {
  const std::string explanation = explain(result);
  for (const Deadline grace{2 * tick}; result != ncclInvalidArgument && control;) {
    const bool last_round = grace.passed();
    for (int rank = 0; rank < info.size && !failure_state.has_failed(); ++rank) {
      if (control.call_once(rank, Topic::collective_count).status == Reply::Status::gone)
        failure_state.fail(failures::lost(info, rank, {" died or left: ", explanation}));
    }
    if (last_round || failure_state.has_failed()) break;
    std::this_thread::sleep_for(tick);
  }
  failure_state.fail({ErrorKind::backend, text({"NCCL failed ", during, ": ", explanation})});
}

TUTTI_INLINE void MonitoredComm::fail_for_stall() {
  if (failure_state.has_failed()) return;
  std::vector<int> ranks(to_size(info.size));
  std::iota(ranks.begin(), ranks.end(), 0);
  failure_state.fail(
      {ErrorKind::timeout, text({"calls on ", info.label(), " did not finish within ", to_text(info.timeout),
                                 control ? last_calls.of(ranks) : last_calls.own()})});
}

TUTTI_INLINE void MonitoredComm::leave() {
  watchdog_.stop();
  if (failure_state.has_failed()) {
    fail_device();
    if (peer_monitor_) failure_state.pass_on_to(last_calls.predecessor_of(info.rank));
    if (peer_monitor_ && launches.may_be_unfinished())
      std::this_thread::sleep_until(failure_state.failed_at() + abort_delay);
  } else if (peer_monitor_) {
    peer_monitor_->announce_leave();
  }
  has_left_ = !failure_state.has_failed();
  stop();
  failure_state.fail_locally({ErrorKind::peer, failures::left_at_exit});
}

TUTTI_INLINE void MonitoredComm::stop() {
  control.close();
  watchdog_.stop();
  connector.cancel();
}

}  // namespace tutti::detail::nccl
