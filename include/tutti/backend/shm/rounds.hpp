#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include <tutti/backend/cpu/failures.hpp>
#include <tutti/backend/shm/transfers.hpp>
#include <tutti/os/backoff.hpp>

namespace tutti::detail::shm {

/// The rounds of cpu/algorithms.hpp in shared memory. A rank posts by writing its MessageHeader, and collects
/// by reading all others'. Buffers alternate between rounds and need no acknowledgement: a rank that has
/// posted a round has read the one before. Each header carries its call's signature, so ranks that disagree
/// find out before they read a byte.
///
/// A rank may propose a faster algorithm that needs the peers' consent. If not all make the same proposal,
/// the round is void on all ranks, and they repeat it without one.
class RoundProtocol {
 public:
  /// Marks a proposal in `Signature::shape`.
  static constexpr std::uint64_t proposal = std::uint64_t{1} << 63;

  explicit RoundProtocol(ShmContext& context)
      : context_{context}, rank_{context.info.rank}, size_{context.info.size} {}

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] std::size_t max_bytes_per_peer() const { return context_.layout.pair_slot_bytes(); }

  void advance_while_waiting(TransferSet* transfers) { transfers_ = transfers; }

  void record(const Op& op, const Signature& signature) { recorder_.record(signature, op.site); }

  /// Starts the rounds of `op`, which has just been recorded.
  void begin(const Op& op, const Signature& signature) {
    op_ = &op;
    complete_round();
    signature_ = signature;
    call_ = recorder_.collectives();
  }

  /// For one peer. Send buffers belong to the next round, and receive buffers to the last one posted.
  [[nodiscard]] std::byte* send_buffer(int peer, std::size_t bytes) const {
    return size_ == 2 ? shared_send_buffer(bytes) : context_.layout.pair_slot(rank_, peer, round_ + 1);
  }
  [[nodiscard]] std::byte* recv_buffer(int peer, std::size_t bytes) const {
    return size_ == 2 ? shared_recv_buffer(peer, bytes) : context_.layout.pair_slot(peer, rank_, round_);
  }

  /// For data that all peers read.
  [[nodiscard]] std::byte* shared_send_buffer(std::size_t bytes) const {
    return shared_buffer(rank_, round_ + 1, bytes);
  }
  [[nodiscard]] std::byte* shared_recv_buffer(int peer, std::size_t bytes) const {
    return shared_buffer(peer, round_, bytes);
  }

  /// For a broadcast's data.
  [[nodiscard]] std::byte* root_send_buffer(std::size_t bytes) const {
    return bytes < ShmLayout::min_ring_bytes ? shared_send_buffer(bytes)
                                             : context_.layout.ring_slot(round_ + 1);
  }
  [[nodiscard]] std::byte* root_recv_buffer(int root, std::size_t bytes) const {
    return bytes < ShmLayout::min_ring_bytes ? shared_recv_buffer(root, bytes)
                                             : context_.layout.ring_slot(round_);
  }

  void post() {
    MessageHeader& own = header(rank_, ++round_);
    own.signature = signature_;
    own.sequence.store(round_, std::memory_order_release);
    context_.notify_peers();
    is_collected_ = false;
  }

  /// Waits for all ranks to post. False, on all of them, if they did not all make the same proposal.
  [[gnu::always_inline]] bool collect() {
    bool unanimous = true;
    for (int peer = 0; peer < size_; ++peer) {
      if (peer == rank_) continue;
      const MessageHeader& theirs = header(peer, round_);
      if (theirs.sequence.load(std::memory_order_acquire) != round_) wait_for(peer);
      if (size_ == 2) cpu::prefetch_for_write(&theirs);  // this rank's next header
      if (theirs.signature != signature_) [[unlikely]] {
        if (!is_rejected_proposal(theirs.signature)) fail_for_mismatch(theirs.signature);
        unanimous = false;
      }
    }
    is_collected_ = true;
    return unanimous;
  }

  /// Collects the last round, if this rank only sent in it and has not yet.
  void complete_round() {
    if (!is_collected_) collect_deferred();
  }

  /// The same, with errors that name `op`.
  void complete_round_in(const Op& op) {
    const Op* const current = std::exchange(op_, &op);
    complete_round();
    op_ = current;
  }

  /// Compares the last round with the peers that have posted it. True if no other post is to come.
  [[gnu::cold]] bool try_complete_round_in(const Op& op) {
    op_ = &op;
    bool complete = true;
    for (int peer = 0; !is_collected_ && peer < size_; ++peer) {
      if (peer == rank_) continue;
      const bool has_left = context_.has_left(peer);
      const MessageHeader& theirs = header(peer, round_);
      if (theirs.sequence.load(std::memory_order_acquire) != round_) {
        complete = complete && has_left;
      } else if (theirs.signature != signature_) {
        fail_for_mismatch(theirs.signature);
      }
    }
    return complete;
  }

  /// Whether `complete_round` would return at once.
  [[nodiscard]] bool have_all_posted() const {
    for (int peer = 0; !is_collected_ && peer < size_; ++peer) {
      if (peer != rank_ && header(peer, round_).sequence.load(std::memory_order_relaxed) != round_)
        return false;
    }
    return true;
  }

 private:
  [[nodiscard]] MessageHeader& header(int rank, std::uint64_t round) const {
    return context_.layout.header(rank, round);
  }

  [[nodiscard]] std::byte* shared_buffer(int rank, std::uint64_t round, std::size_t bytes) const {
    return bytes <= sizeof MessageHeader::payload ? header(rank, round).payload
                                                  : context_.layout.shared_slot(rank, round);
  }

  [[gnu::noinline]] void collect_deferred() { collect(); }

  [[gnu::noinline]] void wait_for(int peer) const {
    const std::atomic<std::uint64_t>& sequence = header(peer, round_).sequence;
    for (bool moved = true; moved;) {
      const bool has_transfers = transfers_ != nullptr && !transfers_->finished();
      PeerWait wait{context_, *op_, peer, round_,
                    has_transfers ? transfers_->wake_on(context_) : WakeOn::peer};
      moved = false;
      while (sequence.load(std::memory_order_acquire) != round_ &&
             !(moved = has_transfers && transfers_->advance()))
        wait.pause();
    }
  }

  [[nodiscard]] bool is_rejected_proposal(const Signature& theirs) const {
    return ((theirs.shape | signature_.shape) & proposal) != 0 && theirs.kind() == signature_.kind() &&
           theirs.origin_id() == signature_.origin_id();
  }

  [[noreturn, gnu::cold]] void fail_for_mismatch(const Signature& theirs) const {
    const Deadline deadline{failures::mismatch_grace};
    for (Backoff backoff; !have_all_posted() && !deadline.passed() && !context_.has_failed();)
      backoff.pause();
    std::string calls;
    for (int rank = 0; rank < size_; ++rank) {
      const MessageHeader& posted = header(rank, round_);
      const bool differs =
          posted.sequence.load(std::memory_order_acquire) == round_ && posted.signature != signature_;
      if (rank < failures::listed_ranks || rank == rank_ || differs)
        calls += failures::call_line(rank, context_.layout.rank_slot(rank).recorder.collective(call_));
    }
    calls += cpu::grouping_advice(signature_, theirs);
    context_.fail_in(*op_, failures::collective_mismatch(context_.info, call_, calls));
  }

  TransferSet* transfers_ = nullptr;
  ShmContext& context_;
  Recorder& recorder_ = context_.own_slot().recorder;
  int rank_;
  int size_;
  const Op* op_ = nullptr;
  Signature signature_;
  std::uint64_t call_ = 0;
  std::uint64_t round_ = 0;
  bool is_collected_ = true;
};

}  // namespace tutti::detail::shm
