#pragma once

#include <cstdint>

#include <tutti/backend/nccl/fast_path/block_barrier.hpp>
#include <tutti/backend/nccl/fast_path/packing.hpp>
#include <tutti/backend/nccl/fast_path/sums.hpp>
#include <tutti/backend/nccl/kernels/block_group.hpp>

namespace tutti::detail::fast_path {

/// A block packs its range of the inputs into its staging buffer, passes a barrier, and reduces or gathers
/// from all ranks' staging buffers into the outputs. Only those buffers are shared, so the tensors may be
/// anywhere, and in place.
template <ThreadBlock Block>
class KernelBody {
 public:
  TUTTI_HOST_DEVICE KernelBody(const Block& block, const KernelArgs& args)
      : block_{block},
        args_{args},
        barrier_{block, args},
        first_{least(block.index() * args.plan.packs_per_block, args.plan.packs)},
        count_{least(args.plan.packs_per_block, args.plan.packs - first_)} {}

  /// False if the communicator has failed.
  TUTTI_HOST_DEVICE bool run() {
    if (!barrier_.lock_channel()) return false;
    pack();
    if (!barrier_.arrive_and_wait(1)) return false;
    const Algorithm algorithm = args_.plan.algorithm;
    algorithm == Algorithm::all_gather ? all_gather() : reduce();
    if (algorithm == Algorithm::two_shot) {
      if (!barrier_.arrive_and_wait(2)) return false;
      gather_sums();
    }
    barrier_.unlock_channel();
    return true;
  }

  /// For a plan in which each block has whole rows. The barrier of `unlock_channel` shows all of them to all
  /// of its threads.
  template <RowKernel Epilogue>
  TUTTI_HOST_DEVICE void run(const Epilogue& epilogue) {
    if (!run()) return;
    const std::uint32_t row_packs = args_.plan.row_bytes / pack_bytes;
    for (std::uint32_t row = first_ / row_packs; row < (first_ + count_) / row_packs; ++row)
      epilogue(nccl::BlockGroup<Block>{block_}, row);
  }

 private:
  static TUTTI_HOST_DEVICE std::uint32_t least(std::uint32_t a, std::uint32_t b) { return a < b ? a : b; }

  /// In a two-shot all-reduce, the packs that one rank reduces for all.
  [[nodiscard]] TUTTI_HOST_DEVICE std::uint32_t portion() const {
    return (count_ + args_.comm.ranks - 1) / args_.comm.ranks;
  }

  /// Each rank starts with itself, so that they do not all read from one at once.
  [[nodiscard]] TUTTI_HOST_DEVICE std::uint32_t rotated_rank(std::uint32_t offset) const {
    return (args_.comm.rank + offset) % args_.comm.ranks;
  }

  TUTTI_HOST_DEVICE void pack() const {
    const bool scatters = args_.plan.algorithm == Algorithm::reduce_scatter;
    Pack* const staging = barrier_.staging_of(args_.comm.rank);
    const std::uint32_t end = scatters ? count_ * args_.comm.ranks : count_;
    for (std::uint32_t at = block_.thread(); at < end; at += block_.threads()) {
      staging[at] =
          scatters ? cursor_in_part(args_, args_.plan.tensors[0].in, at / count_, first_ + at % count_).read()
                   : read_input(args_.plan, first_ + at);
    }
  }

  TUTTI_HOST_DEVICE void reduce() const {
    const std::uint32_t rank = args_.comm.rank;
    const bool two_shot = args_.plan.algorithm == Algorithm::two_shot;
    const std::uint32_t part = args_.plan.algorithm == Algorithm::reduce_scatter ? rank * count_ : 0;
    const std::uint32_t begin = two_shot ? rank * portion() : 0;
    const std::uint32_t end = two_shot ? least(begin + portion(), count_) : count_;
    for (std::uint32_t at = begin + block_.thread(); at < end; at += block_.threads()) {
      const Pack sum = sum_over_ranks(block_, args_, barrier_, part + at);
      if (two_shot) {
        barrier_.staging_of(rank)[at] = sum;  // no other rank reads this portion before the second barrier
      } else {
        write_output(args_.plan, first_ + at, sum);
      }
    }
  }

  TUTTI_HOST_DEVICE void gather_sums() const {
    const std::uint32_t each = portion();
    for (std::uint32_t item = block_.thread(); item < each * args_.comm.ranks; item += block_.threads()) {
      const std::uint32_t rank = rotated_rank(item / each);
      const std::uint32_t at = rank * each + item % each;
      if (at < count_) write_output(args_.plan, first_ + at, barrier_.staging_of(rank)[at]);
    }
  }

  TUTTI_HOST_DEVICE void all_gather() const {
    for (std::uint32_t item = block_.thread(); item < count_ * args_.comm.ranks; item += block_.threads()) {
      const std::uint32_t rank = rotated_rank(item / count_);
      const std::uint32_t at = item % count_;
      cursor_in_part(args_, args_.plan.tensors[0].out, rank, first_ + at)
          .write(barrier_.staging_of(rank)[at]);
    }
  }

  const Block& block_;
  const KernelArgs& args_;
  BlockBarrier<Block> barrier_;
  std::uint32_t first_;  // this block's range of the packs
  std::uint32_t count_;
};

}  // namespace tutti::detail::fast_path
