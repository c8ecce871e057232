#pragma once

#include <mutex>

#include <unistd.h>

#include <tutti/backend/mpi/api.hpp>

namespace tutti::detail::mpi {

/// MPI's level of thread support: which threads may call it, and whether at the same time.
class ThreadSupport {
 public:
  static constexpr const char* wrong_thread =
      "MPI was initialised for its main thread alone, and this is another; ask MPI_Init_thread for "
      "MPI_THREAD_MULTIPLE, or let tutti initialise MPI";

  /// MPI must have been initialised.
  ThreadSupport() { expect_success(MPI_Query_thread(&level_), "MPI_Query_thread"); }

  [[nodiscard]] bool is_multiple() const { return level_ == MPI_THREAD_MULTIPLE; }

  /// MPI must not have been finalised.
  [[nodiscard]] bool allows_this_thread() const {
    int allowed = level_ >= MPI_THREAD_SERIALIZED ? 1 : 0;
    if (allowed == 0) MPI_Is_thread_main(&allowed);
    return allowed != 0;
  }

  /// False in a forked child, which has MPI's memory but is no rank.
  [[nodiscard]] bool is_own_process() const { return process_ == ::getpid(); }

  /// The mutex to hold while calling MPI for an object whose state `own` would guard.
  std::mutex& mutex_or(std::mutex& own) { return is_multiple() ? own : mutex_; }

  /// The lock to hold while calling MPI for anything else.
  std::unique_lock<std::mutex> serialize() {
    return is_multiple() ? std::unique_lock<std::mutex>{} : std::unique_lock{mutex_};
  }

 private:
  int level_ = MPI_THREAD_SINGLE;
  pid_t process_ = ::getpid();
  std::mutex mutex_;
};

}  // namespace tutti::detail::mpi
