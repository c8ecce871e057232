#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <mutex>
#include <thread>
#include <utility>

#include <tutti/backend/cpu/futex.hpp>
#include <tutti/core/deadline.hpp>
#include <tutti/core/lazy.hpp>

namespace tutti::detail::cpu {

/// Keeps a communicator's launches in the order in which they were made, whichever thread runs them.
/// These waits have no deadline of their own: each launch ahead has one.
class Queue {
 public:
  /// The caller has the communicator's turn.
  std::uint32_t take_ticket() { return issued_.fetch_add(1, std::memory_order_relaxed); }

  /// Blocks until the launches before `ticket` have finished.
  void await(std::uint32_t ticket) {
    for (std::uint32_t served = served_.load(); !is_past(ticket); served = served_.load())
      sleep_on(served_, served, Milliseconds{100});
  }

  void drain() {
    if (!is_past(issued_.load(std::memory_order_relaxed))) [[unlikely]]
      await(issued_.load(std::memory_order_relaxed));
  }

  /// Whether the launches before `ticket` have finished.
  [[nodiscard]] bool is_past(std::uint32_t ticket) const {
    return served_.load(std::memory_order_acquire) - ticket < 1U << 31;
  }

  void finish_one() {
    served_.fetch_add(1, std::memory_order_release);
    wake_all_on(served_);
  }

 private:
  std::atomic<std::uint32_t> issued_{0};
  std::atomic<std::uint32_t> served_{0};
};

/// The thread that runs a communicator's asynchronous launches, one after another.
template <Lazy = void>
class Worker {
 public:
  class Errand {
   public:
    virtual ~Errand() = default;
    virtual void run() noexcept = 0;

   private:
    friend Worker;
    Errand* next_ = nullptr;
  };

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

  void add(Errand& errand) {
    {
      const std::lock_guard lock{mutex_};
      errand.next_ = nullptr;
      (first_ == nullptr ? first_ : last_->next_) = &errand;
      last_ = &errand;
    }
    changed_.notify_one();
  }

 private:
  void serve() {
    for (std::unique_lock lock{mutex_};; lock.lock()) {
      changed_.wait(lock, [this] { return first_ != nullptr || stopping_; });
      if (first_ == nullptr) return;
      Errand* errand = std::exchange(first_, first_->next_);
      lock.unlock();
      errand->run();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  Errand* first_ = nullptr;
  Errand* last_ = nullptr;
  bool stopping_ = false;
  std::thread thread_{&Worker::serve, this};
};

}  // namespace tutti::detail::cpu
