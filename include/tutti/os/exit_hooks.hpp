#pragma once

#include <tutti/core/config.hpp>

namespace tutti::detail {

/// Calls `action(subject)` if the process exits normally while this object lives. A rank that calls `exit`
/// has left its communicators, and must not look to its peers as if it had crashed.
class ExitHook {
 public:
  TUTTI_INLINE ExitHook(void (*action)(void*), void* subject);
  ExitHook(const ExitHook&) = delete;
  ExitHook& operator=(const ExitHook&) = delete;
  TUTTI_INLINE ~ExitHook();

  /// Runs the hooks that have not run, newest first. For processes that end with `_exit`.
  TUTTI_INLINE static void run_all();

 private:
  void (*action_)(void*);
  void* subject_;
};

}  // namespace tutti::detail

#if TUTTI_DEFINITIONS
#include <tutti/os/exit_hooks_impl.hpp>
#endif
