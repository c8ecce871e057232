#pragma once

#include <algorithm>
#include <cstdlib>
#include <list>
#include <memory>
#include <mutex>

#include <tutti/os/backoff.hpp>
#include <tutti/os/exit_hooks.hpp>

namespace tutti::detail::nccl {

/// The communicators that are being destroyed or aborted in the background, for which the process waits when
/// it exits.
class Teardowns {
 public:
  /// Must come before the first communicator, so that the wait comes after all have been left.
  [[gnu::visibility("default")]] static Teardowns& instance() {
    static Teardowns& teardowns = *new Teardowns;
    return teardowns;
  }

  /// The teardown lasts as long as the result. With a `delivery` time, NCCL may still hold data for the
  /// network, and the process waits that long for it. Else it waits only for a teardown that no live peer
  /// holds up, so that CUDA does not unload beneath it.
  std::shared_ptr<void> begin(Milliseconds delivery) {
    constexpr Milliseconds usual_length{750};
    auto alive = std::make_shared<char>();
    const std::lock_guard lock{mutex_};
    std::erase_if(under_way_, [](const Teardown& teardown) { return teardown.alive.expired(); });
    under_way_.push_back({alive, Deadline{delivery}, Deadline{usual_length}});
    return alive;
  }

 private:
  struct Teardown {
    std::weak_ptr<void> alive;
    Deadline delivery;
    Deadline unloading;
  };

  Teardowns() {
    std::atexit([] { instance().await(&Teardown::unloading); });
  }

  void await(Deadline Teardown::* deadline) {
    for (Backoff backoff; process_ == ::getpid(); backoff.pause()) {
      const std::lock_guard lock{mutex_};
      if (std::ranges::all_of(under_way_, [&](const Teardown& teardown) {
            return teardown.alive.expired() || (teardown.*deadline).passed();
          }))
        return;
    }
  }

  pid_t process_ = ::getpid();
  std::mutex mutex_;
  std::list<Teardown> under_way_;
  ExitHook hook_{[](void* self) { static_cast<Teardowns*>(self)->await(&Teardown::delivery); }, this};
};

}  // namespace tutti::detail::nccl
