#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include <tutti/backend/cpu/algorithms.hpp>
#include <tutti/backend/shm/rounds.hpp>
#include <tutti/backend/shm/windows.hpp>

namespace tutti::detail::shm {

/// The collectives in shared memory; cpu/algorithms.hpp defines the terms. Two all-reduces are proposals: the
/// fused one runs neighbouring small calls in one round, and the zero-copy one works in symmetric buffers.
/// A function that returns false has had a void first round, and has written nothing.
class Algorithms {
 public:
  explicit Algorithms(ShmContext& context)
      : rounds{context},
        context_{context},
        rank_{context.info.rank},
        size_{context.info.size},
        sources_(to_size(size_)) {}

  RoundProtocol rounds;
  WindowTable windows;

  static constexpr std::size_t max_one_shot_bytes(int ranks) {
    return std::max<std::size_t>(std::size_t{32 << 10} / to_size(ranks), 256);
  }
  /// The same for floats that must be widened, on two ranks: a second round costs less than the arithmetic
  /// that it saves.
  static constexpr std::size_t max_narrow_one_shot_bytes = std::size_t{4} << 10;
  /// The zero-copy all-reduce takes two rounds.
  static constexpr std::size_t min_zero_copy_bytes = std::size_t{4} << 10;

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
  [[gnu::noinline]] void dispatch(const Op& op, Signature signature) {
    if (op.kind == Kind::all_reduce && op.in.bytes >= min_zero_copy_bytes && !windows.empty() &&
        all_reduce_zero_copy(op, signature))
      return;
    rounds.begin(op, signature);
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
      default: gather(op);
    }
  }

  [[gnu::always_inline]] bool reduce_one_shot(const Op& op) {
    const std::size_t bytes = op.in.bytes;
    cpu::copy_bytes(rounds.shared_send_buffer(bytes), op.in.data, bytes);
    rounds.post();
    if (op.kind == Kind::reduce && op.root != rank_) return true;
    if (!rounds.collect()) return false;
    for (int rank = 0; rank < size_; ++rank)
      source(rank) = rank == rank_ ? op.in.data : rounds.shared_recv_buffer(rank, bytes);
    op.kernel(op.reduction, sources_, op.out.data, nullptr, bytes);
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

  /// Between two barriers, each rank reduces its segment straight from all inputs into all outputs. False
  /// also if this rank's buffers lie in no window, or too little of the output lies in whole pages.
  ///
  /// A peer may be held up for any time, and then write. So a rank whose call throws first stops sharing the
  /// output's pages. Peers write only the pages that hold nothing else.
  bool all_reduce_zero_copy(const Op& op, Signature signature) {
    const auto in = windows.find(op.in);
    const auto out = windows.find(op.out);
    // The edges, outside those pages, cost more than staging does.
    if (in.stride == 0 || out.own_pages.bytes < op.out.bytes / 8 * 7) return false;
    signature.shape = RoundProtocol::proposal | mix(mix(in.digest, out.digest * 3), signature.shape);
    rounds.begin(op, signature);
    rounds.post();
    try {
      if (!rounds.collect()) return false;
      reduce_in_windows(op, in.stride, out);
    } catch (...) {
      make_private({op.out.data + out.own_pages.offset, out.own_pages.bytes});
      throw;
    }
    // A peer whose call has thrown may have changed its input while it was read.
    std::atomic_thread_fence(std::memory_order_acquire);
    context_.check(name_of(op), op.site);
    return true;
  }

  /// What lies before the output's own pages goes through the first rank's slot, and what lies after them
  /// through the last rank's.
  void reduce_in_windows(const Op& op, std::size_t in_stride, const WindowTable::Location& out) {
    const auto address_on = [this](int rank, std::byte* own, std::size_t stride) {
      return own + (rank - rank_) * static_cast<std::ptrdiff_t>(stride);
    };
    const auto reduce = [&](cpu::Chunk chunk, std::byte* result, std::byte* copy) {
      for (int rank = 0; rank < size_; ++rank)
        source(rank) = address_on(rank, op.in.data + chunk.offset, in_stride);
      op.kernel(op.reduction, sources_, result, copy, chunk.bytes);
    };
    const cpu::Segments segments{out.own_pages, size_};
    const int successor = *peers();
    for (const cpu::Chunk chunk : cpu::Chunks{segments.bytes(rank_), ShmLayout::max_slot_bytes}) {
      const std::size_t offset = segments.offset(rank_) + chunk.offset;
      std::byte* own = op.out.data + offset;
      reduce({offset, chunk.bytes}, own, address_on(successor, own, out.stride));
      for (const int peer : peers()) {
        if (peer != successor) cpu::copy_bytes(address_on(peer, own, out.stride), own, chunk.bytes);
      }
    }

    const std::size_t end = out.own_pages.offset + out.own_pages.bytes;
    const std::pair<int, cpu::Chunk> edges[] = {{0, {0, out.own_pages.offset}},
                                                {size_ - 1, {end, op.out.bytes - end}}};
    for (const auto& [rank, edge] : edges) {
      if (rank == rank_ && edge.bytes != 0)
        reduce(edge, rounds.shared_send_buffer(edge.bytes), op.out.data + edge.offset);
    }
    rounds.post();
    rounds.collect();
    for (const auto& [rank, edge] : edges) {
      if (rank != rank_)
        cpu::copy_bytes(op.out.data + edge.offset, rounds.shared_recv_buffer(rank, edge.bytes), edge.bytes);
    }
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
        rounds.complete_round();
        context_.store_tuner.write(chunk.bytes, [&](StorePolicy policy) {
          cpu::copy_bytes(rounds.root_send_buffer(chunk.bytes), own, chunk.bytes, policy);
        });
        rounds.post();
        if (op.in.data != op.out.data) out.write(0, chunk.offset, chunk.bytes, own);
      } else {
        rounds.post();
        rounds.collect();
        out.write(0, chunk.offset, chunk.bytes, rounds.root_recv_buffer(op.root, chunk.bytes));
      }
    }
  }

  /// gather, all_gather, and with no bytes, barrier.
  void gather(const Op& op) {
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
      rounds.collect();
      for (int rank = 0; rank < size_; ++rank)
        source(rank) = rank == rank_ ? own : rounds.shared_recv_buffer(rank, chunk.bytes);
      out.write_parts(chunk.offset, chunk.bytes, sources_);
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
};

}  // namespace tutti::detail::shm
