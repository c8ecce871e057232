#pragma once

#include <algorithm>
#include <cstddef>
#include <mutex>
#include <span>
#include <vector>

#include <tutti/backend/cpu/partitioned_region.hpp>
#include <tutti/backend/mpi/tree_round.hpp>

namespace tutti::detail::mpi {

/// The collectives that take one TreeRound. Inputs go up unreduced, as partial sums of subtrees would not be
/// in rank order. Rank 0 reduces them, all of the result goes down, and each rank keeps its part.
class TreeAlgorithms {
 public:
  explicit TreeAlgorithms(MpiContext& context)
      : round{context},
        context_{context},
        rank_{context.info.rank},
        size_{context.info.size},
        sources_(to_size(size_)) {}

  TreeRound round;

  /// The largest buffer that the tree reduces. It keeps what rank 0 gathers to about 1 MiB.
  static constexpr std::size_t max_reduced_bytes(int ranks) {
    return std::clamp(std::size_t{1 << 20} / to_size(ranks), small_part_bytes, std::size_t{16 << 10});
  }

  /// Whether the tree suits `op`, whose `part_bytes` are `part`.
  [[nodiscard]] bool takes(const Op& op, std::size_t part) const {
    if (op.kind == Kind::all_to_all) return false;
    if (reduces(op.kind)) return op.in.bytes <= max_reduced_bytes(size_);
    if (op.kind == Kind::broadcast) return part <= max_moved_bytes;
    return part <= std::max(small_part_bytes, max_moved_bytes / to_size(size_));
  }

  void run(const Op& op, const MpiContext::Collective& call) {
    const std::size_t part = call.header.signature.bytes;
    const std::span<std::byte> inputs = round.gather(op, call, input_of(op, part));
    if (rank_ == 0 && reduces(op.kind)) {
      for (int rank = 0; rank < size_; ++rank)
        sources_[to_size(rank)] = inputs.data() + position_of(rank) * op.in.bytes;
      op.kernel(op.reduction, sources_, inputs.data(), nullptr, op.in.bytes);
    }
    const std::span<const std::byte> result = round.broadcast(reduces(op.kind) ? op.in.bytes : inputs.size());
    if (op.out.bytes == 0) return;
    if (traits_of(op.kind).splits_in) {
      cpu::copy_bytes(op.out.data, result.data() + to_size(rank_) * part, part);
    } else if (traits_of(op.kind).joins_out) {
      const cpu::PartitionedRegion out{op.out, part};
      for (int rank = 0; rank < size_; ++rank)
        out.write(rank, 0, part, result.data() + position_of(rank) * part);
    } else {
      cpu::copy_bytes(op.out.data, result.data(), part);
    }
  }

  /// Returns once all ranks have made the same call.
  void barrier(const Op& op, const MpiContext::Collective& call) {
    round.gather(op, call, {});
    round.broadcast(0);
  }

  /// An all-gather that all ranks finish or none, unless one times out. Rank 0 decides. A rank that has sent
  /// up its bytes holds back any failure, so a child that hears of its parent's knows that no broadcast
  /// comes.
  void commit(const Op& op, const MpiContext::Collective& call, std::span<const std::byte> own,
              std::span<std::byte> all) {
    const HoldBackScope holds_back{context_};
    round.gather(op, call, own);
    const std::byte* result = round.broadcast(all.size(), OnFailure::throw_if_incomplete).data();
    for (int rank = 0; rank < size_; ++rank)
      cpu::copy_bytes(all.data() + to_size(rank) * own.size(), result + position_of(rank) * own.size(),
                      own.size());
  }

 private:
  static constexpr std::size_t small_part_bytes = 256;
  static constexpr std::size_t max_moved_bytes = 64 << 10;

  [[nodiscard]] std::size_t position_of(int rank) const {
    return to_size(context_.placement.position_of(rank));
  }

  /// With its parts one after another.
  std::span<const std::byte> input_of(const Op& op, std::size_t part) {
    if (op.in.rows == 1 || op.in.bytes == 0 || !traits_of(op.kind).splits_in)
      return {op.in.data, op.in.bytes};
    packed_.resize(op.in.bytes);
    const cpu::PartitionedRegion in{op.in, part};
    for (int rank = 0; rank < size_; ++rank) in.read(rank, 0, part, packed_.data() + to_size(rank) * part);
    return packed_;
  }

  class HoldBackScope {
   public:
    explicit HoldBackScope(MpiContext& context) : context_{context} { set(true); }
    HoldBackScope(const HoldBackScope&) = delete;
    HoldBackScope& operator=(const HoldBackScope&) = delete;
    ~HoldBackScope() { set(false); }

   private:
    void set(bool holds) {
      const std::lock_guard lock{context_.mutex};
      context_.hold_back_failure(holds);
    }

    MpiContext& context_;
  };

  MpiContext& context_;
  int rank_;
  int size_;
  std::vector<const std::byte*> sources_;
  std::vector<std::byte> packed_;
};

}  // namespace tutti::detail::mpi
