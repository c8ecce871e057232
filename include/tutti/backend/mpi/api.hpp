#pragma once

// MPI-3 dropped the C++ bindings. Where they remain, they would need another library.
#ifndef OMPI_SKIP_MPICXX
#define OMPI_SKIP_MPICXX 1
#endif
#ifndef MPICH_SKIP_MPICXX
#define MPICH_SKIP_MPICXX 1
#endif
#include <mpi.h>

#include <mutex>
#include <string>

#include <unistd.h>

#include <tutti/core/error.hpp>

static_assert(MPI_VERSION >= 3, "tutti::Mpi needs MPI-3 or later");

namespace tutti::detail::mpi {

/// Reads like "MPI_Isend failed: " and MPI's own words.
[[gnu::cold]] inline std::string explain(int code, const char* function) {
  char words[MPI_MAX_ERROR_STRING + 1]{};
  int length = 0;
  MPI_Error_string(code, words, &length);
  return text({function, " failed: ", static_cast<const char*>(words)});
}

inline void expect(int code, const char* function) {
  if (code != MPI_SUCCESS) raise(ErrorKind::backend, {explain(code, function)});
}

inline bool is_finalised() {
  int finalised = 0;
  MPI_Finalized(&finalised);
  return finalised != 0;
}

/// Who may call MPI, and when.
class Threading {
 public:
  /// MPI has been initialised.
  Threading() { expect(MPI_Query_thread(&level_), "MPI_Query_thread"); }

  /// Whether any threads may be in MPI at once.
  [[nodiscard]] bool is_free() const { return level_ == MPI_THREAD_MULTIPLE; }

  /// MPI has not been finalised.
  [[nodiscard]] bool admits_this_thread() const {
    int admitted = level_ >= MPI_THREAD_SERIALIZED ? 1 : 0;
    if (admitted == 0) MPI_Is_thread_main(&admitted);
    return admitted != 0;
  }

  /// False in a forked child, which has MPI's memory but is no rank.
  [[nodiscard]] bool is_own_process() const { return process_ == ::getpid(); }

  /// The mutex to hold while calling MPI for something whose state `own` would guard.
  std::mutex& mutex_or(std::mutex& own) { return is_free() ? own : mutex_; }

  /// The right to call MPI for something that has no shared state.
  std::unique_lock<std::mutex> turn() {
    return is_free() ? std::unique_lock<std::mutex>{} : std::unique_lock{mutex_};
  }

  static constexpr const char* wrong_thread =
      "MPI was initialised for its main thread alone, and this is another; ask MPI_Init_thread for "
      "MPI_THREAD_MULTIPLE, or let tutti initialise MPI";

 private:
  int level_ = MPI_THREAD_SINGLE;
  pid_t process_ = ::getpid();
  std::mutex mutex_;
};

}  // namespace tutti::detail::mpi
