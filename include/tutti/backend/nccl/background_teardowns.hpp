#pragma once

#include <algorithm>
#include <cstdlib>
#include <list>
#include <memory>
#include <mutex>

#include <unistd.h>

#include <tutti/os/backoff.hpp>

namespace tutti::detail::nccl {

/// The destroys and aborts that go on in the background. A process that exits waits for one that no live peer
/// holds up, so that CUDA does not unload beneath it.
class BackgroundTeardowns {
 public:
  /// Must come before the first communicator, so that the wait comes after all have been left.
  [[gnu::visibility("default")]] static BackgroundTeardowns& instance() {
    static BackgroundTeardowns& teardowns = *new BackgroundTeardowns;
    return teardowns;
  }

  /// The teardown lasts as long as the result.
  std::shared_ptr<void> begin() {
    constexpr Milliseconds usual_length{750};
    auto alive = std::make_shared<char>();
    const std::lock_guard lock{mutex_};
    under_way_.remove_if([](const Teardown& teardown) { return teardown.alive.expired(); });
    under_way_.push_back({alive, Deadline{usual_length}});
    return alive;
  }

  void await() {
    const auto is_over = [](const Teardown& teardown) {
      return teardown.alive.expired() || teardown.deadline.passed();
    };
    for (Backoff backoff; process_ == ::getpid(); backoff.pause()) {
      const std::lock_guard lock{mutex_};
      if (std::ranges::all_of(under_way_, is_over)) return;
    }
  }

 private:
  struct Teardown {
    std::weak_ptr<void> alive;
    Deadline deadline;
  };

  BackgroundTeardowns() {
    std::atexit([] { instance().await(); });
  }

  pid_t process_ = ::getpid();
  std::mutex mutex_;
  std::list<Teardown> under_way_;
};

}  // namespace tutti::detail::nccl
