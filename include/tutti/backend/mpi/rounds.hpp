#pragma once

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include <tutti/backend/mpi/transfers.hpp>

namespace tutti::detail::mpi {

/// The protocol under every collective. In a round, each rank sends every other one message, if only a
/// header, and collects one from each. MPI's own collectives would not do: they cannot be given up, do not
/// tell who is missing, take a mismatch for data, and reduce in an order of their own.
class Rounds {
 public:
  explicit Rounds(Link& link)
      : link_{link},
        rank_{link.info.rank},
        size_{link.info.size},
        outboxes_(to_size(size_)),
        inboxes_(to_size(size_)) {}

  /// Sends and receives to keep moving during waits.
  Transfers* meanwhile = nullptr;

  /// Starts the rounds of `op`, which is collective number `call`.
  void begin(const Op& op, const Header& header, std::uint64_t call) {
    settle_in(op);
    header_ = header;
    call_ = call;
  }

  std::byte* outbox(int peer, std::size_t bytes) { return (outboxes_[to_size(peer)] = take(bytes))->data(); }

  /// For all that get no outbox of their own.
  std::byte* outbox_for_all(std::size_t bytes) { return (common_ = take(bytes))->data(); }

  /// Until the next `post`.
  [[nodiscard]] const std::byte* inbox(int peer) const { return inboxes_[to_size(peer)]->data(); }

  void post() {
    const std::lock_guard lock{link_.mutex};
    link_.check(*op_);
    Mail& mail = link_.mail;
    if (common_ == nullptr) common_ = mail.parcels.take(sizeof(Header));
    common_->stamp(header_);
    // Each rank starts with its neighbour, so that they do not all send to the same one at once.
    for (int peer = next(rank_); peer != rank_; peer = next(peer)) {
      Parcel* own = std::exchange(outboxes_[to_size(peer)], nullptr);
      if (own != nullptr) own->stamp(header_);
      mail.send(peer, Tag::round, own != nullptr ? own : common_);
      if (own != nullptr) mail.parcels.drop(own);
      if (Parcel* read = std::exchange(inboxes_[to_size(peer)], nullptr)) mail.parcels.drop(read);
    }
    mail.parcels.drop(std::exchange(common_, nullptr));
    settled_ = false;
  }

  /// Waits for all ranks to post. If `binding`, a failure counts only where it kept a rank from posting, so
  /// either all ranks throw or none does, unless this wait itself times out.
  void collect(bool binding = false) {
    for (Patience patience; !try_to_collect(patience, binding);) {
      if (meanwhile != nullptr && meanwhile->advance()) {
        patience = {};
      } else {
        patience.take();
      }
    }
  }

  /// A rank that only sends need not collect its last round at once, but it must before the next.
  void settle() {
    if (!settled_) collect();
  }

  /// Settles for the sake of another call.
  void settle_in(const Op& op) {
    op_ = &op;
    settle();
  }

  /// Settles if that takes no wait.
  void try_to_settle_in(const Op& op) {
    op_ = &op;
    if (Patience none; !settled_) try_to_collect(none, false);
  }

  /// Waits until MPI has taken all that this rank has sent, as it moves messages only while it is called.
  void flush(const Op& op) {
    for (Patience patience;; patience.take()) {
      const std::lock_guard lock{link_.mutex};
      if (!link_.mail.is_idle() || !link_.mail.error.empty()) link_.poll();
      link_.check(op);
      if (link_.has_sent_all()) return;
      if (!patience.is_due()) continue;
      absent_.clear();
      for (int rank = 0; rank < size_; ++rank) {
        if (link_.is_sending_to(rank)) absent_.push_back(rank);
      }
      patience.look({link_, op, Header{op, size_}, is_transfer(op.kind) ? 0 : call_, absent_});
    }
  }

  [[nodiscard]] int next(int rank) const { return rank + 1 == size_ ? 0 : rank + 1; }

 private:
  Parcel* take(std::size_t bytes) {
    const std::lock_guard lock{link_.mutex};
    return link_.mail.parcels.take(sizeof(Header) + bytes);
  }

  bool try_to_collect(Patience& patience, bool binding) {
    const std::lock_guard lock{link_.mutex};
    link_.poll();
    if (!binding || !link_.may_call_mpi()) link_.check(*op_);
    absent_.clear();
    bool agreed = true;
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      Parcel*& inbox = inboxes_[to_size(peer)];
      if (Tray& tray = link_.mail.tray(peer, Tag::round); inbox == nullptr && tray.front() != nullptr) {
        inbox = tray.pop();
        link_.peer(peer).last = inbox->header();
      }
      if (inbox == nullptr) absent_.push_back(peer);
      agreed = agreed && (inbox == nullptr || inbox->header().signature == header_.signature);
    }
    // A moment for the others to arrive makes the message whole.
    if (!agreed && (absent_.empty() || patience.waited() >= Milliseconds{250})) fail_for_mismatch();
    if (absent_.empty()) return settled_ = true;
    if (agreed && patience.is_due()) look_at_absentees(patience);
    return false;
  }

  [[gnu::cold]] void look_at_absentees(Patience& patience) {
    for (const int rank : absent_) {
      if (!link_.mail.tray(rank, Tag::round).empty()) continue;
      if (link_.peer(rank).has_failed) link_.check(*op_);
      if (link_.peer(rank).has_left) link_.fail_for_leaver(*op_, rank, header_, call_);
    }
    patience.look({link_, *op_, header_, call_, absent_});
  }

  [[noreturn, gnu::cold]] void fail_for_mismatch() const {
    constexpr int always_shown = 16;
    std::string calls;
    const char* advice = "";
    for (int rank = 0, dissenters = 0; rank < size_; ++rank) {
      const Parcel* inbox = inboxes_[to_size(rank)];
      const Header theirs = inbox != nullptr ? inbox->header() : header_;
      const bool dissents = theirs.signature != header_.signature && dissenters++ < always_shown;
      if (dissents && *advice == '\0') advice = cpu::grouping_advice(header_.signature, theirs.signature);
      if (rank < always_shown || rank == rank_ || dissents) {
        append(calls, {"\n  rank ", rank, ": ",
                       inbox != nullptr || rank == rank_ ? theirs.call() : "has not made this call yet"});
      }
    }
    link_.fail_in(*op_, ErrorKind::mismatch, {link_.info.disagreement(call_), calls, advice});
  }

  Link& link_;
  int rank_;
  int size_;
  const Op* op_ = nullptr;
  Header header_;
  std::uint64_t call_ = 0;
  bool settled_ = true;
  Parcel* common_ = nullptr;
  std::vector<Parcel*> outboxes_;
  std::vector<Parcel*> inboxes_;
  std::vector<int> absent_;
};

}  // namespace tutti::detail::mpi
