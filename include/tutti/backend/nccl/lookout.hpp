#pragma once

#include <concepts>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include <tutti/core/deadline.hpp>

namespace tutti::detail::nccl {

/// A thread that looks at something now and then, until it is stopped.
class Lookout {
 public:
  Lookout() = default;
  Lookout(const Lookout&) = delete;
  Lookout& operator=(const Lookout&) = delete;
  ~Lookout() { stop(); }

  /// `watch` must return once `rest` is false.
  template <std::invocable Watch>
  void start(Watch watch) {
    thread_ = std::thread{std::move(watch)};
  }

  /// Sleeps between two looks. False, at once, when it is time to stop.
  bool rest(Milliseconds time) {
    std::unique_lock lock{mutex_};
    return !bell_.wait_for(lock, time, [this] { return stopping_; });
  }

  void stop() {
    {
      const std::lock_guard lock{mutex_};
      stopping_ = true;
    }
    bell_.notify_one();
    if (thread_.joinable()) thread_.join();
  }

 private:
  std::mutex mutex_;
  std::condition_variable bell_;
  bool stopping_ = false;
  std::thread thread_;
};

}  // namespace tutti::detail::nccl
