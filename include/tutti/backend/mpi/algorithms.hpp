#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include <tutti/backend/cpu/algorithms.hpp>
#include <tutti/backend/mpi/rounds.hpp>
#include <tutti/backend/mpi/tree_algorithms.hpp>

namespace tutti::detail::mpi {

/// The collectives over MPI; cpu/algorithms.hpp defines the terms. A large broadcast is two-shot too: a
/// scatter of its segments, then an all-gather. Where the Tree is used, each call starts with a TreeRound,
/// which is all of a small one, and what all ranks get is relayed, so it crosses to each machine once.
class Algorithms {
 public:
  explicit Algorithms(MpiContext& context)
      : rounds{context},
        context_{context},
        tree_{context},
        rank_{context.info.rank},
        size_{context.info.size},
        sources_(to_size(size_)) {}

  RoundProtocol rounds;

  static constexpr std::size_t max_one_shot_bytes(int ranks) {
    return std::max<std::size_t>(std::size_t{64 << 10} / to_size(ranks), 256);
  }

  /// The ranks must also agree whether `op` is `followed` in its launch.
  void run(const Op& op, bool followed = false) {
    const MpiContext::Collective call = begin(op, followed);
    const std::size_t part = call.header.signature.bytes;
    if (uses_tree()) {
      if (tree_.takes(op, part)) return tree_.run(op, call);
      tree_.barrier(op, call);
    }
    const bool one_shot = size_ == 1 || (!uses_tree() && part <= max_one_shot_bytes(size_));
    switch (op.kind) {
      case Kind::all_reduce:
      case Kind::reduce: return one_shot ? reduce_one_shot(op) : two_shot(op, part);
      case Kind::reduce_scatter: return cpu::reduce_scatter(rounds, op, sources_);
      case Kind::scatter:
      case Kind::all_to_all: return exchange_parts(op, part);
      case Kind::broadcast: return one_shot || size_ == 2 ? send_whole(op, part) : two_shot(op, part);
      default: send_whole(op, part);
    }
  }

  RoundProtocol& begin_rounds(const Op& op) {
    const MpiContext::Collective call = begin(op, false);
    if (uses_tree()) tree_.barrier(op, call);
    return rounds;
  }

  void advance_while_waiting(TransferSet* transfers) {
    rounds.advance_while_waiting(transfers);
    tree_.round.advance_while_waiting(transfers);
  }

  /// A barrier that all ranks pass or none, before a call of MPI's that cannot be cancelled.
  void commit_barrier(const Op& op) { commit(op, begin(op, false), {}, {}); }

  /// Every rank's `own`, for a new communicator. It counts as no call, and all ranks throw or none does.
  template <ByteCopyable T>
  std::vector<T> exchange(const Op& op, const T& own) {
    std::vector<T> all(to_size(size_));
    rounds.begin(op, {}, 0);
    commit(op, {}, std::as_bytes(std::span{&own, 1}), std::as_writable_bytes(std::span{all}));
    return all;
  }

 private:
  /// A two-shot call has fewer segments than ranks, where they would be smaller than this.
  static constexpr std::size_t min_segment_bytes = 32 << 10;
  /// Nor has a machine more owners than this. They share its network link, so more would only add messages.
  static constexpr int max_local_owners = 16;

  [[nodiscard]] bool uses_tree() const { return Tree::is_used_by(size_); }

  MpiContext::Collective begin(const Op& op, bool followed) {
    MessageHeader header{op, size_};
    header.signature = header.signature.followed(followed);
    context_.recorder.record(header.signature, op.site);
    rounds.begin(op, header, context_.recorder.collectives());
    return {context_.recorder.collectives(), header};
  }

  void commit(const Op& op, const MpiContext::Collective& call, std::span<const std::byte> own,
              std::span<std::byte> all) {
    if (uses_tree()) return tree_.commit(op, call, own, all);
    cpu::copy_bytes(rounds.shared_send_buffer(own.size()), own.data(), own.size());
    rounds.post();
    rounds.collect(OnFailure::throw_if_incomplete);
    for (int rank = 0; rank < size_; ++rank) {
      cpu::copy_bytes(all.data() + to_size(rank) * own.size(),
                      rank == rank_ ? own.data() : rounds.recv_buffer(rank), own.size());
    }
  }

  /// The send buffer for the ranks that have an output: the root, or all. Null if no peer has one.
  std::byte* result_buffer(const Op& op, std::size_t bytes) {
    const bool for_root = op.kind == Kind::reduce || op.kind == Kind::gather;
    if (size_ == 1 || (for_root && op.root == rank_)) return nullptr;
    return for_root ? rounds.send_buffer(op.root, bytes) : rounds.shared_send_buffer(bytes);
  }

  /// Reduces this rank's bytes with those in the receive buffers.
  void reduce_received(const Op& op, const std::byte* own, std::size_t bytes, std::byte* out,
                       std::byte* copy = nullptr) {
    for (int rank = 0; rank < size_; ++rank)
      sources_[to_size(rank)] = rank == rank_ ? own : rounds.recv_buffer(rank);
    op.kernel(op.reduction, sources_, out, copy, bytes);
  }

  void reduce_one_shot(const Op& op) {
    if (std::byte* buffer = result_buffer(op, op.in.bytes)) cpu::copy_bytes(buffer, op.in.data, op.in.bytes);
    rounds.post();
    if (op.kind == Kind::reduce && op.root != rank_) return;
    rounds.collect();
    reduce_received(op, op.in.data, op.in.bytes, op.out.data);
  }

  /// The ranks that own a segment have positions that are multiples of this, so they are spread over the
  /// machines.
  [[nodiscard]] int owner_stride(std::size_t bytes) const {
    if (!uses_tree()) return 1;
    const std::size_t least = std::min(min_segment_bytes, rounds.max_bytes_per_peer() / 2);
    return std::max(size_ / static_cast<int>(std::clamp<std::size_t>(bytes / least, 1, to_size(size_))),
                    (context_.placement.most_local_ranks() + max_local_owners - 1) / max_local_owners);
  }

  /// A reduction or a broadcast of `total` bytes.
  void two_shot(const Op& op, std::size_t total) {
    const bool is_broadcast = op.kind == Kind::broadcast;
    const bool has_input = op.in.bytes != 0;
    const Placement& placement = context_.placement;
    const int position = placement.position_of(rank_);
    for (const cpu::Chunk chunk : cpu::Chunks{total, rounds.max_bytes_per_peer() * to_size(size_)}) {
      const int stride = owner_stride(chunk.bytes);
      const int owners = (size_ + stride - 1) / stride;
      const cpu::Segments segments{chunk, owners};
      for (int index = 0; has_input && index < owners; ++index) {
        const int owner = placement.rank_at(index * stride);
        if (owner == rank_) continue;
        cpu::copy_bytes(rounds.send_buffer(owner, segments.bytes(index)), op.in.data + segments.offset(index),
                        segments.bytes(index));
      }
      rounds.post({.senders = 1, .receivers = stride, .is_relayed = false});
      rounds.collect();

      if (position % stride == 0)
        finish_segment(op, {segments.offset(position / stride), segments.bytes(position / stride)});
      rounds.post({.senders = stride, .receivers = 1, .is_relayed = op.kind != Kind::reduce});
      rounds.collect();

      if (is_broadcast && has_input) {
        cpu::copy_bytes(op.out.data + chunk.offset, op.in.data + chunk.offset, chunk.bytes);
        continue;
      }
      for (int index = 0; op.out.bytes != 0 && index < owners; ++index) {
        const int owner = placement.rank_at(index * stride);
        if (owner == rank_) continue;
        cpu::copy_bytes(op.out.data + segments.offset(index), rounds.recv_buffer(owner),
                        segments.bytes(index));
      }
    }
  }

  /// Puts the result for this rank's segment into its output and the send buffers.
  void finish_segment(const Op& op, cpu::Chunk segment) {
    const bool has_input = op.in.bytes != 0;
    const bool has_output = op.out.bytes != 0;
    const std::byte* in = has_input ? op.in.data + segment.offset : rounds.recv_buffer(op.root);
    std::byte* out = has_output ? op.out.data + segment.offset : nullptr;
    std::byte* result = result_buffer(op, segment.bytes);
    if (op.kind != Kind::broadcast)
      return reduce_received(op, in, segment.bytes, has_output ? out : result, has_output ? result : nullptr);
    cpu::copy_bytes(result, in, segment.bytes);
    if (has_input) return;
    cpu::copy_bytes(out, result, segment.bytes);
    // The root has all segments, but on another machine it may be this rank's relay.
    if (context_.placement.share_machine(rank_, op.root)) rounds.send_buffer(op.root, 0);
  }

  void exchange_parts(const Op& op, std::size_t part) {
    cpu::exchange_parts(rounds, op, part, [&](const cpu::PartitionedRegion& in, int peer, cpu::Chunk chunk) {
      in.read(peer, chunk.offset, chunk.bytes, rounds.send_buffer(peer, chunk.bytes));
    });
  }

  /// A rank with an input sends all of it to each rank with an output: gather, all_gather, a small broadcast,
  /// and with no bytes, barrier.
  void send_whole(const Op& op, std::size_t part) {
    const bool is_root = op.root == rank_;
    const bool all_send = op.kind != Kind::broadcast;
    const bool sends = all_send || is_root;
    const bool receives = all_send ? op.kind != Kind::gather || is_root : !is_root;
    const cpu::PartitionedRegion out{op.out, part};
    for (const cpu::Chunk chunk : cpu::Chunks{part, rounds.max_bytes_per_peer()}) {
      rounds.complete_round();
      if (std::byte* buffer = sends ? result_buffer(op, chunk.bytes) : nullptr)
        cpu::copy_bytes(buffer, op.in.data + chunk.offset, chunk.bytes);
      rounds.post({.senders = 1, .receivers = 1, .is_relayed = op.kind == Kind::all_gather});
      if (sends && op.out.bytes != 0)
        out.write(all_send ? rank_ : 0, chunk.offset, chunk.bytes, op.in.data + chunk.offset);
      if (!receives) continue;
      rounds.collect();
      for (const int peer : rounds.peers()) {
        if (all_send || peer == op.root)
          out.write(all_send ? peer : 0, chunk.offset, chunk.bytes, rounds.recv_buffer(peer));
      }
    }
  }

  MpiContext& context_;
  TreeAlgorithms tree_;
  int rank_;
  int size_;
  std::vector<const std::byte*> sources_;
};

}  // namespace tutti::detail::mpi
