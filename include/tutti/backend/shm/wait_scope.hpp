#pragma once

#include <chrono>
#include <functional>
#include <optional>
#include <utility>

namespace tutti {
namespace detail::shm {
class PeerWait;
}

/// Changes how this thread's blocking calls on `Host` wait for other ranks, until its scope ends. The
/// innermost one holds. It is for a program that has signals to handle, or a timeout for one call.
class [[gnu::visibility("default")]] WaitScope {  // so that shared libraries agree on the innermost
 public:
  /// `timeout` replaces the communicator's. A wait calls `poll` about every 100 ms, which may end it with the
  /// communicator's `abort`.
  explicit WaitScope(std::optional<std::chrono::milliseconds> timeout, std::function<void()> poll = {})
      : timeout_{timeout}, poll_{std::move(poll)}, outer_{std::exchange(innermost(), this)} {}
  WaitScope(const WaitScope&) = delete;
  WaitScope& operator=(const WaitScope&) = delete;
  ~WaitScope() { innermost() = outer_; }

 private:
  friend detail::shm::PeerWait;

  static const WaitScope*& innermost() {
    thread_local const WaitScope* scope = nullptr;
    return scope;
  }

  std::optional<std::chrono::milliseconds> timeout_;
  std::function<void()> poll_;
  const WaitScope* outer_;
};

}  // namespace tutti
