#pragma once

#include <condition_variable>
#include <mutex>
#include <thread>
#include <utility>

#include <tutti/backend/cpu/runnable.hpp>

namespace tutti::detail::cpu {

/// A thread that runs launches, one after another.
class Worker {
 public:
  Worker() = default;
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;

  ~Worker() {
    {
      const std::lock_guard lock{mutex_};
      stopping_ = true;
    }
    changed_.notify_one();
    thread_.join();
  }

  void add(Runnable& task) noexcept {
    {
      const std::lock_guard lock{mutex_};
      task.next_ = nullptr;
      (first_ == nullptr ? first_ : last_->next_) = &task;
      last_ = &task;
    }
    changed_.notify_one();
  }

 private:
  void loop() {
    for (std::unique_lock lock{mutex_};; lock.lock()) {
      changed_.wait(lock, [this] { return first_ != nullptr || stopping_; });
      Runnable* task = std::exchange(first_, nullptr);
      if (task == nullptr) return;
      lock.unlock();
      // A task that has run may be reused at once, so its link is read first.
      while (task != nullptr) std::exchange(task, task->next_)->run();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  Runnable* first_ = nullptr;
  Runnable* last_ = nullptr;
  bool stopping_ = false;
  std::thread thread_{&Worker::loop, this};
};

}  // namespace tutti::detail::cpu
