#pragma once

#include <atomic>
#include <csignal>

#include <pybind11/pybind11.h>

namespace tutti_torch {

/// Tells workers of Ctrl-C. PyTorch's `Future.wait`, in which DistributedDataParallel ends a backward pass,
/// ignores signals, so only the failure of the call can end it. The count is taken in front of Python's
/// default handler, which raises KeyboardInterrupt; a program that sets its own handler replaces both.
class CtrlC {
 public:
  /// Needs the GIL.
  static void start_counting() {
    const auto signal = pybind11::module_::import("signal");
    if (!signal.attr("getsignal")(SIGINT).is(signal.attr("default_int_handler"))) return;
    struct sigaction action{};
    if (::sigaction(SIGINT, nullptr, &action) != 0 || (action.sa_flags & SA_SIGINFO) != 0) return;
    if (action.sa_handler == SIG_DFL || action.sa_handler == SIG_IGN) return;
    // Any handler but the first one seen may itself lead to `handle`.
    if (next_handler == nullptr) next_handler = action.sa_handler;
    if (action.sa_handler != next_handler) return;
    action.sa_handler = handle;
    ::sigaction(SIGINT, &action, nullptr);
  }

  /// Whether it has been pressed since this object was made.
  [[nodiscard]] bool was_pressed() const { return count != count_at_start_; }

 private:
  static void handle(int number) {
    ++count;
    next_handler.load()(number);
  }

  static inline std::atomic<unsigned> count{0};
  static inline std::atomic<void (*)(int)> next_handler{nullptr};

  unsigned count_at_start_ = count;
};

}  // namespace tutti_torch
