#pragma once

#include <cstdlib>
#include <list>
#include <memory>
#include <mutex>

#include <pthread.h>

#include <tutti/os/exit_hooks.hpp>

namespace tutti::detail {

struct ExitHookRegistry {
  std::mutex mutex;
  std::list<const ExitHook*> hooks;

  /// One for all shared libraries. It is never destroyed, since static objects may own hooks.
  [[gnu::visibility("default")]] static ExitHookRegistry& instance() {
    static ExitHookRegistry& registry = *new ExitHookRegistry;
    [[maybe_unused]] static const int registered =
        std::atexit(ExitHook::run_all) + ::pthread_atfork(nullptr, nullptr, [] { reset_in_child(registry); });
    return registry;
  }

  /// A forked child is not the rank that the hooks belong to. `fork` must not wait for the mutex: it may
  /// already hold others that a running hook needs.
  static void reset_in_child(ExitHookRegistry& registry) {
    if (const std::unique_lock lock{registry.mutex, std::try_to_lock}) registry.hooks.clear();
    std::construct_at(&registry);
  }
};

TUTTI_INLINE ExitHook::ExitHook(void (*action)(void*), void* subject) : action_{action}, subject_{subject} {
  ExitHookRegistry& registry = ExitHookRegistry::instance();
  const std::lock_guard lock{registry.mutex};
  registry.hooks.push_back(this);
}

TUTTI_INLINE ExitHook::~ExitHook() {
  ExitHookRegistry& registry = ExitHookRegistry::instance();
  const std::lock_guard lock{registry.mutex};
  registry.hooks.remove(this);
}

TUTTI_INLINE void ExitHook::run_all() {
  ExitHookRegistry& registry = ExitHookRegistry::instance();
  const std::lock_guard lock{registry.mutex};
  for (; !registry.hooks.empty(); registry.hooks.pop_back())
    registry.hooks.back()->action_(registry.hooks.back()->subject_);
}

}  // namespace tutti::detail
