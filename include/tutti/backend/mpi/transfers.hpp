#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <string>

#include <tutti/backend/cpu/bytes.hpp>
#include <tutti/backend/mpi/patience.hpp>

namespace tutti::detail::mpi {

using cpu::copy_bytes;

/// One send or receive under way. It goes in pieces, and a sender gets only so far ahead of its receiver.
class Transfer {
 public:
  /// The bytes that may be on their way to one rank, or wait there.
  static constexpr std::size_t window = 4 * largest_piece;

  /// A `synchronous` send finishes only once its receiver has taken all of it. That needs the link's check.
  Transfer(Link& link, const Op& op, bool synchronous = false)
      : link_{&link},
        op_{&op},
        header_{op, link.info.size},
        way_{op.kind == Kind::send ? 0 : 1},
        place_{link.peer(op.root).begun[way_]++},
        synchronous_{synchronous && op.kind == Kind::send} {
    link.recorder.record(header_.signature, op.site);
  }

  [[nodiscard]] bool finished() const { return link_->peer(op_->root).finished[way_] > place_; }
  [[nodiscard]] Link& link() const { return *link_; }

  /// Moves one piece if it can. This and `look` need the link's mutex.
  bool advance() {
    Link::Peer& peer = link_->peer(op_->root);
    if (peer.finished[way_] != place_) return false;
    link_->check(*op_);
    if (is_posted_) [[unlikely]]
      return finish_if_taken(peer);
    const std::size_t bytes = std::min(largest_piece, header_.signature.bytes - done_);
    if (!(op_->kind == Kind::send ? send(peer, bytes) : receive(peer, bytes))) {
      if (peer.has_left && (op_->kind == Kind::send || link_->mail.tray(op_->root, Tag::piece).empty()))
        link_->fail_for_leaver(*op_, op_->root, header_, 0);
      return false;
    }
    done_ += bytes;
    if (done_ != header_.signature.bytes) return true;
    is_posted_ = synchronous_;
    if (!synchronous_) ++peer.finished[way_];
    return true;
  }

  void look(Patience& patience) const {
    link_->check(*op_);
    patience.look({*link_, *op_, header_, 0, {&op_->root, 1}});
  }

 private:
  bool finish_if_taken(Link::Peer& peer) {
    if (peer.unanswered != 0) {
      if (peer.has_left) link_->fail_for_leaver(*op_, op_->root, header_, 0);
      return false;
    }
    ++peer.finished[way_];
    return true;
  }

  bool send(Link::Peer& peer, std::size_t bytes) {
    if (peer.unanswered >= window) return false;
    Mail& mail = link_->mail;
    Parcel* parcel = mail.parcels.take(sizeof(Header) + bytes);
    parcel->stamp(header_);
    copy_bytes(parcel->data(), op_->in.data + done_, bytes);
    peer.unanswered += parcel->bytes;
    mail.send(op_->root, Tag::piece, parcel);
    mail.parcels.drop(parcel);
    return true;
  }

  bool receive(Link::Peer& peer, std::size_t bytes) {
    Mail& mail = link_->mail;
    Tray& tray = mail.tray(op_->root, Tag::piece);
    if (tray.front() == nullptr) return false;
    Parcel* parcel = tray.pop();
    peer.last = parcel->header();
    if (peer.last.signature.payload() != header_.signature.payload()) fail_for_mismatch(peer.last);
    copy_bytes(op_->out.data + done_, parcel->data(), bytes);
    peer.unreported += parcel->bytes;
    mail.parcels.drop(parcel);
    if (peer.unreported >= largest_piece || link_->checks) {
      std::string notice{Link::Notice::used};
      put(notice, std::exchange(peer.unreported, 0));
      mail.send(op_->root, Tag::notice, notice);
    }
    return true;
  }

  [[noreturn, gnu::cold]] void fail_for_mismatch(const Header& sent) const {
    link_->fail_in(*op_, ErrorKind::mismatch,
                   {link_->info.disagreement(0), "\n  rank ", op_->root, ": ", sent.call(), "\n  rank ",
                    link_->info.rank, ": ", header_.call()});
  }

  Link* link_;
  const Op* op_;
  Header header_;
  int way_;
  std::uint64_t place_;  // among the messages that go this way between the two ranks
  std::size_t done_ = 0;
  bool synchronous_;
  bool is_posted_ = false;  // whether MPI has a synchronous send's last piece
};

/// The sends and receives of one launch, which progress together.
class Transfers {
 public:
  explicit Transfers(std::span<Transfer> transfers) : open_{transfers} {}

  /// True if any of them moved.
  bool advance() {
    bool moved = false;
    const Link* polled = nullptr;
    for (Transfer& transfer : open_) {
      if (transfer.finished()) continue;
      Link& link = transfer.link();
      const std::lock_guard lock{link.mutex};
      if (std::exchange(polled, &link) != &link) link.poll();
      moved = transfer.advance() || moved;
    }
    while (!open_.empty() && open_.front().finished()) open_ = open_.subspan(1);
    return moved;
  }

  void finish() {
    for (Patience patience; !open_.empty();) {
      if (advance()) {
        patience = {};
      } else if (patience.is_due()) {
        const std::lock_guard lock{open_.front().link().mutex};
        open_.front().look(patience);
      } else {
        patience.take();
      }
    }
  }

 private:
  std::span<Transfer> open_;
};

}  // namespace tutti::detail::mpi
