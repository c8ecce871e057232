#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include "cpu_topology.hpp"

// Divides CPUs among ranks. No two ranks share a CPU, and none share a core while there is a core for each.
namespace tutti_run {

/// CPUs that belong together, such as those of a core or of a node.
using CpuGroup = std::span<const Cpu>;

/// The runs of sorted `cpus` in which `level` is the same.
inline std::vector<CpuGroup> group_by(CpuGroup cpus, int Cpu::* level) {
  std::vector<CpuGroup> groups;
  for (auto first = cpus.begin(); first != cpus.end();) {
    const auto last =
        std::find_if(first, cpus.end(), [&](const Cpu& cpu) { return cpu.*level != *first.*level; });
    groups.emplace_back(std::exchange(first, last), last);
  }
  return groups;
}

/// Gives each of `ranks` more ranks a run of whole groups. The first get one more where they do not divide.
inline void add_shares(std::vector<CpuIds>& shares, std::span<const CpuGroup> groups, std::size_t ranks) {
  for (; ranks > 0; --ranks) {
    const std::size_t count = (groups.size() + ranks - 1) / ranks;
    CpuIds& share = shares.emplace_back();
    for (const CpuGroup group : groups.first(count)) {
      for (const Cpu& cpu : group) share.push_back(cpu.id);
    }
    std::ranges::sort(share);
    groups = groups.subspan(count);
  }
}

/// Each group's number of ranks. A group has room for as many as it has `parts`, and gets one before any
/// gets a second. Each further rank goes where it leaves the most parts for a rank.
inline std::vector<std::size_t> apportion(const std::vector<std::vector<CpuGroup>>& parts,
                                          std::size_t ranks) {
  std::vector<std::size_t> counts(parts.size(), 1);
  for (std::size_t placed = parts.size(); placed < ranks; ++placed) {
    std::size_t best = 0;
    for (std::size_t group = 1; group < parts.size(); ++group) {
      if (parts[group].size() * (counts[best] + 1) > parts[best].size() * (counts[group] + 1)) best = group;
    }
    ++counts[best];
  }
  return counts;
}

/// Each rank's CPUs: whole nodes if there are enough, else whole cores of one node, else CPUs of one core.
/// Neighbouring ranks get neighbouring shares. More ranks than CPUs is an ArgumentError.
inline std::vector<CpuIds> share_cpus(std::vector<Cpu> cpus, std::size_t ranks) {
  if (ranks > cpus.size()) {
    raise(ErrorKind::argument,
          {"--bind-to core needs a CPU for each of the ", ranks, " ranks, but tutti-run may use only ",
           cpus.size(), ": start fewer, or leave the option out"});
  }
  std::ranges::sort(cpus);
  std::vector<CpuGroup> groups = group_by(cpus, &Cpu::node);
  std::vector<CpuIds> shares;
  if (ranks <= groups.size()) {
    add_shares(shares, groups, ranks);
    return shares;
  }

  std::vector<CpuGroup> cores = group_by(cpus, &Cpu::core);
  const bool splits_cores = ranks > cores.size();
  if (splits_cores) groups = std::move(cores);
  std::vector<std::vector<CpuGroup>> parts;
  for (const CpuGroup group : groups) parts.push_back(group_by(group, splits_cores ? &Cpu::id : &Cpu::core));
  const std::vector<std::size_t> counts = apportion(parts, ranks);
  for (std::size_t group = 0; group < parts.size(); ++group) add_shares(shares, parts[group], counts[group]);
  return shares;
}

}  // namespace tutti_run
