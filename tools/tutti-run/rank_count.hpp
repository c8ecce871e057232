#pragma once

#include <algorithm>
#include <string>

#include <tutti/os/cpu_quota.hpp>
#include "check/nvidia.hpp"
#include "check/probe.hpp"
#include "command_line.hpp"

namespace tutti_run {

/// The GPUs that a rank would see.
inline int count_gpus() {
  const ForkSharedArray<int> count{1};
  const std::string failure = run_probe(
      {}, probe_timeout(), [&](int, ProbeProgress& progress) { count[0] = CudaDriver{progress}.gpus; });
  if (!failure.empty())
    raise(ErrorKind::backend, {"cannot count the GPUs: ", failure, "; see tutti-run --check"});
  return count[0];
}

inline int count_cpus() { return std::min(usable_cpus(), max_local_ranks); }

/// The number of ranks for `-n gpu`, `-n cpu` or `-n auto`.
inline int count_ranks(CommandLine::Per per) {
  if (const int gpus = per == CommandLine::Per::cpu ? 0 : count_gpus(); gpus > 0) return gpus;
  if (per == CommandLine::Per::gpu)
    raise(ErrorKind::backend, {"-n gpu asks for GPUs, and there are none; see tutti-run --check"});
  return count_cpus();
}

}  // namespace tutti_run
