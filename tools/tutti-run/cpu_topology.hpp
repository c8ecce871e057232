#pragma once

#include <compare>
#include <filesystem>
#include <string>
#include <system_error>
#include <vector>

#include <tutti/os/kernel_file.hpp>
#include <tutti/os/parse.hpp>
#include "affinity.hpp"
#include "namespace.hpp"

namespace tutti_run {

/// Where a CPU, which is a hardware thread, lies in the machine. CPUs that share more sort closer together.
struct Cpu {
  int node = 0;   ///< its NUMA node
  int cache = 0;  ///< the first CPU that shares its level 3 cache
  int core = 0;   ///< the first CPU of its core
  int id = 0;

  auto operator<=>(const Cpu&) const = default;
};

/// The first CPU in a file such as "2-3,8", or `fallback` if there is no such file.
inline int first_cpu_in(const std::filesystem::path& file, int fallback) {
  const std::string list = read_kernel_file(file);
  return parse_int(list.substr(0, list.find_first_of("-,\n"))).value_or(fallback);
}

/// Where `folder` tells nothing, each CPU is a core, and all are on one node.
inline std::vector<Cpu> locate_cpus(const CpuIds& ids,
                                    const std::filesystem::path& folder = "/sys/devices/system/cpu") {
  std::vector<Cpu> cpus;
  for (const int id : ids) {
    const std::filesystem::path own = folder / text({"cpu", id});
    Cpu cpu{.cache = first_cpu_in(own / "cache/index3/shared_cpu_list", 0),
            .core = first_cpu_in(own / "topology/thread_siblings_list", id),
            .id = id};
    std::error_code error;
    for (const auto& entry : std::filesystem::directory_iterator{own, error}) {
      const std::string name = entry.path().filename();
      if (name.starts_with("node")) cpu.node = parse_int(name.substr(4)).value_or(0);
    }
    cpus.push_back(cpu);
  }
  return cpus;
}

}  // namespace tutti_run
