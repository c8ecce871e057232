#pragma once

#include <atomic>
#include <exception>
#include <optional>

#include <pybind11/pybind11.h>
#include <unistd.h>

// What a wait owes the Python interpreter: its signal handlers, its lock, and a safe exit.
namespace tutti_torch {

inline bool is_main_thread() { return ::gettid() == ::getpid(); }

/// Runs Python's signal handlers during one wait, and keeps the first exception that they raise.
class SignalPoll {
 public:
  /// True if a handler has just raised. Only the main thread runs handlers, so no other takes the GIL.
  bool poll() {
    if (raised_ || is_in_handler() || !is_main_thread() || Py_IsInitialized() == 0) return false;
    const pybind11::gil_scoped_acquire gil;
    is_in_handler() = true;
    const bool has_raised = PyErr_CheckSignals() != 0;
    is_in_handler() = false;
    if (has_raised) raised_ = std::make_exception_ptr(pybind11::error_already_set{});
    return has_raised;
  }

  void rethrow() const {
    if (raised_) std::rethrow_exception(raised_);
  }

  /// Whether this thread runs a handler, and so is inside a wait.
  static bool& is_in_handler() {
    thread_local bool is_in_handler = false;
    return is_in_handler;
  }

  static constexpr const char* abort_reason = "a signal, such as Ctrl-C, interrupted its wait";

 private:
  std::exception_ptr raised_;
};

/// Releases the GIL for a scope, if this thread has it.
class WithoutGil {
 public:
  WithoutGil() {
    if (Py_IsInitialized() != 0 && PyGILState_Check() != 0) release_.emplace();
  }

 private:
  std::optional<pybind11::gil_scoped_release> release_;
};

inline std::atomic<bool> is_exiting{false};
/// Whether this thread belongs to a group, which joins it before the interpreter ends.
inline thread_local bool is_group_thread = false;

/// Around a wait. Python ends a daemon thread that asks for the GIL during the exit by unwinding it, which
/// aborts the process from C++ code. So a wait that the exit has ended does not return to such a thread.
class ExitGuard {
 public:
  ExitGuard() = default;
  ExitGuard(const ExitGuard&) = delete;
  ExitGuard& operator=(const ExitGuard&) = delete;

  ~ExitGuard() {
    if (!is_exiting || is_group_thread || is_main_thread()) return;
    const WithoutGil without_gil;
    for (;;) ::pause();
  }
};

}  // namespace tutti_torch
