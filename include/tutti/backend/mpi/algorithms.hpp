#pragma once

#include <algorithm>
#include <cstddef>
#include <span>
#include <vector>

#include <tutti/backend/cpu/algorithms.hpp>
#include <tutti/backend/mpi/rounds.hpp>

namespace tutti::detail::mpi {

/// The collectives over MPI; cpu/algorithms.hpp defines the terms. A large broadcast is two-shot too: a
/// scatter of its segments, then an all-gather.
class Algorithms {
 public:
  explicit Algorithms(MpiContext& context)
      : rounds{context},
        context_{context},
        rank_{context.info.rank},
        size_{context.info.size},
        sources_(to_size(size_)) {}

  RoundProtocol rounds;

  static constexpr std::size_t max_one_shot_bytes(int ranks) {
    return std::max<std::size_t>(std::size_t{64 << 10} / to_size(ranks), 256);
  }

  /// The ranks must also agree whether `op` is `followed` in its launch.
  void run(const Op& op, bool followed = false) {
    const std::size_t part = begin(op, followed).bytes;
    const bool one_shot = size_ == 1 || part <= max_one_shot_bytes(size_);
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
    begin(op, false);
    return rounds;
  }

  /// A barrier that all ranks pass or none, before a call of MPI's that cannot be cancelled.
  /// Each rank's `payload` is then in the others' receive buffers.
  void commit_barrier(const Op& op, std::span<const std::byte> payload) {
    begin(op, false);
    cpu::copy_bytes(rounds.shared_send_buffer(payload.size()), payload.data(), payload.size());
    rounds.post();
    rounds.collect(RoundProtocol::OnFailure::throw_if_incomplete);
  }

 private:
  Signature begin(const Op& op, bool followed) {
    MessageHeader header{op, size_};
    header.signature = header.signature.followed(followed);
    context_.recorder.record(header.signature, op.site);
    rounds.begin(op, header, context_.recorder.collectives());
    return header.signature;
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

  /// A reduction or a broadcast of `total` bytes.
  void two_shot(const Op& op, std::size_t total) {
    const bool is_broadcast = op.kind == Kind::broadcast;
    const bool has_input = op.in.bytes != 0;
    const bool has_output = op.out.bytes != 0;
    for (const cpu::Chunk chunk : cpu::Chunks{total, rounds.max_bytes_per_peer() * to_size(size_)}) {
      const cpu::Segments segments{chunk, size_};
      if (has_input) {
        for (const int peer : rounds.peers()) {
          cpu::copy_bytes(rounds.send_buffer(peer, segments.bytes(peer)), op.in.data + segments.offset(peer),
                          segments.bytes(peer));
        }
      }
      rounds.post();
      rounds.collect();

      const std::size_t bytes = segments.bytes(rank_);
      const std::byte* in = has_input ? op.in.data + segments.offset(rank_) : rounds.recv_buffer(op.root);
      std::byte* out = has_output ? op.out.data + segments.offset(rank_) : nullptr;
      std::byte* result = result_buffer(op, bytes);
      if (is_broadcast) {
        cpu::copy_bytes(result, in, bytes);
        if (!has_input) {
          cpu::copy_bytes(out, result, bytes);
          rounds.send_buffer(op.root, 0);  // the root has all segments
        }
      } else {
        reduce_received(op, in, bytes, has_output ? out : result, has_output ? result : nullptr);
      }
      rounds.post();
      rounds.collect();

      if (is_broadcast && has_input) {
        cpu::copy_bytes(op.out.data + chunk.offset, op.in.data + chunk.offset, chunk.bytes);
      } else if (has_output) {
        for (const int peer : rounds.peers())
          cpu::copy_bytes(op.out.data + segments.offset(peer), rounds.recv_buffer(peer),
                          segments.bytes(peer));
      }
    }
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
      rounds.post();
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
  int rank_;
  int size_;
  std::vector<const std::byte*> sources_;
};

}  // namespace tutti::detail::mpi
