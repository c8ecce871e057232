#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>

#include <tutti/backend/nccl/fast_path/kernel_args.hpp>
#include <tutti/core/signature.hpp>

// Whether the kernel or NCCL runs a call. Nothing here depends on what only one rank knows, such as a
// pointer's alignment or whether its stream is being captured, so all ranks choose alike.
namespace tutti::detail::fast_path {

/// The most that `KernelConfig::max_bytes` can be, which keeps the kernel's offsets within 32 bits.
inline constexpr std::size_t max_bytes_limit = std::size_t{1} << 30;

/// Two-shot reads less than one-shot on over two ranks, but has a second barrier.
constexpr std::size_t default_two_shot_bytes(int ranks) {
  return ranks <= 2 ? SIZE_MAX : std::size_t{ranks <= 4 ? 512U : 256U} << 10;
}

/// What the ranks have agreed on for all calls.
struct KernelConfig {
  std::uint32_t ranks = 0;
  std::uint32_t channels = 0;
  std::uint32_t threads = 0;
  std::size_t max_bytes = 0;
  std::size_t two_shot_bytes = 0;

  /// Room for a block's part of any call: of the largest, with its padding, or a pack for each thread and
  /// rank. It is whole cache lines.
  [[nodiscard]] constexpr std::uint32_t staging_packs() const {
    const auto largest = static_cast<std::uint32_t>(max_bytes / pack_bytes) + max_tensors;
    return (largest / channels + (threads + 3) * ranks + 7) / 8 * 8;
  }

  [[nodiscard]] constexpr std::size_t memory_bytes() const {
    return sizeof(BarrierFlagTable) + std::size_t{2} * channels * staging_packs() * pack_bytes;
  }
};

constexpr bool kernel_can_run(const Op& op) {
  const bool is_float =
      op.dtype == DType::float32 || op.dtype == DType::float16 || op.dtype == DType::bfloat16;
  const bool is_sum =
      (op.reduction == Reduction::sum || op.reduction == Reduction::avg) && op.kernel.scaling == nullptr;
  return op.kind == Kind::all_gather ||
         ((op.kind == Kind::all_reduce || op.kind == Kind::reduce_scatter) && is_float && is_sum);
}

/// The plan for validated, independent `ops` of one kind and one reduction.
inline Plan make_plan(std::span<const Op> ops, const KernelConfig& config) {
  if (ops.empty() || !kernel_can_run(ops[0])) return {};
  if (ops.size() > (ops[0].kind == Kind::all_reduce ? max_tensors : 1)) return {};
  std::size_t bytes = 0;
  for (const Op& op : ops) {
    bytes += std::max(op.in.bytes, op.out.bytes);
    if (bytes > config.max_bytes || op.dtype != ops[0].dtype) return {};
  }
  if (bytes == 0) return {};

  const auto divide_up = [](std::uint32_t amount, std::uint32_t by) { return (amount + by - 1) / by; };
  Plan plan{};
  std::uint64_t digest = 0;
  for (const Op& op : ops) {
    const Signature signature{op, static_cast<int>(config.ranks)};
    digest = mix(mix(mix(digest, signature.call), signature.bytes), signature.shape);
    const auto part = static_cast<std::uint32_t>(signature.bytes);
    if (part != 0) plan.tensors[plan.tensor_count++] = {op.in.data, op.out.data, part, plan.packs};
    plan.packs += divide_up(part, pack_bytes);
  }
  const Op& op = ops[0];
  plan.algorithm = op.kind == Kind::all_gather       ? Algorithm::all_gather
                   : op.kind == Kind::reduce_scatter ? Algorithm::reduce_scatter
                   : bytes < config.two_shot_bytes   ? Algorithm::one_shot
                                                     : Algorithm::two_shot;
  plan.dtype = op.dtype;
  plan.averages = op.reduction == Reduction::avg;
  plan.blocks = std::min(config.channels, divide_up(plan.packs, config.threads));
  plan.packs_per_block = divide_up(plan.packs, plan.blocks);
  plan.row_bytes = static_cast<std::uint32_t>(plan.tensors[0].bytes / std::max(op.in.rows, op.out.rows));
  plan.digest = static_cast<std::uint32_t>(digest ^ digest >> 32);
  return plan;
}

/// The plan for an all-reduce of `rows` rows that gives each block whole ones, if they are whole packs and
/// fit.
inline Plan make_plan_by_rows(const Op& op, std::size_t rows, const KernelConfig& config) {
  Plan plan = make_plan({&op, 1}, config);
  if (plan.algorithm == Algorithm::nccl || op.in.bytes / rows % pack_bytes != 0) return {};
  const std::size_t rows_per_block = (rows + config.channels - 1) / config.channels;
  plan.row_bytes = static_cast<std::uint32_t>(op.in.bytes / rows);
  plan.packs_per_block = static_cast<std::uint32_t>(rows_per_block * plan.row_bytes / pack_bytes);
  plan.blocks = static_cast<std::uint32_t>((rows + rows_per_block - 1) / rows_per_block);
  return plan.packs_per_block <= config.staging_packs() ? plan : Plan{};
}

}  // namespace tutti::detail::fast_path
