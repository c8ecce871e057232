#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <span>
#include <vector>

#include <tutti/backend/mpi/rounds.hpp>

namespace tutti::detail::mpi {

/// The collectives, as sequences of rounds. Each element is folded in rank order by Host's kernels, so the
/// results have Host's bits.
class Algorithms {
 public:
  explicit Algorithms(Link& link)
      : rounds{link},
        link_{link},
        rank_{link.info.rank},
        size_{link.info.size},
        piece_{piece_bytes(size_)},
        sources_(to_size(size_)) {}

  Rounds rounds;

  /// The most that one rank sends another in a round, which keeps the memory of a round near 4 MiB.
  static constexpr std::size_t piece_bytes(int ranks) {
    return std::clamp(std::bit_floor(16 * largest_piece / to_size(ranks)), std::size_t{4096}, largest_piece);
  }

  /// The largest buffer that a rank sends whole to all others. A larger one is first cut among them.
  static constexpr std::size_t one_pass_limit(int ranks) {
    return std::max<std::size_t>(std::size_t{64 << 10} / to_size(ranks), 256);
  }

  /// Ranks must agree whether `op` is `followed`; see Signature.
  void run(const Op& op, bool followed = false) {
    const Header& header = begin(op, followed);
    const std::size_t part = header.signature.bytes;
    const bool is_small = size_ == 1 || part <= one_pass_limit(size_);
    switch (op.kind) {
      case Kind::all_reduce:
      case Kind::reduce: return is_small ? reduce_in_one_pass(op) : cut_and_join(op, part);
      case Kind::reduce_scatter: return reduce_scatter(op, part);
      case Kind::broadcast: return is_small || size_ == 2 ? move(op, part) : cut_and_join(op, part);
      default: move(op, part);
    }
  }

  /// A barrier that all ranks pass or none, before a call of MPI's that cannot be given up.
  /// Each rank's `payload` is then in the others' inboxes.
  void commit(const Op& op, std::span<const std::byte> payload) {
    begin(op, false);
    copy_bytes(rounds.outbox_for_all(payload.size()), payload.data(), payload.size());
    rounds.post();
    rounds.collect(true);
  }

 private:
  Header begin(const Op& op, bool followed) {
    Header header{op, size_};
    header.signature = header.signature.followed(followed);
    link_.recorder.record(header.signature, op.site);
    rounds.begin(op, header, link_.recorder.collectives());
    return header;
  }

  /// Where a rank puts what the root wants, or what all do.
  std::byte* outbox_of(const Op& op, std::size_t bytes) {
    const bool for_root = op.kind == Kind::reduce || op.kind == Kind::gather;
    if (size_ == 1 || (for_root && op.root == rank_)) return nullptr;
    return for_root ? rounds.outbox(op.root, bytes) : rounds.outbox_for_all(bytes);
  }

  /// Reduces this rank's bytes with those that lie at `offset` in the inboxes.
  void fold(const Op& op, const std::byte* own, std::size_t offset, std::size_t bytes, std::byte* out,
            std::byte* copy = nullptr) {
    for (int rank = 0; rank < size_; ++rank)
      sources_[to_size(rank)] = rank == rank_ ? own : rounds.inbox(rank) + offset;
    op.kernel(op.reduction, sources_, out, copy, bytes);
  }

  void reduce_in_one_pass(const Op& op) {
    if (std::byte* outbox = outbox_of(op, op.in.bytes)) copy_bytes(outbox, op.in.data, op.in.bytes);
    rounds.post();
    if (op.kind == Kind::reduce && op.root != rank_) return;
    rounds.collect();
    fold(op, op.in.data, 0, op.in.bytes, op.out.data);
  }

  /// Chunk by chunk, each rank gets one piece, reduces it unless this is a broadcast, and passes it on.
  void cut_and_join(const Op& op, std::size_t total) {
    constexpr std::size_t line = 64;
    const bool spreads = op.kind == Kind::broadcast;
    const bool gives = op.in.bytes != 0;
    const bool takes = op.out.bytes != 0;
    for (std::size_t done = 0; done < total;) {
      const std::size_t chunk = std::min(total - done, piece_ * to_size(size_));
      const std::size_t piece = ((chunk - 1) / to_size(size_) / line + 1) * line;
      const auto start = [&](int rank) { return done + std::min(chunk, to_size(rank) * piece); };
      const auto length = [&](int rank) { return start(rank + 1) - start(rank); };

      for (int peer = rounds.next(rank_); gives && peer != rank_; peer = rounds.next(peer))
        copy_bytes(rounds.outbox(peer, length(peer)), op.in.data + start(peer), length(peer));
      rounds.post();
      rounds.collect();

      std::byte* outbox = outbox_of(op, length(rank_));
      std::byte* own = takes ? op.out.data + start(rank_) : nullptr;
      if (spreads) {
        copy_bytes(outbox, gives ? op.in.data + start(rank_) : rounds.inbox(op.root), length(rank_));
        if (!gives) copy_bytes(own, outbox, length(rank_));
        if (!gives) rounds.outbox(op.root, 0);  // the root has it all
      } else {
        fold(op, op.in.data + start(rank_), 0, length(rank_), takes ? own : outbox, takes ? outbox : nullptr);
      }
      rounds.post();
      rounds.collect();

      if (spreads && gives) {
        copy_bytes(op.out.data + done, op.in.data + done, chunk);
      } else {
        for (int peer = rounds.next(rank_); takes && peer != rank_; peer = rounds.next(peer))
          copy_bytes(op.out.data + start(peer), rounds.inbox(peer), length(peer));
      }
      done += chunk;
    }
  }

  void deal(const cpu::Parts& in, std::size_t done, std::size_t bytes) {
    for (int peer = rounds.next(rank_); peer != rank_; peer = rounds.next(peer))
      in.read(peer, done, bytes, rounds.outbox(peer, bytes));
  }

  void reduce_scatter(const Op& op, std::size_t part) {
    const cpu::Parts in{op.in, part};
    std::size_t done = 0;
    do {
      const std::size_t bytes = std::min(part - done, piece_);
      deal(in, done, bytes);
      rounds.post();
      rounds.collect();
      in.for_each_run(rank_, done, bytes, [&](const std::byte* run, std::size_t offset, std::size_t length) {
        fold(op, run, offset, length, op.out.data + done + offset);
      });
      done += bytes;
    } while (done < part);
  }

  /// Every collective that reduces nothing. With no bytes, that is a barrier.
  void move(const Op& op, std::size_t part) {
    const bool is_root = op.root == rank_;
    const bool joins = op.kind != Kind::broadcast && op.kind != Kind::scatter;
    const bool deals = op.kind == Kind::scatter || op.kind == Kind::all_to_all;
    const bool gives = joins || is_root;
    const bool takes = joins ? op.kind != Kind::gather || is_root : !is_root;
    const cpu::Parts in{op.in, part};
    const cpu::Parts out{op.out, part};
    std::size_t done = 0;
    do {
      const std::size_t bytes = std::min(part - done, piece_);
      rounds.settle();
      if (gives && deals) deal(in, done, bytes);
      if (std::byte* outbox = gives && !deals ? outbox_of(op, bytes) : nullptr)
        in.read(0, done, bytes, outbox);
      rounds.post();
      in.for_each_run(deals ? rank_ : 0, done, gives && op.out.bytes != 0 ? bytes : 0,
                      [&](const std::byte* run, std::size_t offset, std::size_t length) {
                        out.write(joins ? rank_ : 0, done + offset, length, run);
                      });
      if (takes) rounds.collect();
      for (int peer = rounds.next(rank_); takes && peer != rank_; peer = rounds.next(peer)) {
        if (joins || peer == op.root) out.write(joins ? peer : 0, done, bytes, rounds.inbox(peer));
      }
      done += bytes;
    } while (done < part);
  }

  Link& link_;
  int rank_;
  int size_;
  std::size_t piece_;
  std::vector<const std::byte*> sources_;
};

}  // namespace tutti::detail::mpi
