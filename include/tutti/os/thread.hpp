#pragma once

#include <cerrno>

#include <pthread.h>

#include <tutti/core/error.hpp>

namespace tutti::detail {

/// A thread that is joined at the latest when this is destroyed. Unlike std::jthread it is no template, whose
/// every use would cost each program compile time.
class Thread {
 public:
  Thread() = default;
  Thread(const Thread&) = delete;
  Thread& operator=(const Thread&) = delete;
  ~Thread() { join(); }

  /// `body` must not throw.
  [[gnu::cold]] void start(void* (*body)(void*), void* argument) {
    const int error = ::pthread_create(&handle_, nullptr, body, argument);
    errno = error;
    if (error != 0) raise_errno({"start a thread"});
    is_running_ = true;
  }

  void join() {
    if (is_running_) ::pthread_join(handle_, nullptr);
    is_running_ = false;
  }

 private:
  pthread_t handle_{};
  bool is_running_ = false;
};

}  // namespace tutti::detail
