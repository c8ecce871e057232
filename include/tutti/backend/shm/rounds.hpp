#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>

#include <tutti/backend/shm/transfers.hpp>
#include <tutti/os/backoff.hpp>

namespace tutti::detail::shm {

/// The protocol under every collective. In a round, each rank fills its outboxes, posts one envelope,
/// collects everyone else's and reads its inboxes. Buffers alternate between rounds and need no
/// acknowledgement: who has posted a round has read the one before. Each envelope carries its call's
/// signature, so ranks that disagree find out before they read a byte.
class Rounds {
 public:
  /// In `Signature::rows`: the rank proposes a faster way, which is taken only if all ranks propose it.
  static constexpr std::uint64_t proposal = std::uint64_t{1} << 63;

  explicit Rounds(Link& link) : link_{link}, rank_{link.info.rank}, size_{link.info.size} {}

  /// Sends and receives to keep moving during waits.
  Transfers* meanwhile = nullptr;

  void record(const Op& op, const Signature& signature) { recorder_.record(signature, op.site); }

  /// Starts the rounds of `op`, which has just been recorded.
  void begin(const Op& op, const Signature& signature) {
    op_ = &op;
    settle();
    signature_ = signature;
    call_ = recorder_.collectives();
  }

  [[nodiscard]] std::byte* outbox(int peer, std::size_t bytes) const {
    return size_ == 2 ? outbox_for_all(bytes) : link_.board.slot(rank_, peer, round_ + 1);
  }
  [[nodiscard]] std::byte* outbox_for_all(std::size_t bytes) const {
    return bulletin(rank_, round_ + 1, bytes);
  }
  [[nodiscard]] std::byte* inbox(int peer, std::size_t bytes) const {
    return size_ == 2 ? inbox_for_all(peer, bytes) : link_.board.slot(peer, rank_, round_);
  }
  [[nodiscard]] std::byte* inbox_for_all(int peer, std::size_t bytes) const {
    return bulletin(peer, round_, bytes);
  }

  /// Where a broadcast's root writes the next round, and where the others read this one.
  [[nodiscard]] std::byte* root_outbox(std::size_t bytes) const {
    return bytes < Board::belt_from ? outbox_for_all(bytes) : link_.board.belt(round_ + 1);
  }
  [[nodiscard]] std::byte* root_inbox(int root, std::size_t bytes) const {
    return bytes < Board::belt_from ? inbox_for_all(root, bytes) : link_.board.belt(round_);
  }

  void post() {
    Envelope& own = envelope(rank_, ++round_);
    own.signature = signature_;
    own.number.store(round_, std::memory_order_release);
    link_.announce();
    settled_ = false;
  }

  /// Waits for all ranks to post. False, on all of them, if they did not all make the same proposal.
  [[gnu::always_inline]] bool collect() {
    bool unanimous = true;
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      const Envelope& theirs = envelope(peer, round_);
      if (theirs.number.load(std::memory_order_acquire) != round_) await(peer);
      if (size_ == 2) cpu::claim(&theirs);  // this rank's next envelope
      if (theirs.signature != signature_) [[unlikely]]
        unanimous = dissent(theirs.signature);
    }
    settled_ = true;
    return unanimous;
  }

  /// A rank that only sends need not collect its last round at once, but it must before it writes again.
  void settle() {
    if (!settled_) collect_late();
  }

  /// Settles for the sake of another call than a collective.
  void settle_in(const Op& op) {
    op_ = &op;
    settle();
  }

  /// Whether `settle` would return at once.
  [[nodiscard]] bool can_settle() const {
    for (int peer = 0; !settled_ && peer < size_; ++peer) {
      if (peer != rank_ && envelope(peer, round_).number.load(std::memory_order_relaxed) != round_)
        return false;
    }
    return true;
  }

 private:
  [[nodiscard]] Envelope& envelope(int rank, std::uint64_t round) const {
    return link_.board.envelope(rank, round);
  }

  [[nodiscard]] std::byte* bulletin(int rank, std::uint64_t round, std::size_t bytes) const {
    return bytes <= sizeof Envelope::payload ? envelope(rank, round).payload
                                             : link_.board.bulletin(rank, round);
  }

  [[gnu::noinline]] void collect_late() { collect(); }

  [[gnu::noinline]] void await(int peer) const {
    const std::atomic<std::uint64_t>& number = envelope(peer, round_).number;
    for (bool moved = true; moved;) {
      const bool busy = meanwhile != nullptr && !meanwhile->finished();
      Patience patience{link_, *op_, peer, round_, busy ? meanwhile->woken() : Patience::Woken::by_peer};
      moved = false;
      while (number.load(std::memory_order_acquire) != round_ && !(moved = busy && meanwhile->advance()))
        patience.pause();
    }
  }

  /// Returns false if the difference is one of proposals; otherwise it is a mismatch.
  [[gnu::cold]] [[nodiscard]] bool dissent(const Signature& theirs) const {
    const bool proposed = ((theirs.rows | signature_.rows) & proposal) != 0;
    if (proposed && theirs.kind() == signature_.kind()) return false;

    // A moment for the others to arrive makes the message whole.
    const Deadline deadline{Milliseconds{250}};
    for (Backoff backoff; !can_settle() && !deadline.passed() && !link_.has_failed();) backoff.pause();
    std::string calls;
    for (int rank = 0; rank < size_; ++rank) {
      constexpr int always_shown = 16;
      const Envelope& posted = envelope(rank, round_);
      const bool differs =
          posted.number.load(std::memory_order_acquire) == round_ && posted.signature != signature_;
      if (rank < always_shown || rank == rank_ || differs) {
        append(calls, {"\n  rank ", rank, ": ", link_.board.seat(rank).recorder.collective(call_)});
      }
    }
    link_.fail_in(*op_, ErrorKind::mismatch,
                  {link_.info.disagreement(call_), calls, cpu::grouping_advice(signature_, theirs)});
  }

  Link& link_;
  Recorder& recorder_ = link_.own_seat().recorder;
  int rank_;
  int size_;
  const Op* op_ = nullptr;
  Signature signature_;
  std::uint64_t call_ = 0;
  std::uint64_t round_ = 0;
  bool settled_ = true;
};

}  // namespace tutti::detail::shm
