#pragma once

#include <cstdint>

#include <tutti/backend/nccl/fast_path/packing.hpp>
#include <tutti/backend/nccl/fast_path/sums.hpp>
#include <tutti/backend/nccl/fast_path/visit.hpp>

namespace tutti::detail::fast_path {

/// The kernel's body. A block packs its share of the inputs into its slab, meets the other ranks, and unpacks
/// from their slabs into the outputs. Only slabs are shared, so the tensors may be anywhere, and in place.
template <ThreadBlock Block>
class Exchange {
 public:
  TUTTI_IN_KERNEL Exchange(const Block& block, const Job& job)
      : block_{block},
        job_{job},
        visit_{block, job},
        first_{least(block.index() * job.plan.share, job.plan.packs)},
        count_{least(job.plan.share, job.plan.packs - first_)} {}

  TUTTI_IN_KERNEL void run() {
    if (!visit_.enter()) return;
    pack();
    if (!visit_.meet(1)) return;
    const Algorithm algorithm = job_.plan.algorithm;
    algorithm == Algorithm::all_gather ? join() : reduce();
    if (algorithm == Algorithm::two_passes) {
      if (!visit_.meet(2)) return;
      collect();
    }
    visit_.leave();
  }

 private:
  static TUTTI_IN_KERNEL std::uint32_t least(std::uint32_t a, std::uint32_t b) { return a < b ? a : b; }

  /// In two passes, the packs that one rank reduces for all.
  [[nodiscard]] TUTTI_IN_KERNEL std::uint32_t portion() const {
    return (count_ + job_.wiring.ranks - 1) / job_.wiring.ranks;
  }

  /// Each rank starts with itself, so that they do not all read from one at once.
  [[nodiscard]] TUTTI_IN_KERNEL std::uint32_t rank_in_turn(std::uint32_t turn) const {
    return (job_.wiring.rank + turn) % job_.wiring.ranks;
  }

  TUTTI_IN_KERNEL void pack() const {
    const bool cuts = job_.plan.algorithm == Algorithm::reduce_scatter;
    Pack* const slab = visit_.slab_of(job_.wiring.rank);
    const std::uint32_t end = cuts ? count_ * job_.wiring.ranks : count_;
    for (std::uint32_t at = block_.thread(); at < end; at += block_.threads()) {
      slab[at] = cuts ? in_part(job_, job_.plan.tensors[0].in, at / count_, first_ + at % count_).read()
                      : read_input(job_.plan, first_ + at);
    }
  }

  TUTTI_IN_KERNEL void reduce() const {
    const std::uint32_t rank = job_.wiring.rank;
    const bool for_all = job_.plan.algorithm == Algorithm::two_passes;
    const std::uint32_t part = job_.plan.algorithm == Algorithm::reduce_scatter ? rank * count_ : 0;
    const std::uint32_t begin = for_all ? rank * portion() : 0;
    const std::uint32_t end = for_all ? least(begin + portion(), count_) : count_;
    for (std::uint32_t at = begin + block_.thread(); at < end; at += block_.threads()) {
      const Pack sum = sum_over_ranks(block_, job_, visit_, part + at);
      if (for_all) {
        visit_.slab_of(rank)[at] = sum;  // no other rank reads this portion before the second meeting
      } else {
        write_output(job_.plan, first_ + at, sum);
      }
    }
  }

  TUTTI_IN_KERNEL void collect() const {
    const std::uint32_t each = portion();
    for (std::uint32_t item = block_.thread(); item < each * job_.wiring.ranks; item += block_.threads()) {
      const std::uint32_t rank = rank_in_turn(item / each);
      const std::uint32_t at = rank * each + item % each;
      if (at < count_) write_output(job_.plan, first_ + at, visit_.slab_of(rank)[at]);
    }
  }

  TUTTI_IN_KERNEL void join() const {
    for (std::uint32_t item = block_.thread(); item < count_ * job_.wiring.ranks; item += block_.threads()) {
      const std::uint32_t rank = rank_in_turn(item / count_);
      const std::uint32_t at = item % count_;
      in_part(job_, job_.plan.tensors[0].out, rank, first_ + at).write(visit_.slab_of(rank)[at]);
    }
  }

  const Block& block_;
  const Job& job_;
  Visit<Block> visit_;
  std::uint32_t first_;  // this block's share of the packs
  std::uint32_t count_;
};

}  // namespace tutti::detail::fast_path
