#pragma once

#include <array>
#include <cstddef>
#include <vector>

#include <sched.h>

#include "namespace.hpp"

// The CPUs that the calling thread may run on. A child inherits them.
namespace tutti_run {

/// In ascending order.
using CpuIds = std::vector<int>;

/// Linux has at most 8,192 CPUs.
using AffinityMask = std::array<cpu_set_t, 8192 / CPU_SETSIZE>;

inline CpuIds get_affinity() {
  AffinityMask mask{};
  if (::sched_getaffinity(0, sizeof mask, mask.data()) != 0) raise_errno({"read the affinity mask"});
  CpuIds ids;
  for (std::size_t id = 0; id < 8 * sizeof mask; ++id) {
    if (CPU_ISSET_S(id, sizeof mask, mask.data())) ids.push_back(static_cast<int>(id));
  }
  return ids;
}

inline void set_affinity(const CpuIds& ids) {
  AffinityMask mask{};
  for (const int id : ids) CPU_SET_S(static_cast<std::size_t>(id), sizeof mask, mask.data());
  if (::sched_setaffinity(0, sizeof mask, mask.data()) != 0) raise_errno({"set the affinity mask"});
}

}  // namespace tutti_run
