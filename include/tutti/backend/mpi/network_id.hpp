#pragma once

#include <cstdint>
#include <fstream>
#include <functional>
#include <string>

#include <sys/stat.h>

#include <tutti/core/hash.hpp>
#include <tutti/os/random.hpp>

namespace tutti::detail::mpi {

/// Equal in processes that share a loopback interface, and so their abstract Unix sockets.
inline std::uint64_t network_id() {
  std::string boot;
  std::getline(std::ifstream{"/proc/sys/kernel/random/boot_id"}, boot);
  struct stat space{};
  if (boot.empty() || ::stat("/proc/self/ns/net", &space) != 0) return random_u64();
  return mix(std::hash<std::string>{}(boot), space.st_ino);
}

}  // namespace tutti::detail::mpi
