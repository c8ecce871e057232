#pragma once

#include <cstdint>
#include <fstream>
#include <functional>
#include <string>
#include <string_view>

#include <sys/stat.h>
#include <unistd.h>

#include <tutti/backend/nccl/comm_config.hpp>
#include <tutti/os/random.hpp>

namespace tutti::detail::nccl {

inline std::uint64_t hash_of(std::string_view bytes) { return std::hash<std::string_view>{}(bytes); }

/// Equal for the processes of one host name under one kernel.
inline std::uint64_t machine_id() {
  char name[256]{};
  ::gethostname(name, sizeof name - 1);
  std::string boot;
  std::getline(std::ifstream{"/proc/sys/kernel/random/boot_id"}, boot);
  return mix(hash_of(name), hash_of(boot));
}

/// What this rank tells the others of its settings and of what it shares with them.
inline PeerInfo describe_this_rank(const CommConfig& config) {
  const std::uint64_t machine = machine_id();
  PeerDetails details{.max_ctas = config.max_ctas.value_or(0), .checks = config.checks};
  const std::uint64_t host = mix(machine, hash_of(env_string("NCCL_HOSTID").value_or("")));
  details.nccl_host = env_string("NCCL_SHM_DISABLE") == "1" ? random_u64() : host;

  // Memory passes over Unix sockets, which reach as far as the network namespace.
  struct stat network{};
  const bool can_map = !env_flag("TUTTI_SHM_DISABLE") && ::stat("/proc/self/ns/net", &network) == 0;
  details.shm_domain = can_map ? mix(host, network.st_ino) : 0;
  return {.machine = machine, .backend_data = std::bit_cast<PeerInfo::BackendData>(details)};
}

}  // namespace tutti::detail::nccl
