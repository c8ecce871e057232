#pragma once

#include <condition_variable>
#include <cstddef>
#include <mutex>
#include <thread>
#include <vector>

namespace tutti::detail::cpu {

template <class Task>
concept Runnable = requires(Task& task) {
  { task.run() } noexcept;
};

/// The thread that runs a communicator's asynchronous launches, one after another.
template <Runnable Task>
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

  void add(Task& task) {
    {
      const std::lock_guard lock{mutex_};
      pending_.push_back(&task);
    }
    changed_.notify_one();
  }

 private:
  /// With room to spare, so that whether `add` allocates does not depend on how far the thread lags.
  static std::vector<Task*> empty_list() {
    constexpr std::size_t usual_backlog = 256;
    std::vector<Task*> tasks;
    tasks.reserve(usual_backlog);
    return tasks;
  }

  void loop() {
    for (std::unique_lock lock{mutex_};; lock.lock()) {
      changed_.wait(lock, [this] { return !pending_.empty() || stopping_; });
      if (pending_.empty()) return;
      running_.swap(pending_);
      lock.unlock();
      for (Task* task : running_) task->run();
      running_.clear();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::vector<Task*> pending_ = empty_list();
  std::vector<Task*> running_ = empty_list();  // the thread's alone
  bool stopping_ = false;
  std::thread thread_{&Worker::loop, this};
};

}  // namespace tutti::detail::cpu
