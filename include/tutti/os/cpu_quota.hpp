#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>

#include <sched.h>
#include <sys/stat.h>

#include <tutti/core/text.hpp>
#include <tutti/os/kernel_file.hpp>

// A cgroup's quota is the CPU time that its processes together may use in each period, as `docker --cpus` and
// a pod's limit set it. It holds for all cgroups below, and shows in neither the affinity mask nor the number
// of cores.
namespace tutti::detail {

struct CpuQuota {
  int cpus = 1;              ///< that it keeps busy, rounded down, but at least 1
  std::uint64_t cgroup = 0;  ///< equal for the processes that share it, in any namespace
};

/// The quota of one cgroup. Version 2 has it in one file, and version 1 in two.
[[gnu::cold]] inline std::optional<CpuQuota> cpu_quota_in(const std::string& folder) {
  const std::string numbers =
      text({read_kernel_file(folder + "/cpu.max"), read_kernel_file(folder + "/cpu.cfs_quota_us"),
            read_kernel_file(folder + "/cpu.cfs_period_us")});
  char* end = nullptr;
  const long long time = std::strtoll(numbers.c_str(), &end, 10);  // "max" or -1 where there is none
  const long long period = std::strtoll(end, nullptr, 10);
  struct stat status{};
  if (time <= 0 || period <= 0 || ::stat(folder.c_str(), &status) != 0) return std::nullopt;
  return CpuQuota{static_cast<int>(std::clamp(time / period, 1LL, 1LL << 20)), status.st_ino};
}

inline bool lists_cpu_controller(std::string_view controllers) {
  return text({",", controllers, ","}).find(",cpu,") != std::string::npos;
}

/// The least quota of a process's cgroup and those above it. `cgroups` and `mounts` are the contents of its
/// /proc/PID/cgroup and /proc/PID/mountinfo.
[[gnu::cold]] inline std::optional<CpuQuota> find_cpu_quota(std::string_view cgroups,
                                                            std::string_view mounts) {
  // A line is "ID:CONTROLLERS:PATH", with no controllers in version 2. A controller is in only one version.
  std::string_view path;
  bool is_version_1 = false;
  while (!cgroups.empty() && !is_version_1) {
    std::string_view line = take_until(cgroups, '\n');
    take_until(line, ':');
    const std::string_view controllers = take_until(line, ':');
    is_version_1 = lists_cpu_controller(controllers);
    if (is_version_1 || controllers.empty()) path = line;
  }

  std::optional<CpuQuota> least;
  while (!mounts.empty()) {
    // A line is "ID PARENT DEVICE ROOT FOLDER ... - TYPE SOURCE OPTIONS". ROOT is the cgroup at FOLDER.
    std::string_view line = take_until(mounts, '\n');
    if (line.find(is_version_1 ? " - cgroup " : " - cgroup2 ") == std::string_view::npos) continue;
    if (is_version_1 && !lists_cpu_controller(line.substr(line.rfind(' ') + 1))) continue;
    for (int field = 0; field < 3; ++field) take_until(line, ' ');
    std::string_view root = take_until(line, ' ');
    const std::string_view folder = take_until(line, ' ');
    if (root == "/") root = {};
    if (!text({path, "/"}).starts_with(text({root, "/"}))) continue;
    for (std::string_view below = path.substr(root.size());; below = below.substr(0, below.rfind('/'))) {
      const std::optional<CpuQuota> quota = cpu_quota_in(text({folder, below}));
      if (quota && (!least || quota->cpus <= least->cpus)) least = quota;
      if (!below.starts_with('/')) break;
    }
  }
  return least;
}

/// This process's, as it was at the first call.
[[gnu::cold]] inline const std::optional<CpuQuota>& own_cpu_quota() {
  static const std::optional<CpuQuota> quota =
      find_cpu_quota(read_kernel_file("/proc/self/cgroup"), read_kernel_file("/proc/self/mountinfo"));
  return quota;
}

/// The CPUs that this process and its children can keep busy.
[[gnu::cold]] inline int usable_cpus() {
  cpu_set_t allowed[8]{};
  ::sched_getaffinity(0, sizeof allowed, allowed);
  const int cpus = std::max(CPU_COUNT_S(sizeof allowed, allowed), 1);
  const std::optional<CpuQuota>& quota = own_cpu_quota();
  return quota ? std::min(cpus, quota->cpus) : cpus;
}

}  // namespace tutti::detail
