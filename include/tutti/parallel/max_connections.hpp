#pragma once

#include <atomic>
#include <cstdio>
#include <string>

#include <tutti/os/environment.hpp>

// With one queue to the device, kernels start in the order of their launch, so a collective starts before the
// matrix product that should overlap it. CUDA reads the variable once, when it starts.
namespace tutti {
namespace detail {

struct ConnectionsCheck {
  std::atomic<bool> passed;
  std::atomic<bool> advised;

  /// One in the process, across shared libraries too.
  [[gnu::visibility("default")]] static ConnectionsCheck& instance() {
    static ConnectionsCheck check{};
    return check;
  }

  /// What is wrong, or nothing.
  std::string complaint() {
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

/// Whether `CUDA_DEVICE_MAX_CONNECTIONS` is 1. If not, it says so on stderr, once in the process.
inline bool advise_max_connections() {
  auto& check = detail::ConnectionsCheck::instance();
  const std::string complaint = check.complaint();
  if (!complaint.empty() && !check.advised.exchange(true))
    std::fprintf(stderr, "tutti: %s\n", complaint.c_str());
  return complaint.empty();
}

/// Throws ArgumentError unless `CUDA_DEVICE_MAX_CONNECTIONS` is 1. Once it has been, it is not read again.
inline void require_max_connections(Site site = Site::current()) {
  const std::string complaint = detail::ConnectionsCheck::instance().complaint();
  if (!complaint.empty()) detail::refuse("require_max_connections", site, {complaint});
}

}  // namespace tutti
