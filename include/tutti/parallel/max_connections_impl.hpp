#pragma once

#include <atomic>
#include <cstdio>
#include <string>

#include <tutti/os/environment.hpp>
#include <tutti/parallel/max_connections.hpp>

namespace tutti {
namespace detail {

struct MaxConnectionsCheck {
  std::atomic<bool> passed;
  std::atomic<bool> advised;

  /// One in the process, across shared libraries too.
  [[gnu::visibility("default")]] static MaxConnectionsCheck& instance() {
    static MaxConnectionsCheck check{};
    return check;
  }

  /// What is wrong with the variable; empty if it is 1.
  std::string problem() {
    if (passed) return {};
    const auto value = env_string("CUDA_DEVICE_MAX_CONNECTIONS");
    if (value == "1") {
      passed = true;
      return {};
    }
    return text(
        {"CUDA_DEVICE_MAX_CONNECTIONS is ", value ? in_quotes(*value) : "not set",
         "; set it to 1 before CUDA starts, so that collectives overlap the kernels that follow them"});
  }
};

}  // namespace detail

TUTTI_INLINE bool advise_max_connections() {
  auto& check = detail::MaxConnectionsCheck::instance();
  const std::string problem = check.problem();
  if (!problem.empty() && !check.advised.exchange(true)) std::fprintf(stderr, "tutti: %s\n", problem.c_str());
  return problem.empty();
}

TUTTI_INLINE void require_max_connections(Site site) {
  const std::string problem = detail::MaxConnectionsCheck::instance().problem();
  if (!problem.empty()) detail::refuse("require_max_connections", site, {problem});
}

}  // namespace tutti
