#pragma once

#include <cstdint>

#include <tutti/backend/nccl/fast_path/job.hpp>

namespace tutti::detail::fast_path {

/// A block's stay in its lane for one call. All of the block's threads make each call here together.
///
/// Calls take turns between two slabs and two rows of flags. A rank that has met the others in one call knows
/// that they have finished the one before, so it may reuse that call's slab, and no call ends with a meeting.
template <ThreadBlock Block>
class Visit {
 public:
  TUTTI_IN_KERNEL Visit(const Block& block, const Job& job) : block_{block}, job_{job} {}

  /// False if another launch is in the lane, or an earlier one failed there.
  [[nodiscard]] TUTTI_IN_KERNEL bool enter() {
    const bool first = block_.thread() == 0;
    state_ = block_.from_first(first ? block_.fetch_or(&lane_of(job_.wiring.rank).state, 1) : 0);
    if (state_ % 2 == 0) return true;
    if (first) give_up(job_.wiring.rank, Trouble::overlapped);
    return false;
  }

  /// Waits for all ranks, whose blocks' earlier writes are then visible to this one. `phase` is 1, then 2.
  /// False if the communicator has failed.
  [[nodiscard]] TUTTI_IN_KERNEL bool meet(std::uint32_t phase) const {
    const Wiring& wiring = job_.wiring;
    const std::uint32_t step = static_cast<std::uint32_t>(state_) + phase;
    const std::uint64_t flag = std::uint64_t{step} << 32 | job_.plan.digest;
    // A release covers the writes of the threads that a barrier has ordered before it.
    static_cast<void>(block_.all(true));
    for (std::uint32_t rank = block_.thread(); rank < wiring.ranks; rank += block_.threads()) {
      if (rank != wiring.rank) block_.release(&lane_of(rank).flags[parity()][wiring.rank], flag);
    }
    bool met = true;
    for (std::uint32_t rank = block_.thread(); rank < wiring.ranks; rank += block_.threads())
      met = met && (rank == wiring.rank || await(rank, step));
    return block_.all(met);
  }

  /// A block that fails does not leave, so its lane stays shut.
  TUTTI_IN_KERNEL void leave() const {
    static_cast<void>(block_.all(true));
    if (block_.thread() == 0) block_.store(&lane_of(job_.wiring.rank).state, state_ + 2);
  }

  /// This call's slab in a rank's memory.
  [[nodiscard]] TUTTI_IN_KERNEL Pack* slab_of(std::uint32_t rank) const {
    return reinterpret_cast<Pack*>(job_.wiring.memory[rank] + 1) +
           (2 * block_.index() + parity()) * job_.wiring.slab_packs;
  }

 private:
  static constexpr std::uint32_t spins_between_looks = 256;
  static constexpr std::uint64_t longest_wait_for_host_ns = 5'000'000'000;

  [[nodiscard]] TUTTI_IN_KERNEL std::uint32_t parity() const { return (state_ & 2) == 0 ? 0 : 1; }

  [[nodiscard]] TUTTI_IN_KERNEL Lane& lane_of(std::uint32_t rank) const {
    return job_.wiring.memory[rank]->lanes[block_.index()];
  }

  [[nodiscard]] TUTTI_IN_KERNEL bool is_stopped() const {
    return block_.load(&job_.wiring.notices->stop) != 0;
  }

  /// Signed, since the clock may be set back.
  [[nodiscard]] TUTTI_IN_KERNEL bool has_passed(std::uint64_t moment) const {
    return static_cast<std::int64_t>(block_.nanoseconds() - moment) > 0;
  }

  [[nodiscard]] TUTTI_IN_KERNEL bool await(std::uint32_t rank, std::uint32_t step) const {
    std::uint64_t* const word = &lane_of(job_.wiring.rank).flags[parity()][rank];
    std::uint64_t deadline = 0;
    for (std::uint64_t spins = 1;; ++spins) {
      const std::uint64_t flag = block_.acquire(word);
      // The rank may be a phase ahead, and steps wrap around.
      if (static_cast<std::int32_t>(static_cast<std::uint32_t>(flag >> 32) - step) >= 0)
        return static_cast<std::uint32_t>(flag) == job_.plan.digest || give_up(rank, Trouble::disagrees);
      block_.pause();
      // The clock and host memory are slow to read.
      if (spins % spins_between_looks != 0) continue;
      if (is_stopped()) return false;
      if (spins == spins_between_looks) deadline = block_.nanoseconds() + job_.wiring.patience_ns;
      if (has_passed(deadline)) return give_up(rank, Trouble::absent);
    }
  }

  /// Holds the stream up until the host has failed the communicator, so that whoever waits for the stream
  /// gets an error and not an unfinished result. Returns false.
  TUTTI_IN_KERNEL bool give_up(std::uint32_t rank, Trouble trouble) const {
    block_.release(&job_.wiring.notices->troubles[rank], static_cast<std::uint64_t>(trouble));
    const std::uint64_t deadline = block_.nanoseconds() + longest_wait_for_host_ns;
    while (!is_stopped() && !has_passed(deadline)) block_.pause();
    return false;
  }

  const Block& block_;
  const Job& job_;
  std::uint64_t state_ = 0;
};

}  // namespace tutti::detail::fast_path
