#pragma once

#include <atomic>
#include <concepts>
#include <memory>
#include <thread>
#include <utility>

#include <tutti/os/backoff.hpp>

namespace tutti::detail::nccl {

/// Makes a call that CUDA or NCCL may never return from on a thread of its own, so that the caller can
/// stop waiting for it. The call must own all that it uses, and has released that by the time it is done.
class DetachedCall {
 public:
  template <std::invocable Call>
  explicit DetachedCall(Call call) {
    thread_ = std::thread{[call = std::move(call), result = result_]() mutable {
      const auto code = static_cast<int>(Call{std::move(call)}());
      result->store(code);
    }};
  }
  DetachedCall(const DetachedCall&) = delete;
  DetachedCall& operator=(const DetachedCall&) = delete;
  ~DetachedCall() { done() ? thread_.join() : thread_.detach(); }

  [[nodiscard]] bool done() const { return result() != running; }

  /// The call's error code, once it is done.
  [[nodiscard]] int result() const { return result_->load(); }

  void await(const Deadline& deadline) const {
    for (Backoff backoff; !done() && !deadline.passed();) backoff.pause();
  }

 private:
  static constexpr int running = -1;
  std::shared_ptr<std::atomic<int>> result_ = std::make_shared<std::atomic<int>>(running);
  std::thread thread_;
};

}  // namespace tutti::detail::nccl
