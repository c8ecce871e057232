#pragma once

#include <concepts>
#include <type_traits>

#include <tutti/core/config.hpp>
#include <tutti/core/error.hpp>

namespace tutti {

/// What `spawn` does once a rank has failed.
struct SpawnOptions {
  /// Whether the others may run on for as long as they like. If not, they are killed after ten seconds.
  bool keep_going = false;
};

/// A rank's program: it takes nothing, and returns nothing or an exit status.
template <class Body>
concept RankBody = std::invocable<Body&> && (std::is_void_v<std::invoke_result_t<Body&>> ||
                                             std::same_as<std::invoke_result_t<Body&>, int>);

namespace detail {

/// Each rank exits with `run(body)`.
TUTTI_INLINE int spawn_ranks(int ranks, int (*run)(void*), void* body, SpawnOptions options,
                             const Site& site);

}  // namespace detail

/// Forks `ranks` processes that each run `body`, in which `init` finds the others. Returns 0 if all
/// succeed, else the status of the first that failed. CUDA does not survive a fork, so call this first.
template <RankBody Body>
int spawn(int ranks, Body&& body, SpawnOptions options = {}, Site site = Site::current()) {
  auto status_of_body = [&body] {
    if constexpr (std::is_void_v<std::invoke_result_t<Body&>>) {
      body();
      return 0;
    } else {
      return body();
    }
  };
  const auto run = [](void* erased) { return (*static_cast<decltype(status_of_body)*>(erased))(); };
  return detail::spawn_ranks(ranks, run, &status_of_body, options, site);
}

}  // namespace tutti

#if TUTTI_DEFINITIONS
#include <tutti/bootstrap/spawn_impl.hpp>
#endif
