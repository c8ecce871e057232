#pragma once

#include <exception>
#include <mutex>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <ATen/record_function.h>
#include <torch/csrc/distributed/c10d/Work.hpp>

#include "call.hpp"

namespace tutti_torch {

using Tensors = std::vector<at::Tensor>;

/// `torch.distributed.DistBackendError`.
inline std::exception_ptr backend_error(const std::string& message) {
  return std::make_exception_ptr(c10::DistBackendError{message, nullptr});
}

/// In a handler: the exception as Python shall see it.
inline std::exception_ptr current_error() {
  try {
    throw;
  } catch (const GroupError& error) {
    return backend_error(error.what());
  } catch (const std::exception&) {
    return std::current_exception();
  }
}

/// What PyTorch is told about a call.
struct CallInfo {
  c10d::OpType type;
  const char* title;  ///< in profiles
  const Tensors& inputs;
  Tensors outputs;
};

/// The result and the future of one call.
class Work : public c10d::Work {
 public:
  Work(int rank, CallInfo call)
      : c10d::Work{rank, call.type, call.title,
                   at::hasCallbacks() ? std::optional{call.inputs} : std::nullopt},
        title_{call.title},
        outputs_{std::move(call.outputs)} {}

  Tensors result() override {
    TORCH_CHECK(isCompleted(), title_, " has not finished; call wait() before result()");
    return outputs_;
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    const std::lock_guard lock{mutex_};
    if (!future_) {
      future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
      if (outcome_) complete_future();
    }
    return future_;
  }

  bool wait(Milliseconds timeout) final {
    if (!wait_for({})) wait_until_completed(timeout);
    return c10d::Work::wait(kNoTimeout);
  }

  /// Ends the call, with an error unless that is null. It runs the future's callbacks, which may make calls
  /// and wait for them, so the caller holds no lock.
  void complete(const std::exception_ptr& error) {
    std::unique_lock lock{mutex_};
    outcome_ = error;
    const bool has_future = future_ != nullptr;
    lock.unlock();
    if (has_future) complete_future();
    finish(error);
  }

 protected:
  virtual void wait_until_completed(Milliseconds timeout) = 0;

  /// Whether the call has ended within `time`.
  bool wait_for(Clock::duration time) {
    std::unique_lock lock{mutex_};
    return completed_ || (time.count() > 0 && cv_.wait_for(lock, time, [this] { return completed_; }));
  }

  /// For a `wait` with a timeout of its own, which leaves the call running.
  [[noreturn]] void throw_still_running(Milliseconds timeout) const {
    std::rethrow_exception(backend_error(c10::str("Operation timed out: ", title_, " on rank ", rank_,
                                                  " has not finished within ", timeout.count(), " ms")));
  }

 private:
  void complete_future() { *outcome_ ? future_->setError(*outcome_) : future_->markCompleted(outputs_); }

  const char* title_;
  Tensors outputs_;
  std::optional<std::exception_ptr> outcome_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

}  // namespace tutti_torch
