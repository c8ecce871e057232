#pragma once

#include <cstdint>

#include <tutti/backend/nccl/fast_path/block_barrier.hpp>

namespace tutti::detail::fast_path {

/// The sum of one value of each rank's pack, in rank order. If `scaled`, each is first divided by
/// `max_ranks`.
template <DType dtype, bool scaled, ThreadBlock Block>
TUTTI_HOST_DEVICE float add_values(const Block& block, std::uint32_t ranks, const Pack (&packs)[max_ranks],
                                   std::uint32_t word, std::uint32_t which) {
  float total = 0;
  for (std::uint32_t rank = 0; rank < max_ranks; ++rank) {
    float next = nccl::value_in<dtype>(block, packs[rank].words[word], which);
    if (scaled) next = block.multiply(next, 1.0F / max_ranks);
    if (rank < ranks) total = rank == 0 ? next : block.add(total, next);
  }
  return total;
}

/// Adds in float32 and in rank order, and rounds once, so that all ranks get the same bits.
template <DType dtype, ThreadBlock Block>
TUTTI_HOST_DEVICE Pack sum_of(const Block& block, const KernelArgs& args, const Pack (&packs)[max_ranks]) {
  constexpr std::uint32_t values_per_word = dtype == DType::float32 ? 1 : 2;
  Pack sum{};
  for (std::uint32_t value = 0; value < 4 * values_per_word; ++value) {
    const std::uint32_t word = value / values_per_word;
    const std::uint32_t which = value % values_per_word;
    float total = add_values<dtype, false>(block, args.comm.ranks, packs, word, which);
    if (args.plan.averages) {
      // The average of finite values is finite, though their sum may not be.
      const bool overflows = dtype != DType::float16 &&
                             (detail::with_bits_of<std::uint32_t>(total) & 0x7FFF'FFFF) >= 0x7F80'0000;
      if (overflows) total = add_values<dtype, true>(block, args.comm.ranks, packs, word, which);
      total = block.divide(total, static_cast<float>(args.comm.ranks));
      if (overflows) total = block.multiply(total, max_ranks);
    }
    sum.words[word] |= nccl::bits_of<dtype>(block, total) << 16 * which;
  }
  return sum;
}

/// The sum of one pack of every rank's staging buffer.
template <ThreadBlock Block>
TUTTI_HOST_DEVICE Pack sum_over_ranks(const Block& block, const KernelArgs& args,
                                      const BlockBarrier<Block>& barrier, std::uint32_t index) {
  // All loads are under way before the first is needed. A constant bound keeps them in registers.
  Pack packs[max_ranks]{};
  for (std::uint32_t rank = 0; rank < max_ranks; ++rank) {
    if (rank < args.comm.ranks) packs[rank] = barrier.staging_of(rank)[index];
  }
  if (args.plan.dtype == DType::float16) return sum_of<DType::float16>(block, args, packs);
  if (args.plan.dtype == DType::bfloat16) return sum_of<DType::bfloat16>(block, args, packs);
  return sum_of<DType::float32>(block, args, packs);
}

}  // namespace tutti::detail::fast_path
