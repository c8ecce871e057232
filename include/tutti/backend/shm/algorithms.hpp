#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <tutti/backend/cpu/algorithms.hpp>
#include <tutti/backend/shm/rounds.hpp>
#include <tutti/backend/shm/zero_copy.hpp>

namespace tutti::detail::shm {

/// Chooses a collective's algorithm, and has those that stage data in slots; cpu/algorithms.hpp defines the
/// terms. The fused all-reduce, which runs neighbouring small calls in one round, is a proposal. A function
/// that returns false has had a void first round, and has written nothing.
class Algorithms {
 public:
  explicit Algorithms(ShmContext& context)
      : rounds{context},
        context_{context},
        rank_{context.info.rank},
        size_{context.info.size},
        sources_(to_size(size_)) {}

  RoundProtocol rounds;

  static constexpr std::size_t max_one_shot_bytes(int ranks) {
    if (ranks <= fan_in) return std::size_t{32 << 10} / to_size(ranks);
    return std::max<std::size_t>(std::size_t{64 << 10} / to_size(ranks), 1024);  // one rank reduces for all
  }
  /// The same for floats that must be widened, on two ranks: a second round costs less than the arithmetic
  /// that it saves.
  static constexpr std::size_t max_narrow_one_shot_bytes = std::size_t{4} << 10;

  /// An all-reduce that fits in a header, whose latency matters most, is inlined and skips the dispatch.
  [[gnu::always_inline]] void run(const Op& op) {
    const Signature signature{op, size_};
    rounds.record(op, signature);
    if (op.kind != Kind::all_reduce || op.in.bytes > sizeof MessageHeader::payload)
      return dispatch(op, signature);
    rounds.begin(op, signature);
    if (!reduce_one_shot(op)) dispatch(op, signature);
  }

  /// The ranks must also agree whether `op` is `followed` in its launch.
  void run_checked(const Op& op, bool followed) {
    const Signature signature = Signature{op, size_}.followed(followed);
    rounds.record(op, signature);
    dispatch(op, signature);
  }

  /// Runs collectives in order.
  void run(std::span<const Op* const> ops) {
    while (!ops.empty()) {
      std::size_t count = 0;
      for (std::size_t bytes = 0; count < ops.size() && is_fusible(*ops[count]); ++count) {
        bytes += cpu::round_up_to_cache_line(ops[count]->in.bytes);
        if (bytes > ShmLayout::max_slot_bytes) break;
      }
      if (count > 1) {
        all_reduce_fused(ops.first(count));
      } else {
        run_unfused(*ops[0]);
      }
      ops = ops.subspan(std::max<std::size_t>(count, 1));
    }
  }

  RoundProtocol& begin_rounds(const Op& op) {
    const Signature signature{op, size_};
    rounds.record(op, signature);
    rounds.begin(op, signature);
    return rounds;
  }

  /// `run`, out of line.
  [[gnu::noinline]] void run_unfused(const Op& op) { run(op); }

 private:
  [[nodiscard]] bool is_one_shot(const Op& op) const {
    const bool narrow =
        size_ == 2 && (op.dtype == DType::float16 || op.dtype == DType::bfloat16 || is_float8(op.dtype));
    return op.in.bytes <= (narrow ? max_narrow_one_shot_bytes : max_one_shot_bytes_);
  }

  [[nodiscard]] bool is_fusible(const Op& op) const {
    return op.kind == Kind::all_reduce && op.in.bytes <= max_one_shot_bytes_;
  }

  /// Chooses the algorithm of a call that has been recorded.
  [[gnu::noinline]] void dispatch(const Op& op, const Signature& signature) {
    if (zero_copy_.may_propose(op) && zero_copy_.all_reduce(op, signature)) return;
    const bool takes_offers = zero_copy_.takes_offers(op, signature.bytes);
    rounds.begin_ahead(op, signature);
    if (op.kind != Kind::broadcast || takes_offers) rounds.complete_round();
    if (takes_offers && zero_copy_.run(op, signature.bytes)) return;
    switch (op.kind) {
      case Kind::all_reduce:
      case Kind::reduce:
        // The first round is void if a peer made a proposal.
        while (!(is_one_shot(op) ? reduce_one_shot(op) : reduce_two_shot(op))) {
        }
        break;
      case Kind::reduce_scatter: cpu::reduce_scatter(rounds, op, sources_); break;
      case Kind::scatter:
      case Kind::all_to_all: exchange_parts(op, signature.bytes); break;
      case Kind::broadcast: broadcast(op); break;
      case Kind::barrier:
        rounds.post();
        rounds.collect();
        break;
      default: gather(op);
    }
    if (takes_offers) zero_copy_.finish_staging();
  }

  [[gnu::always_inline]] bool reduce_one_shot(const Op& op) {
    const std::size_t bytes = op.in.bytes;
    cpu::copy_bytes(rounds.shared_send_buffer(bytes), op.in.data, bytes);
    if (rounds.can_combine() && op.kind == Kind::all_reduce) return all_reduce_combined(op);
    rounds.post();
    if (op.kind == Kind::reduce && op.root != rank_) return true;
    if (!rounds.collect()) return false;
    reduce_posts(op, op.out.data);
    return true;
  }

  [[gnu::always_inline]] void reduce_posts(const Op& op, std::byte* result) {
    find_posts(op.in.data, op.in.bytes);
    op.kernel(op.reduction, sources_, result, nullptr, op.in.bytes);
  }

  [[gnu::always_inline]] void find_posts(const std::byte* own, std::size_t bytes) {
    for (int rank = 0; rank < size_; ++rank)
      source(rank) = rank == rank_ ? own : rounds.shared_recv_buffer(rank, bytes);
  }

  /// The last rank to post reduces for all.
  [[gnu::noinline]] bool all_reduce_combined(const Op& op) {
    rounds.post_and_combine(op.in.bytes, [&](std::byte* result) { reduce_posts(op, result); });
    if (!rounds.collect()) return false;
    const std::byte* const result = rounds.combined(op.in.bytes);
    result != nullptr ? cpu::copy_bytes(op.out.data, result, op.in.bytes) : reduce_posts(op, op.out.data);
    return true;
  }

  /// Between two ranks, a segment is reduced in the slot that it came in, and goes back in it.
  bool reduce_two_shot(const Op& op) {
    const cpu::PartitionedRegion out{op.out, op.out.bytes};
    const bool receives = op.out.bytes != 0;
    const bool cached = receives && (op.in.data == op.out.data || op.out.bytes < cpu::min_non_temporal_bytes);
    for (const cpu::Chunk chunk : cpu::Chunks{op.in.bytes, rounds.max_bytes_per_peer() * to_size(size_)}) {
      const cpu::Segments segments{chunk, size_};
      const std::size_t stride = segments.stride();
      for (const int peer : peers())
        cpu::copy_bytes(rounds.send_buffer(peer, stride), op.in.data + segments.offset(peer),
                        segments.bytes(peer));
      rounds.post();
      if (!rounds.collect()) return false;

      const std::size_t own = segments.offset(rank_);
      for (int rank = 0; rank < size_; ++rank)
        source(rank) = rank == rank_ ? op.in.data + own : rounds.recv_buffer(rank, stride);
      std::byte* reduced = rounds.shared_send_buffer(stride);
      op.kernel(op.reduction, sources_, reduced, cached ? op.out.data + own : nullptr, segments.bytes(rank_));
      if (receives && !cached) out.write(0, own, segments.bytes(rank_), reduced);
      rounds.post();
      rounds.collect();

      if (!receives) continue;
      for (const int peer : peers()) {
        const std::byte* theirs = rounds.shared_recv_buffer(peer, stride);
        cached ? cpu::copy_bytes(op.out.data + segments.offset(peer), theirs, segments.bytes(peer))
               : out.write(0, segments.offset(peer), segments.bytes(peer), theirs);
      }
    }
    return true;
  }

  /// One shot for several all-reduces, of any dtypes. If the ranks have not grouped them alike, they run
  /// singly.
  void all_reduce_fused(std::span<const Op* const> ops) {
    const Signature first{*ops[0], size_};
    rounds.record(*ops[0], first);
    std::uint64_t digest = 0;
    for (const Op* op : ops) {
      const Signature signature{*op, size_};
      digest = mix(mix(mix(digest, signature.call), signature.bytes), signature.shape);
    }
    rounds.begin(*ops[0], {first.call, digest, RoundProtocol::proposal | ops.size()});

    std::byte* packed = rounds.shared_send_buffer(ShmLayout::max_slot_bytes);
    for (const Op* op : ops) {
      cpu::copy_bytes(packed, op->in.data, op->in.bytes);
      packed += cpu::round_up_to_cache_line(op->in.bytes);
    }
    rounds.post();
    if (!rounds.collect()) {
      dispatch(*ops[0], first);
      for (const Op* op : ops.subspan(1)) run_unfused(*op);
      return;
    }

    for (int rank = 0; rank < size_; ++rank)
      source(rank) = rounds.shared_recv_buffer(rank, ShmLayout::max_slot_bytes);
    for (const Op* op : ops) {
      if (op != ops[0]) rounds.record(*op, {*op, size_});
      source(rank_) = op->in.data;
      op->kernel(op->reduction, sources_, op->out.data, nullptr, op->in.bytes);
      for (const std::byte*& from : sources_) from += cpu::round_up_to_cache_line(op->in.bytes);
    }
  }

  void broadcast(const Op& op) {
    const cpu::PartitionedRegion out{op.out, op.out.bytes};
    for (const cpu::Chunk chunk : cpu::Chunks{op.out.bytes, ShmLayout::max_slot_bytes}) {
      if (op.root == rank_) {
        const std::byte* own = op.in.data + chunk.offset;
        rounds.limit_lead(ShmLayout::ring_depth(chunk.bytes));
        rounds.claim_ring_slot(chunk.bytes);
        context_.store_tuner.write(chunk.bytes, [&](StorePolicy policy) {
          cpu::copy_bytes(rounds.root_send_buffer(chunk.bytes), own, chunk.bytes, policy);
        });
        rounds.post();
        if (op.in.data != op.out.data) out.write(0, chunk.offset, chunk.bytes, own);
      } else {
        rounds.limit_lead(max_lead);
        rounds.post();
        rounds.collect_from(op.root);
        out.write(0, chunk.offset, chunk.bytes, rounds.root_recv_buffer(op.root, chunk.bytes));
      }
    }
  }

  /// The last rank to post puts the parts side by side for all.
  [[gnu::noinline]] void all_gather_combined(const Op& op) {
    const auto join = [&](std::byte* result) {
      find_posts(op.in.data, op.in.bytes);
      cpu::PartitionedRegion{{result, op.out.bytes, op.out.rows}, op.in.bytes}.write_parts(0, op.in.bytes,
                                                                                           sources_);
    };
    cpu::copy_bytes(rounds.shared_send_buffer(op.in.bytes), op.in.data, op.in.bytes);
    rounds.post_and_combine(op.out.bytes, join);
    rounds.collect();
    const std::byte* const result = rounds.combined(op.out.bytes);
    result != nullptr ? cpu::copy_bytes(op.out.data, result, op.out.bytes) : join(op.out.data);
  }

  /// gather and all_gather.
  void gather(const Op& op) {
    if (rounds.can_combine() && op.kind == Kind::all_gather && op.out.bytes <= ShmLayout::combined_slot_bytes)
      return all_gather_combined(op);
    const bool receives = op.kind != Kind::gather || op.root == rank_;
    const bool sends = op.kind != Kind::gather || op.root != rank_;
    const cpu::PartitionedRegion out{op.out, op.in.bytes};
    for (const cpu::Chunk chunk : cpu::Chunks{op.in.bytes, ShmLayout::max_slot_bytes}) {
      const std::byte* own = op.in.data + chunk.offset;
      const auto fill = [&](StorePolicy policy) {
        cpu::copy_bytes(rounds.shared_send_buffer(chunk.bytes), own, chunk.bytes, policy);
      };
      rounds.complete_round();
      if (sends) receives ? fill(StorePolicy::cached) : context_.store_tuner.write(chunk.bytes, fill);
      rounds.post();
      if (!receives) continue;
      const bool copies_while_waiting = op.out.rows == 1;  // interleaved parts are faster to write together
      if (copies_while_waiting) out.write(rank_, chunk.offset, chunk.bytes, own);
      rounds.collect();
      if (copies_while_waiting) {
        for (const int peer : peers())
          out.write(peer, chunk.offset, chunk.bytes, rounds.shared_recv_buffer(peer, chunk.bytes));
      } else {
        find_posts(own, chunk.bytes);
        out.write_parts(chunk.offset, chunk.bytes, sources_);
      }
    }
  }

  void exchange_parts(const Op& op, std::size_t part) {
    cpu::exchange_parts(rounds, op, part, [&](const cpu::PartitionedRegion& in, int peer, cpu::Chunk chunk) {
      const auto fill = [&](StorePolicy policy) {
        in.read(peer, chunk.offset, chunk.bytes, rounds.send_buffer(peer, chunk.bytes), policy);
      };
      op.kind == Kind::scatter ? context_.store_tuner.write(chunk.bytes, fill) : fill(StorePolicy::cached);
    });
  }

  [[nodiscard]] cpu::Peers peers() const { return {rank_, size_}; }
  const std::byte*& source(int rank) { return sources_[to_size(rank)]; }

  ShmContext& context_;
  int rank_;
  int size_;
  std::size_t max_one_shot_bytes_ = max_one_shot_bytes(size_);
  std::vector<const std::byte*> sources_;
  ZeroCopy zero_copy_{context_, rounds};
};

}  // namespace tutti::detail::shm
