#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include <tutti/backend/nccl/fast_path/kernel_args.hpp>
#include <tutti/core/ranks.hpp>

// Whether the kernel suits the ranks' GPUs. Every rank judges the same gathered facts, so all decide alike.
namespace tutti::detail::fast_path {

/// How a rank reaches another's memory, from worst to best.
enum class PathType : std::uint8_t { none, other_machine, same_gpu, forbidden, pcie, nvlink };

/// One rank's GPU, and its path to each rank's.
struct GpuTopology {
  std::uint32_t multiprocessors = 0;  ///< 0 if the GPU cannot take part
  PathType paths[max_ranks]{};
};

/// Why the kernel is disabled for this number of ranks; empty if it is not.
inline std::string disabled_reason_for_size(int ranks) {
  if (ranks >= 2 && to_size(ranks) <= max_ranks) return {};
  return text({"it takes 2 to ", max_ranks, " ranks, and the communicator has ", ranks});
}

/// Why the kernel is disabled on these GPUs; empty if it is not.
inline std::string disabled_reason_for(std::span<const GpuTopology> gpus, bool any_topology) {
  for (std::size_t rank = 0; rank < gpus.size(); ++rank) {
    if (gpus[rank].multiprocessors == 0)
      return text({"rank ", rank, " cannot load the kernel or allocate its memory"});
  }
  // Every rank reads from all others at once, which a shared PCIe bus does worse than NCCL's ring.
  const PathType worst = any_topology       ? PathType::same_gpu
                         : gpus.size() == 2 ? PathType::pcie
                                            : PathType::nvlink;
  for (std::size_t rank = 0; rank < gpus.size(); ++rank) {
    for (std::size_t other = 0; other < gpus.size(); ++other) {
      const PathType path = gpus[rank].paths[other];
      constexpr const char* reasons[] = {
          " cannot map each other's memory", " are on different machines", " share a GPU",
          " are kept from each other's memory by NCCL_P2P_DISABLE", " are not known to be joined by NVLink"};
      if (other != rank && path < worst)
        return text({"ranks ", rank, " and ", other, reasons[static_cast<std::size_t>(path)]});
    }
  }
  return {};
}

/// As many blocks as every GPU can hold at once, for all of its ranks. With more, those that run could be
/// waiting for those that cannot start.
inline std::uint32_t channel_count(std::span<const GpuTopology> gpus) {
  std::uint32_t channels = max_channels;
  for (const GpuTopology& gpu : gpus) {
    const auto sharers = static_cast<std::uint32_t>(std::ranges::count(gpu.paths, PathType::same_gpu));
    channels = std::min(channels, gpu.multiprocessors / std::max(sharers, 1U));
  }
  return std::max(channels, 1U);
}

}  // namespace tutti::detail::fast_path
