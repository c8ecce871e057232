#pragma once

#include <cstdint>

#include <tutti/backend/nccl/fast_path/kernel_args.hpp>

namespace tutti::detail::fast_path {

/// A barrier among the ranks' blocks of one channel, for one call. All of a block's threads call each member
/// together.
///
/// A rank arrives by writing a flag to each peer: a step number, which rises with each barrier, and the
/// call's digest, which shows a mismatch. Calls alternate, by their parity, between two staging buffers and
/// two rows of flags. A rank that has passed a barrier in one call knows that all have finished the call
/// before, so it may reuse that call's buffer, and no call needs a barrier at its end.
template <ThreadBlock Block>
class BlockBarrier {
 public:
  TUTTI_HOST_DEVICE BlockBarrier(const Block& block, const KernelArgs& args) : block_{block}, args_{args} {}

  /// False if another launch has it locked, or an earlier one failed.
  [[nodiscard]] TUTTI_HOST_DEVICE bool lock_channel() {
    const bool first = block_.thread() == 0;
    state_ = block_.broadcast(first ? block_.fetch_or(&channel_of(args_.comm.rank).state, 1) : 0);
    if (state_ % 2 == 0) return true;
    if (first) report(args_.comm.rank, KernelError::concurrent_launch);
    return false;
  }

  /// Waits for all ranks, whose blocks' earlier writes are then visible to this one. `phase` is 1, then 2.
  /// False if the communicator has failed.
  [[nodiscard]] TUTTI_HOST_DEVICE bool arrive_and_wait(std::uint32_t phase) const {
    const DeviceComm& comm = args_.comm;
    const std::uint32_t step = static_cast<std::uint32_t>(state_) + phase;
    const std::uint64_t flag = std::uint64_t{step} << 32 | args_.plan.digest;
    // A release covers the writes of the threads that a barrier has ordered before it.
    static_cast<void>(block_.all(true));
    for (std::uint32_t rank = block_.thread(); rank < comm.ranks; rank += block_.threads()) {
      if (rank != comm.rank) block_.release(&channel_of(rank).flags[parity()][comm.rank], flag);
    }
    bool arrived = true;
    for (std::uint32_t rank = block_.thread(); rank < comm.ranks; rank += block_.threads())
      arrived = arrived && (rank == comm.rank || await(rank, step));
    return block_.all(arrived);
  }

  /// A block that fails does not call this, so later launches fail too.
  TUTTI_HOST_DEVICE void unlock_channel() const {
    static_cast<void>(block_.all(true));
    if (block_.thread() == 0) block_.store(&channel_of(args_.comm.rank).state, state_ + 2);
  }

  /// This call's staging buffer in a rank's memory.
  [[nodiscard]] TUTTI_HOST_DEVICE Pack* staging_of(std::uint32_t rank) const {
    return reinterpret_cast<Pack*>(args_.comm.memory[rank] + 1) +
           (2 * block_.index() + parity()) * args_.comm.staging_packs;
  }

 private:
  static constexpr std::uint32_t spins_between_checks = 256;
  static constexpr std::uint64_t longest_wait_for_host_ns = 5'000'000'000;

  [[nodiscard]] TUTTI_HOST_DEVICE std::uint32_t parity() const { return (state_ & 2) == 0 ? 0 : 1; }

  [[nodiscard]] TUTTI_HOST_DEVICE Channel& channel_of(std::uint32_t rank) const {
    return args_.comm.memory[rank]->channels[block_.index()];
  }

  [[nodiscard]] TUTTI_HOST_DEVICE bool is_aborted() const {
    return block_.load(&args_.comm.status->abort) != 0;
  }

  /// Signed, since the clock may be set back.
  [[nodiscard]] TUTTI_HOST_DEVICE bool has_passed(std::uint64_t moment) const {
    return static_cast<std::int64_t>(block_.nanoseconds() - moment) > 0;
  }

  [[nodiscard]] TUTTI_HOST_DEVICE bool await(std::uint32_t rank, std::uint32_t step) const {
    std::uint64_t* const word = &channel_of(args_.comm.rank).flags[parity()][rank];
    std::uint64_t deadline = 0;
    for (std::uint64_t spins = 1;; ++spins) {
      const std::uint64_t flag = block_.acquire(word);
      // The rank may be a phase ahead, and steps wrap around.
      if (static_cast<std::int32_t>(static_cast<std::uint32_t>(flag >> 32) - step) >= 0)
        return static_cast<std::uint32_t>(flag) == args_.plan.digest || report(rank, KernelError::mismatch);
      block_.pause();
      // The clock and host memory are slow to read.
      if (spins % spins_between_checks != 0) continue;
      if (is_aborted()) return false;
      if (spins == spins_between_checks) deadline = block_.nanoseconds() + args_.comm.timeout_ns;
      if (has_passed(deadline)) return report(rank, KernelError::timeout);
    }
  }

  /// Blocks the stream until the host has failed the communicator, so that whoever waits for the stream
  /// gets an error and not an unfinished result. Returns false.
  TUTTI_HOST_DEVICE bool report(std::uint32_t rank, KernelError error) const {
    block_.release(&args_.comm.status->errors[rank], static_cast<std::uint64_t>(error));
    const std::uint64_t deadline = block_.nanoseconds() + longest_wait_for_host_ns;
    while (!is_aborted() && !has_passed(deadline)) block_.pause();
    return false;
  }

  const Block& block_;
  const KernelArgs& args_;
  std::uint64_t state_ = 0;
};

}  // namespace tutti::detail::fast_path
