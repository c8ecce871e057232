#pragma once

#include <concepts>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include <tutti/core/deadline.hpp>

namespace tutti::detail::nccl {

/// A thread that polls something at intervals, until it is stopped.
class PollingThread {
 public:
  PollingThread() = default;
  PollingThread(const PollingThread&) = delete;
  PollingThread& operator=(const PollingThread&) = delete;
  ~PollingThread() { stop(); }

  /// `loop` must return once `sleep` is false.
  template <std::invocable Loop>
  void start(Loop loop) {
    thread_ = std::thread{std::move(loop)};
  }

  /// Sleeps for `time`, or until `wake`. False, at once, when it is time to stop.
  bool sleep(Clock::duration time) {
    std::unique_lock lock{mutex_};
    changed_.wait_for(lock, time, [this] { return stopping_ || woken_; });
    woken_ = false;
    return !stopping_;
  }

  void wake() { set(woken_); }

  void stop() {
    set(stopping_);
    if (thread_.joinable()) thread_.join();
  }

 private:
  void set(bool& flag) {
    {
      const std::lock_guard lock{mutex_};
      flag = true;
    }
    changed_.notify_one();
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  bool woken_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace tutti::detail::nccl
