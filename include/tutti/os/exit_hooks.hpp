#pragma once

#include <cstdlib>
#include <mutex>

#include <pthread.h>

namespace tutti::detail {

/// Something to do if the process ends normally while this object lives. A rank that calls `exit` has
/// left its communicators, and must not look to its peers as if it had crashed.
class ExitHook {
 public:
  ExitHook(void (*action)(void*), void* subject) : action_{action}, subject_{subject} {
    Hooks& all = hooks();
    const std::lock_guard lock{all.mutex};
    next_ = all.first;
    all.first = this;
  }
  ExitHook(const ExitHook&) = delete;
  ExitHook& operator=(const ExitHook&) = delete;

  ~ExitHook() {
    Hooks& all = hooks();
    const std::lock_guard lock{all.mutex};
    ExitHook** link = &all.first;
    while (*link != nullptr && *link != this) link = &(*link)->next_;
    if (*link == this) *link = next_;
  }

  static void run_all() {
    Hooks& all = hooks();
    const std::lock_guard lock{all.mutex};
    for (; all.first != nullptr; all.first = all.first->next_) all.first->action_(all.first->subject_);
  }

 private:
  struct Hooks {
    std::mutex mutex;
    ExitHook* first = nullptr;
  };

  [[gnu::visibility("default")]] static Hooks& hooks() {
    static constinit Hooks all;
    // A forked child is not a rank: it forgets its parent's hooks.
    [[maybe_unused]] static const int registered =
        std::atexit(run_all) + ::pthread_atfork([] { all.mutex.lock(); }, [] { all.mutex.unlock(); },
                                                [] {
                                                  all.first = nullptr;
                                                  all.mutex.unlock();
                                                });
    return all;
  }

  void (*action_)(void*);
  void* subject_;
  ExitHook* next_;
};

}  // namespace tutti::detail
