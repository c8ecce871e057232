#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <tutti/backend/shm/rounds.hpp>
#include <tutti/backend/shm/windows.hpp>
#include <tutti/core/lazy.hpp>

namespace tutti::detail::shm {

/// The collectives, as sequences of rounds. Whichever way a reduction goes, each element is folded in rank
/// order, so all ranks get the same bits on every run.
template <Lazy Later = void>
class Algorithms {
 public:
  explicit Algorithms(Link& link)
      : rounds{link}, link_{link}, rank_{link.info.rank}, size_{link.info.size}, sources_(to_size(size_)) {}

  Rounds rounds;
  Windows<Later> windows;

  /// The largest reduction that takes one round, in which every rank reads all the data.
  static constexpr std::size_t one_pass_limit(int ranks) {
    return std::max<std::size_t>(std::size_t{32 << 10} / to_size(ranks), 256);
  }
  /// The same for floats that must be widened, on two ranks: a second round costs less than the arithmetic
  /// that it saves.
  static constexpr std::size_t narrow_one_pass_limit = std::size_t{4} << 10;
  /// The smallest all-reduce that reads symmetric buffers in place, which takes two rounds.
  static constexpr std::size_t zero_copy_from = std::size_t{4} << 10;

  /// The call whose latency matters most is inlined, and skips the choice of an algorithm.
  [[gnu::always_inline]] void run(const Op& op) {
    const Signature signature{op, size_};
    rounds.record(op, signature);
    if (op.kind != Kind::all_reduce || op.in.bytes > sizeof Envelope::payload)
      return run_recorded(op, signature);
    rounds.begin(op, signature);
    if (!reduce_in_one_pass(op)) run_recorded(op, signature);
  }

  [[gnu::noinline]] void run_alone(const Op& op) { run(op); }

  /// Returns only once all ranks have begun `op`, and agree whether it is `followed` in its launch.
  void run_checked(const Op& op, bool followed) {
    const Signature signature = Signature{op, size_}.followed(followed);
    rounds.record(op, signature);
    run_recorded(op, signature);
    rounds.settle();
  }

  /// Runs collectives in order. Neighbouring small all-reduces share a round.
  void run(std::span<const Op* const> ops) {
    while (!ops.empty()) {
      std::size_t count = 0;
      for (std::size_t bytes = 0; count < ops.size() && is_fusible(*ops[count]); ++count) {
        bytes += padded(ops[count]->in.bytes);
        if (bytes > Board::largest_slot) break;
      }
      if (count > 1) {
        run_fused(ops.first(count));
      } else {
        run_alone(*ops[0]);
      }
      ops = ops.subspan(std::max<std::size_t>(count, 1));
    }
  }

 private:
  static constexpr std::size_t padded(std::size_t bytes) {
    return (bytes + cpu::line - 1) / cpu::line * cpu::line;
  }

  [[nodiscard]] bool takes_one_pass(const Op& op) const {
    const bool narrow =
        size_ == 2 && (op.dtype == DType::float16 || op.dtype == DType::bfloat16 || is_float8(op.dtype));
    return op.in.bytes <= (narrow ? narrow_one_pass_limit : one_pass_limit_);
  }

  [[nodiscard]] bool is_fusible(const Op& op) const {
    return op.kind == Kind::all_reduce && op.in.bytes <= one_pass_limit_;
  }

  [[gnu::noinline]] void run_recorded(const Op& op, Signature signature) {
    if (op.kind == Kind::all_reduce && op.in.bytes >= zero_copy_from && !windows.empty() &&
        reduce_in_windows(op, signature))
      return;
    rounds.begin(op, signature);
    switch (op.kind) {
      case Kind::all_reduce:
      case Kind::reduce:
        // A first round is repeated if another rank proposed a shortcut that this one did not.
        while (!(takes_one_pass(op) ? reduce_in_one_pass(op) : reduce_in_two_passes(op))) {
        }
        break;
      case Kind::reduce_scatter: reduce_scatter(op); break;
      case Kind::scatter:
      case Kind::all_to_all: deal(op, signature.bytes); break;
      case Kind::broadcast: broadcast(op); break;
      default: gather(op);
    }
  }

  [[gnu::always_inline]] bool reduce_in_one_pass(const Op& op) {
    const std::size_t bytes = op.in.bytes;
    cpu::copy_bytes(rounds.outbox_for_all(bytes), op.in.data, bytes);
    rounds.post();
    if (op.kind == Kind::reduce && op.root != rank_) return true;
    if (!rounds.collect()) return false;
    for (int rank = 0; rank < size_; ++rank)
      source(rank) = rank == rank_ ? op.in.data : rounds.inbox_for_all(rank, bytes);
    op.kernel(op.reduction, sources_, op.out.data, nullptr, bytes);
    return true;
  }

  /// Chunk by chunk, each rank reduces one piece and then all gather the pieces. Between two ranks the
  /// piece is reduced in the slot that it came in, and goes back in it.
  [[gnu::noinline]] bool reduce_in_two_passes(const Op& op) {
    const cpu::Parts out{op.out, op.out.bytes};
    const bool wanted = op.out.bytes != 0;
    const bool in_place = op.in.data == op.out.data;
    for (std::size_t done = 0; done < op.in.bytes;) {
      const std::size_t chunk = std::min(op.in.bytes - done, link_.board.slot_bytes() * to_size(size_));
      const std::size_t piece = padded((chunk + to_size(size_) - 1) / to_size(size_));
      const auto start = [&](int rank) { return done + std::min(chunk, to_size(rank) * piece); };
      const auto length = [&](int rank) { return start(rank + 1) - start(rank); };

      for (int peer = next(rank_); peer != rank_; peer = next(peer)) {
        cpu::copy_bytes(rounds.outbox(peer, piece), op.in.data + start(peer), length(peer));
      }
      rounds.post();
      if (!rounds.collect()) return false;

      for (int rank = 0; rank < size_; ++rank)
        source(rank) = rank == rank_ ? op.in.data + start(rank_) : rounds.inbox(rank, piece);
      std::byte* reduced = rounds.outbox_for_all(piece);
      const bool cached = wanted && (in_place || op.out.bytes < cpu::uncached_from);
      op.kernel(op.reduction, sources_, reduced, cached ? op.out.data + start(rank_) : nullptr,
                length(rank_));
      if (wanted && !cached) out.write(0, start(rank_), length(rank_), reduced);
      rounds.post();
      rounds.collect();

      for (int peer = next(rank_); wanted && peer != rank_; peer = next(peer)) {
        const std::byte* theirs = rounds.inbox_for_all(peer, piece);
        cached ? cpu::copy_bytes(op.out.data + start(peer), theirs, length(peer))
               : out.write(0, start(peer), length(peer), theirs);
      }
      done += chunk;
    }
    return true;
  }

  /// Each rank reduces its piece straight from all inputs into all outputs.
  [[gnu::noinline]] bool reduce_in_windows(const Op& op, Signature signature) {
    const auto in = windows.find(op.in);
    const auto out = windows.find(op.out);
    if (in.stride == 0 || out.stride == 0) return false;
    signature.rows = Rounds::proposal | mix(in.digest, out.digest * 3);
    rounds.begin(op, signature);
    rounds.post();
    if (!rounds.collect()) return false;

    const std::size_t piece = padded((op.in.bytes + to_size(size_) - 1) / to_size(size_));
    const std::size_t end = std::min(op.in.bytes, to_size(rank_ + 1) * piece);
    const auto on = [this](int rank, std::byte* own, std::size_t stride) {
      return own + (rank - rank_) * static_cast<std::ptrdiff_t>(stride);
    };
    for (std::size_t at = to_size(rank_) * piece; at < end; at += Board::largest_slot) {
      const std::size_t bytes = std::min(end - at, Board::largest_slot);
      std::byte* own = op.out.data + at;
      for (int rank = 0; rank < size_; ++rank) source(rank) = on(rank, op.in.data + at, in.stride);
      op.kernel(op.reduction, sources_, own, on(next(rank_), own, out.stride), bytes);
      for (int peer = next(next(rank_)); peer != rank_; peer = next(peer))
        cpu::copy_bytes(on(peer, own, out.stride), own, bytes);
    }
    rounds.post();
    return rounds.collect();
  }

  /// One pass over several all-reduces, of any dtypes, if all ranks have grouped them alike.
  void run_fused(std::span<const Op* const> ops) {
    const Signature first{*ops[0], size_};
    rounds.record(*ops[0], first);
    std::uint64_t digest = 0;
    for (const Op* op : ops) digest = mix(mix(digest, Signature{*op, size_}.call), op->in.bytes);
    rounds.begin(*ops[0], {first.call, digest, Rounds::proposal | ops.size()});

    std::byte* outbox = rounds.outbox_for_all(Board::largest_slot);
    for (const Op* op : ops) {
      cpu::copy_bytes(outbox, op->in.data, op->in.bytes);
      outbox += padded(op->in.bytes);
    }
    rounds.post();
    if (!rounds.collect()) {
      run_recorded(*ops[0], first);
      for (const Op* op : ops.subspan(1)) run_alone(*op);
      return;
    }

    for (int rank = 0; rank < size_; ++rank) source(rank) = rounds.inbox_for_all(rank, Board::largest_slot);
    for (const Op* op : ops) {
      if (op != ops[0]) rounds.record(*op, {*op, size_});
      source(rank_) = op->in.data;
      op->kernel(op->reduction, sources_, op->out.data, nullptr, op->in.bytes);
      for (const std::byte*& from : sources_) from += padded(op->in.bytes);
    }
  }

  [[gnu::noinline]] void reduce_scatter(const Op& op) {
    const std::size_t part = op.out.bytes;
    const cpu::Parts in{op.in, part};
    std::size_t done = 0;
    do {
      const std::size_t bytes = std::min(part - done, link_.board.slot_bytes());
      for (int peer = next(rank_); peer != rank_; peer = next(peer))
        in.read(peer, done, bytes, rounds.outbox(peer, bytes));
      rounds.post();
      rounds.collect();
      in.for_each_run(rank_, done, bytes, [&](const std::byte* run, std::size_t offset, std::size_t length) {
        for (int rank = 0; rank < size_; ++rank)
          source(rank) = rank == rank_ ? run : rounds.inbox(rank, bytes) + offset;
        op.kernel(op.reduction, sources_, op.out.data + done + offset, nullptr, length);
      });
      done += bytes;
    } while (done < part);
  }

  [[gnu::noinline]] void broadcast(const Op& op) {
    const cpu::Parts out{op.out, op.out.bytes};
    std::size_t done = 0;
    do {
      const std::size_t bytes = std::min(op.out.bytes - done, Board::largest_slot);
      if (op.root == rank_) {
        rounds.settle();
        link_.courier.deliver(bytes, [&](cpu::Way way) {
          cpu::copy_bytes(rounds.root_outbox(bytes), op.in.data + done, bytes, way);
        });
        rounds.post();
        if (op.in.data != op.out.data) out.write(0, done, bytes, op.in.data + done);
      } else {
        rounds.post();
        rounds.collect();
        out.write(0, done, bytes, rounds.root_inbox(op.root, bytes));
      }
      done += bytes;
    } while (done < op.out.bytes);
  }

  /// gather, all_gather, and with no bytes, barrier.
  [[gnu::noinline]] void gather(const Op& op) {
    const bool takes = op.kind != Kind::gather || op.root == rank_;
    const bool gives = op.kind != Kind::gather || op.root != rank_;
    const cpu::Parts out{op.out, op.in.bytes};
    std::size_t done = 0;
    do {
      const std::size_t bytes = std::min(op.in.bytes - done, Board::largest_slot);
      const std::byte* own = op.in.data + done;
      const auto fill = [&](cpu::Way way) { cpu::copy_bytes(rounds.outbox_for_all(bytes), own, bytes, way); };
      rounds.settle();
      if (gives) takes ? fill(cpu::Way::cached) : link_.courier.deliver(bytes, fill);
      rounds.post();
      if (takes) {
        rounds.collect();
        for (int rank = 0; rank < size_; ++rank)
          source(rank) = rank == rank_ ? own : rounds.inbox_for_all(rank, bytes);
        out.write_each(done, bytes, sources_);
      }
      done += bytes;
    } while (done < op.in.bytes);
  }

  /// Ranks hand each other rank its own part: scatter and all_to_all.
  [[gnu::noinline]] void deal(const Op& op, std::size_t part) {
    const bool joins = op.kind == Kind::all_to_all;
    const bool gives = joins || op.root == rank_;
    const bool takes = joins || op.root != rank_;
    const cpu::Parts in{op.in, part};
    const cpu::Parts out{op.out, part};
    std::size_t done = 0;
    do {
      const std::size_t bytes = std::min(part - done, link_.board.slot_bytes());
      rounds.settle();
      for (int peer = next(rank_); gives && peer != rank_; peer = next(peer)) {
        const auto fill = [&](cpu::Way way) { in.read(peer, done, bytes, rounds.outbox(peer, bytes), way); };
        takes ? fill(cpu::Way::cached) : link_.courier.deliver(bytes, fill);
      }
      rounds.post();
      in.for_each_run(rank_, done, gives ? bytes : 0,
                      [&](const std::byte* run, std::size_t offset, std::size_t length) {
                        out.write(joins ? rank_ : 0, done + offset, length, run);
                      });
      if (takes) rounds.collect();
      for (int peer = next(rank_); takes && peer != rank_; peer = next(peer)) {
        if (joins || peer == op.root) out.write(joins ? peer : 0, done, bytes, rounds.inbox(peer, bytes));
      }
      done += bytes;
    } while (done < part);
  }

  /// Each rank starts with its neighbour, so that they do not all read the same one at once.
  [[nodiscard]] int next(int rank) const { return rank + 1 == size_ ? 0 : rank + 1; }
  const std::byte*& source(int rank) { return sources_[to_size(rank)]; }

  Link& link_;
  int rank_;
  int size_;
  std::size_t one_pass_limit_ = one_pass_limit(size_);
  std::vector<const std::byte*> sources_;
};

}  // namespace tutti::detail::shm
