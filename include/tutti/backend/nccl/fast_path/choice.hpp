#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include <tutti/backend/nccl/fast_path/job.hpp>
#include <tutti/core/comm_info.hpp>
#include <tutti/core/signature.hpp>

// Whether the kernel or NCCL runs a call. Nothing here depends on what only one rank knows, such as a
// pointer's alignment or whether its stream is being captured, so all ranks choose alike.
namespace tutti::detail::fast_path {

/// The most that `Limits::max_bytes` can be, which keeps the kernel's offsets within 32 bits.
inline constexpr std::size_t largest_limit = std::size_t{1} << 30;

/// How a rank reaches another's memory, from worst to best.
enum class Path : std::uint8_t { none, other_machine, same_gpu, forbidden, pcie, nvlink };

/// What a rank has found out about its GPU.
struct Survey {
  std::uint32_t multiprocessors = 0;  ///< 0 if the GPU cannot take part
  Path paths[max_ranks]{};
};

/// Why the kernel is of no use to so many ranks, or nothing.
inline std::string objection_to_size(int ranks) {
  if (ranks >= 2 && to_size(ranks) <= max_ranks) return {};
  return text({"it takes 2 to ", max_ranks, " ranks, and the communicator has ", ranks});
}

/// Why the kernel is of no use on these GPUs, or nothing.
inline std::string objection_to(std::span<const Survey> surveys, bool any_topology) {
  for (std::size_t rank = 0; rank < surveys.size(); ++rank) {
    if (surveys[rank].multiprocessors == 0)
      return text({"rank ", rank, " cannot load the kernel or allocate its memory"});
  }
  // Every rank reads from all others at once, which a shared PCIe bus does worse than NCCL's ring.
  const Path worst = any_topology ? Path::same_gpu : surveys.size() == 2 ? Path::pcie : Path::nvlink;
  for (std::size_t rank = 0; rank < surveys.size(); ++rank) {
    for (std::size_t other = 0; other < surveys.size(); ++other) {
      const Path path = surveys[rank].paths[other];
      constexpr const char* faults[] = {
          " cannot map each other's memory", " are on different machines", " share a GPU",
          " are kept from each other's memory by NCCL_P2P_DISABLE", " are not known to be joined by NVLink"};
      if (other != rank && path < worst)
        return text({"ranks ", rank, " and ", other, faults[static_cast<std::size_t>(path)]});
    }
  }
  return {};
}

/// As many blocks as every GPU can hold at once, for all of its ranks. With more, those that run could be
/// waiting for those that cannot start.
inline std::uint32_t lanes_for(std::span<const Survey> surveys) {
  std::uint32_t lanes = max_lanes;
  for (const Survey& survey : surveys) {
    const auto sharers = static_cast<std::uint32_t>(std::ranges::count(survey.paths, Path::same_gpu));
    lanes = std::min(lanes, survey.multiprocessors / std::max(sharers, 1U));
  }
  return std::max(lanes, 1U);
}

/// One pass reads every rank's whole input. Two read a share of each, and then the sums, but meet twice.
constexpr std::size_t default_two_pass_bytes(int ranks) {
  return ranks <= 2 ? SIZE_MAX : std::size_t{ranks <= 4 ? 512U : 256U} << 10;
}

/// What the ranks have settled.
struct Limits {
  std::uint32_t ranks = 0;
  std::uint32_t lanes = 0;  ///< 0 if the kernel is not used
  std::uint32_t threads = 0;
  std::size_t max_bytes = 0;
  std::size_t two_pass_bytes = 0;

  /// Room for a block's share of any call: of the largest, with its padding, or a pack for each thread and
  /// rank. It is whole cache lines.
  [[nodiscard]] constexpr std::uint32_t slab_packs() const {
    const auto largest = static_cast<std::uint32_t>(max_bytes / pack_bytes) + max_tensors;
    return (largest / lanes + (threads + 3) * ranks + 7) / 8 * 8;
  }

  [[nodiscard]] constexpr std::size_t memory_bytes() const {
    return sizeof(Lanes) + std::size_t{2} * lanes * slab_packs() * pack_bytes;
  }
};

constexpr bool kernel_can_run(const Op& op) {
  const bool is_float =
      op.dtype == DType::float32 || op.dtype == DType::float16 || op.dtype == DType::bfloat16;
  return op.kind == Kind::all_gather ||
         (is_float && (op.reduction == Reduction::sum || op.reduction == Reduction::avg));
}

/// The plan for validated `ops`: an all-gather, a reduce-scatter, or all-reduces with one reduction.
inline Plan choose(std::span<const Op> ops, const Limits& limits) {
  if (limits.lanes == 0 || ops.empty() || ops.size() > max_tensors || !kernel_can_run(ops[0])) return {};
  std::size_t bytes = 0;
  for (const Op& op : ops) {
    bytes += std::max(op.in.bytes, op.out.bytes);
    if (bytes > limits.max_bytes || op.dtype != ops[0].dtype) return {};
  }
  if (bytes == 0) return {};

  const auto divide_up = [](std::uint32_t amount, std::uint32_t by) { return (amount + by - 1) / by; };
  Plan plan{};
  std::uint64_t digest = 0;
  for (const Op& op : ops) {
    const Signature signature{op, static_cast<int>(limits.ranks)};
    digest = mix(mix(mix(digest, signature.call), signature.bytes), signature.rows);
    const auto part = static_cast<std::uint32_t>(signature.bytes);
    if (part != 0) plan.tensors[plan.tensor_count++] = {op.in.data, op.out.data, part, plan.packs};
    plan.packs += divide_up(part, pack_bytes);
  }
  const Op& op = ops[0];
  plan.algorithm = op.kind == Kind::all_gather       ? Algorithm::all_gather
                   : op.kind == Kind::reduce_scatter ? Algorithm::reduce_scatter
                   : bytes < limits.two_pass_bytes   ? Algorithm::one_pass
                                                     : Algorithm::two_passes;
  plan.dtype = op.dtype;
  plan.averages = op.reduction == Reduction::avg;
  plan.blocks = std::min(limits.lanes, divide_up(plan.packs, limits.threads));
  plan.share = divide_up(plan.packs, plan.blocks);
  plan.row_bytes = static_cast<std::uint32_t>(plan.tensors[0].bytes / std::max(op.in.rows, op.out.rows));
  plan.digest = static_cast<std::uint32_t>(digest ^ digest >> 32);
  return plan;
}

}  // namespace tutti::detail::fast_path
