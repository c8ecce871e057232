#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include <tutti/backend/cpu/bytes.hpp>
#include <tutti/backend/shm/patience.hpp>

namespace tutti::detail::shm {

/// This rank's count of what has gone through one channel.
struct Tally {
  std::uint64_t pieces = 0;
  std::uint64_t known_taken = 0;  ///< the sender's copy of Channel::taken, to spare reading it
  std::uint64_t begun = 0;        ///< messages
  std::uint64_t finished = 0;
};

/// One send or receive under way. A message goes in pieces through the channel's ring of slots.
class Transfer {
 public:
  /// A `synchronous` send finishes only once its receiver has taken all of it.
  Transfer(Link& link, Tally& tally, const Op& op, bool synchronous)
      : link_{&link},
        tally_{&tally},
        op_{&op},
        signature_{op, link.info.size},
        place_{tally.begun++},
        synchronous_{synchronous && op.kind == Kind::send} {
    link.own_seat().recorder.record(signature_, op.site);
  }

  [[nodiscard]] bool finished() const { return tally_->finished > place_; }
  [[nodiscard]] Link& link() const { return *link_; }
  [[nodiscard]] const Op& op() const { return *op_; }

  /// Moves one piece if it can.
  bool advance() {
    if (tally_->finished != place_) return false;
    if (synchronous_) [[unlikely]]
      return advance_synchronously();
    if (!move_piece()) return false;
    if (done_ == signature_.bytes) ++tally_->finished;
    return true;
  }

 private:
  [[gnu::noinline]] bool advance_synchronously() {
    if (!is_posted_) {
      const bool moved = move_piece();
      is_posted_ = moved && done_ == signature_.bytes;
      return moved;
    }
    const Channel& channel = link_->board.channel(link_->info.rank, op_->root);
    if (channel.taken.load(std::memory_order_acquire) != tally_->pieces) return false;
    ++tally_->finished;
    return true;
  }

  [[gnu::always_inline]] bool move_piece() {
    const std::size_t bytes = std::min(link_->board.parcel_bytes(), signature_.bytes - done_);
    if (!(op_->kind == Kind::send ? send(bytes) : receive(bytes))) return false;
    link_->announce();
    done_ += bytes;
    return true;
  }

  bool send(std::size_t bytes) {
    const int rank = link_->info.rank;
    Channel& channel = link_->board.channel(rank, op_->root);
    const std::uint64_t piece = tally_->pieces;
    if (piece - tally_->known_taken == Channel::depth)
      tally_->known_taken = channel.taken.load(std::memory_order_acquire);
    if (piece - tally_->known_taken == Channel::depth) return false;
    Envelope& envelope = channel.envelopes[piece % Channel::depth];
    std::byte* slot =
        bytes <= sizeof envelope.payload ? envelope.payload : link_->board.parcel(rank, op_->root, piece);
    link_->courier.deliver(bytes,
                           [&](cpu::Way way) { cpu::copy_bytes(slot, op_->in.data + done_, bytes, way); });
    envelope.signature = signature_;
    envelope.number.store(++tally_->pieces, std::memory_order_release);
    return true;
  }

  bool receive(std::size_t bytes) {
    const int rank = link_->info.rank;
    Channel& channel = link_->board.channel(op_->root, rank);
    const std::uint64_t piece = tally_->pieces;
    const Envelope& envelope = channel.envelopes[piece % Channel::depth];
    if (envelope.number.load(std::memory_order_acquire) != piece + 1) return false;
    if (envelope.signature.payload() != signature_.payload()) fail_for_mismatch(envelope.signature);
    cpu::Parts{op_->out, op_->out.bytes}.write(
        0, done_, bytes,
        bytes <= sizeof envelope.payload ? envelope.payload : link_->board.parcel(op_->root, rank, piece));
    channel.taken.store(++tally_->pieces, std::memory_order_release);
    return true;
  }

  [[noreturn, gnu::cold]] void fail_for_mismatch(const Signature& sent) const {
    link_->fail_in(*op_, ErrorKind::mismatch,
                   {link_->info.disagreement(0), "\n  rank ", op_->root, ": ",
                    link_->board.seat(op_->root).recorder.find(sent), "\n  rank ", link_->info.rank, ": ",
                    link_->own_seat().recorder.find(signature_)});
  }

  Link* link_;
  Tally* tally_;
  const Op* op_;
  Signature signature_;
  std::uint64_t place_;  // among the channel's messages
  std::size_t done_ = 0;
  bool synchronous_;
  bool is_posted_ = false;  // whether a synchronous send's last piece is in the channel
};

/// The sends and receives of one launch, which progress together.
class Transfers {
 public:
  Transfers(std::span<Transfer> transfers, bool one_communicator)
      : open_{transfers}, woken_{one_communicator ? Patience::Woken::by_anyone : Patience::Woken::by_clock} {}

  [[nodiscard]] bool finished() const { return open_.empty(); }
  [[nodiscard]] Patience::Woken woken() const { return woken_; }

  /// True if any of them moved.
  [[gnu::noinline]] bool advance() {
    bool moved = false;
    for (Transfer& transfer : open_) moved = transfer.advance() || moved;
    while (!open_.empty() && open_.front().finished()) open_ = open_.subspan(1);
    return moved;
  }

  void finish() {
    while (!finished()) {
      const Transfer& oldest = open_.front();
      for (Patience patience{oldest.link(), oldest.op(), oldest.op().root, 0, woken_}; !advance();) {
        if (patience.pause() && look_at_every_peer()) break;
      }
    }
  }

 private:
  /// Patience watches only the oldest transfer's peer. True if a transfer has moved after all.
  [[gnu::cold]] bool look_at_every_peer() {
    const Link* seen = &open_.front().link();
    for (const Transfer& transfer : open_) {
      const Link& link = transfer.link();
      const Op& op = transfer.op();
      if (std::exchange(seen, &link) != &link) link.look_for_deaths();
      link.check(name_of(op), op.site);
      if (transfer.finished() || !link.has_left(op.root)) continue;
      if (advance()) return true;
      link.fail_for_leaver(op, op.root, 0);
    }
    return false;
  }

  std::span<Transfer> open_;
  Patience::Woken woken_;
};

}  // namespace tutti::detail::shm
