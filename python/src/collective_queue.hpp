#pragma once

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include <ATen/core/LegacyTypeDispatch.h>

#include "communicator.hpp"
#include "ctrl_c.hpp"
#include "threads.hpp"
#include "work.hpp"

namespace tutti_torch {

/// Runs a group's collectives one at a time, in the order in which they were made. A thread that waits for a
/// call that has not started **claims** it, and runs it when its turn comes. Workers run the others. A
/// future's callback may wait for a later call, so another worker starts when all are in callbacks.
class CollectiveQueue : public std::enable_shared_from_this<CollectiveQueue> {
 public:
  using Calls = std::function<void(Communicator&)>;

  class Collective final : public Work {
   public:
    Collective(std::shared_ptr<CollectiveQueue> queue, CallInfo call, Milliseconds timeout, Calls calls)
        : Work{queue->rank_, std::move(call)},
          queue_{std::move(queue)},
          timeout_{timeout},
          calls_{std::move(calls)} {}

    bool isCompleted() override {
      if (wait_for({})) return true;
      queue_->hurry();
      return false;
    }

    c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
      queue_->hurry();
      return Work::getFuture();
    }

   private:
    friend CollectiveQueue;

    void wait_until_completed(Milliseconds timeout) override {
      const ExitGuard exit_guard;
      if (timeout == kNoTimeout && queue_->claim(*this)) return queue_->run_claimed(*this);
      queue_->hurry();
      SignalPoll signals;
      const Clock::time_point start = Clock::now();
      while (!wait_for(timeout == kNoTimeout ? poll_period : std::min(timeout, poll_period))) {
        if (signals.poll()) queue_->abort(SignalPoll::abort_reason);
        signals.rethrow();
        if (timeout != kNoTimeout && Clock::now() - start >= timeout) throw_still_running(timeout);
      }
      if (ctrl_c_.was_pressed()) signals.poll();  // the worker may have seen it first, and failed the call
      signals.rethrow();
    }

    std::shared_ptr<CollectiveQueue> queue_;
    Milliseconds timeout_;
    Calls calls_;
    CtrlC ctrl_c_;
    bool is_taken_ = false;  // claimed or started; under the queue's mutex
  };

  explicit CollectiveQueue(std::shared_ptr<Communicator> comm)
      : rank_{comm->info().rank}, comm_{std::move(comm)} {}

  /// Runs the call on this thread.
  void run(const c10::intrusive_ptr<Collective>& call) {
    const ExitGuard exit_guard;
    {
      const std::lock_guard lock{mutex_};
      TORCH_CHECK(!is_closed_, closed_group);
      call->is_taken_ = true;
      queue_.push_back(call);
    }
    run_claimed(*call);
  }

  /// A call that is not `urgent` may start a tick late.
  void start(const c10::intrusive_ptr<Collective>& call, bool urgent) {
    const std::lock_guard lock{mutex_};
    TORCH_CHECK(!is_closed_, closed_group);
    if (workers_.empty()) add_worker();
    queue_.push_back(call);
    ticks_left_ = ticks_after_call;
    if (urgent || !is_ticking_) wake_worker();
  }

  void abort(const std::string& reason) {
    const std::lock_guard lock{mutex_};
    if (comm_) comm_->abort(reason);
  }

  /// Waits for the calls that have been made, and aborts the group if they outlast `grace`.
  void close(std::optional<Milliseconds> grace, SignalPoll& signals) {
    const Clock::time_point start = Clock::now();
    std::unique_lock lock{mutex_};
    is_closed_ = true;
    wake_worker();
    while (is_running_ || !queue_.empty()) {
      if (!SignalPoll::is_in_handler()) turn_.wait_for(lock, poll_period);
      lock.unlock();
      if (signals.poll() || SignalPoll::is_in_handler() || (grace && Clock::now() - start >= *grace))
        abort("it left the process group while a call was unfinished");
      if (SignalPoll::is_in_handler()) return;  // the call may be this thread's; the next `close` goes on
      lock.lock();
    }
    const std::shared_ptr<Communicator> comm = std::move(comm_);
    std::vector<std::thread> workers = std::move(workers_);
    lock.unlock();
    work_.notify_all();
    join_or_detach(std::move(workers));
  }

 private:
  static constexpr std::size_t max_workers = 32;

  bool claim(Collective& call) {
    const std::lock_guard lock{mutex_};
    return !std::exchange(call.is_taken_, true);
  }

  void hurry() {
    const std::lock_guard lock{mutex_};
    wake_worker();
  }

  void run_claimed(Collective& call) {
    SignalPoll signals;
    const auto poll = [&] {
      if (signals.poll()) abort(SignalPoll::abort_reason);
    };
    std::unique_lock lock{mutex_};
    while (is_running_ || queue_.front().get() != &call) {
      wake_worker();
      if (turn_.wait_for(lock, poll_period) == std::cv_status::no_timeout) continue;
      lock.unlock();
      poll();
      lock.lock();
    }
    const std::exception_ptr error = run_first(lock, poll);
    wake_worker();
    lock.unlock();
    call.calls_ = nullptr;
    call.complete(error);
    signals.rethrow();
  }

  /// The caller holds a reference to the first call, since freeing its tensors may need the GIL.
  std::exception_ptr run_first(std::unique_lock<std::mutex>& lock, std::function<void()> poll) {
    const Collective& call = *queue_.front();
    queue_.pop_front();
    is_running_ = true;
    lock.unlock();
    std::exception_ptr error;
    try {
      const at::AutoDispatchBelowADInplaceOrView no_autograd;
      comm_->run({call.timeout_, std::move(poll)}, call.calls_);
    } catch (const GroupError&) {
      error = current_error();
    } catch (const std::exception& own) {  // the peers must not wait for this rank
      const auto* from_torch = dynamic_cast<const c10::Error*>(&own);
      comm_->abort(from_torch != nullptr ? from_torch->what_without_backtrace() : own.what());
      error = current_error();
    }
    lock.lock();
    is_running_ = false;
    turn_.notify_all();
    return error;
  }

  [[nodiscard]] bool needs_worker() const {
    return !is_running_ && !queue_.empty() && !queue_.front()->is_taken_;
  }

  void wake_worker() {
    if (!needs_worker()) return;
    if (free_workers_ > 0 || workers_.size() == max_workers) return work_.notify_one();
    try {
      add_worker();
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): a busy worker comes later
    }
  }

  void add_worker() {
    workers_.emplace_back([self = shared_from_this()] { self->work(); });
    ++free_workers_;
  }

  void work() {
    is_group_thread = true;
    for (std::unique_lock lock{mutex_}; comm_;) {
      if (needs_worker()) {
        c10::intrusive_ptr<Collective> call = queue_.front();
        call->is_taken_ = true;
        const std::exception_ptr error = run_first(lock, [&] {
          if (call->ctrl_c_.was_pressed()) abort(SignalPoll::abort_reason);
        });
        --free_workers_;
        wake_worker();
        lock.unlock();
        call->calls_ = nullptr;
        call->complete(error);
        call.reset();
        lock.lock();
        ++free_workers_;
      } else if (ticks_left_ > 0 && !is_ticking_) {
        --ticks_left_;
        is_ticking_ = true;
        work_.wait_for(lock, tick);
        is_ticking_ = false;
      } else {
        work_.wait(lock);
      }
    }
  }

  int rank_;
  std::mutex mutex_;
  std::shared_ptr<Communicator> comm_;  // null once closed
  std::deque<c10::intrusive_ptr<Collective>> queue_;
  std::condition_variable turn_;  // a call has ended
  std::condition_variable work_;
  std::vector<std::thread> workers_;
  int free_workers_ = 0;  // not in a callback
  int ticks_left_ = 0;
  bool is_ticking_ = false;
  bool is_running_ = false;
  bool is_closed_ = false;
};

}  // namespace tutti_torch
