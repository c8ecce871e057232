#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <ctime>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <tutti/backend/cpu/failures.hpp>
#include <tutti/backend/cpu/peers.hpp>
#include <tutti/backend/shm/combining_tree.hpp>
#include <tutti/backend/shm/transfers.hpp>
#include <tutti/os/backoff.hpp>

namespace tutti::detail::shm {

/// The rounds of cpu/algorithms.hpp in shared memory. A rank posts by writing its MessageHeader, and collects
/// by reading all others', or the summary of the combining tree. Buffers alternate between rounds and need no
/// acknowledgement: a rank that has posted a round has read the one before. Each header carries its call's
/// signature, so ranks that disagree find out before they read a byte.
///
/// In a broadcast a rank may run ahead: it posts rounds, and reads the root's, before it has collected
/// earlier ones. Their number is its lead.
///
/// Two ranks post in their swap headers, unless the round before was a broadcast's. They compare rounds in
/// order, so they have agreed on that one before either looks for this one.
///
/// A rank may propose a faster algorithm that needs the peers' consent. If not all make the same proposal,
/// the round is void on all ranks, and they repeat it without one.
class RoundProtocol {
 public:
  /// Marks a proposal in `Signature::shape`.
  static constexpr std::uint64_t proposal = std::uint64_t{1} << 63;

  explicit RoundProtocol(ShmContext& context)
      : context_{context}, rank_{context.info.rank}, size_{context.info.size}, compared_(to_size(size_)) {}

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] std::size_t max_bytes_per_peer() const { return context_.layout.pair_slot_bytes(); }

  void advance_while_waiting(TransferSet* transfers) { transfers_ = transfers; }

  void record(const Op& op, const Signature& signature) { recorder_.record(signature, op.site); }

  /// Starts the rounds of `op`, which has just been recorded.
  void begin(const Op& op, const Signature& signature) {
    begin_ahead(op, signature);
    complete_round();
  }

  /// The same, while earlier rounds may be left to collect. `limit_lead` must come before each post.
  void begin_ahead(const Op& op, const Signature& signature) {
    op_ = &op;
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

  /// For a broadcast's data. The root's lead must be below `ShmLayout::ring_depth`.
  [[nodiscard]] std::byte* root_send_buffer(std::size_t bytes) const {
    return root_buffer(rank_, round_ + 1, bytes);
  }
  [[nodiscard]] std::byte* root_recv_buffer(int root, std::size_t bytes) const {
    return root_buffer(root, round_, bytes);
  }

  /// Keeps the lead below `limit`, with the next round.
  void limit_lead(std::uint64_t limit) {
    if (round_ + 1 - collected_ >= limit) catch_up(round_ + 1 - limit / 2);
    if (record_of(round_ + 1).is_swapped) complete_round();
    if (collected_ != round_ && is_health_check_due()) check_health();
  }

  /// For a root, before it writes a chunk. Only the first of two ranks that take themselves for the root gets
  /// the slot. The other posts what matches no receiver's call, and so throws.
  void claim_ring_slot(std::size_t bytes) {
    if (size_ == 2 || bytes <= sizeof MessageHeader::payload) return;
    const std::uint64_t round = round_ + 1;
    if (context_.layout.control().ring_claims[round % max_lead].exchange(round) == round) [[unlikely]]
      fail_as_second_root();
  }

  [[gnu::always_inline]] void post() {
    if (MessageHeader* const summary = post_header(signature_))
      summary->sequence.store(round_, std::memory_order_release);
  }

  /// Whether there is a combining tree.
  [[nodiscard]] bool can_combine() const { return size_ > fan_in; }

  /// Posts. The last rank to do so, if all agree, calls `combine`, which fills a buffer of `bytes` for all
  /// from the receive buffers.
  template <std::invocable<std::byte*> Combine>
  void post_and_combine(std::size_t bytes, Combine combine) {
    MessageHeader* const summary = post_header(signature_);
    if (summary == nullptr) return;
    if (summary->signature == signature_) combine(combined_buffer(bytes));
    summary->sequence.store(round_, std::memory_order_release);
  }

  /// What `combine` has written in the round just collected; null if it has not finished.
  [[nodiscard]] const std::byte* combined(std::size_t bytes) const {
    const bool is_published =
        context_.layout.tree(round_)->sequence.load(std::memory_order_acquire) == round_;
    return is_published ? combined_buffer(bytes) : nullptr;
  }

  /// Waits for all ranks to post. False, on all of them, if they did not all make the same proposal.
  [[gnu::always_inline]] bool collect() { return collect_next(signature_); }

  /// Waits for one rank to post, and compares all of its rounds so far.
  void collect_from(int peer) {
    std::uint64_t& compared = compared_[to_size(peer)];
    for (compared = std::max(compared, collected_); compared != round_; ++compared)
      compare(peer, compared + 1, record_of(compared + 1).signature);
    if (size_ == 2) collected_ = round_;
  }

  /// Collects the rounds that are left.
  void complete_round() {
    if (collected_ != round_) collect_through(round_);
  }

  /// The same, with errors that name `op`.
  void complete_round_in(const Op& op) {
    const Op* const current = std::exchange(op_, &op);
    complete_round();
    op_ = current;
  }

  /// Collects the rounds that all ranks have posted.
  void collect_posted_in(const Op& op) {
    const Op* const current = std::exchange(op_, &op);
    while (collected_ != round_ && have_all_posted(collected_ + 1)) collect_through(collected_ + 1);
    op_ = current;
  }

  /// Compares the rounds that are left with the peers that have posted them. True if no other post is to
  /// come.
  [[gnu::cold]] bool try_complete_round_in(const Op& op) {
    op_ = &op;
    bool complete = true;
    for (std::uint64_t round = collected_ + 1; round <= round_; ++round) {
      for (const int peer : cpu::Peers{rank_, size_}) {
        const bool has_left = context_.has_left(peer);
        if (has_posted(peer, round)) {
          compare(peer, round, record_of(round).signature);
        } else {
          complete = complete && has_left;
        }
      }
    }
    return complete;
  }

  /// The failure for a peer that has left before a round that this rank has posted.
  [[nodiscard, gnu::cold]] std::optional<Failure> find_leaver() const {
    if (!context_.layout.control().has_leaver.load()) return std::nullopt;
    for (std::uint64_t round = collected_ + 1; round <= round_; ++round) {
      for (const int peer : cpu::Peers{rank_, size_}) {
        if (context_.has_left(peer) && !has_posted(peer, round))
          return context_.leaver_failure(peer, awaited(round));
      }
    }
    return std::nullopt;
  }

 private:
  /// What this rank keeps of a round until it has collected it.
  struct RoundRecord {
    Signature signature;
    std::uint64_t call = 0;
    bool is_swapped = true;  ///< known once the round before has been posted
  };

  [[nodiscard]] const RoundRecord& record_of(std::uint64_t round) const { return records_[round % max_lead]; }

  [[nodiscard]] MessageHeader& header(int rank, std::uint64_t round) const {
    return record_of(round).is_swapped ? context_.layout.swap_header(rank, round)
                                       : context_.layout.ring_header(rank, round);
  }
  [[nodiscard]] bool has_posted(int rank, std::uint64_t round) const {
    return header(rank, round).sequence.load(std::memory_order_acquire) == round;
  }
  [[nodiscard]] bool have_all_posted(std::uint64_t round) const {
    for (const int peer : cpu::Peers{rank_, size_}) {
      if (!has_posted(peer, round)) return false;
    }
    return true;
  }

  [[nodiscard]] std::byte* shared_buffer(int rank, std::uint64_t round, std::size_t bytes) const {
    return bytes <= sizeof MessageHeader::payload ? header(rank, round).payload
                                                  : context_.layout.shared_slot(rank, round);
  }
  [[nodiscard]] std::byte* root_buffer(int root, std::uint64_t round, std::size_t bytes) const {
    return bytes <= sizeof MessageHeader::payload ? header(root, round).payload
                                                  : context_.layout.ring_slot(round, bytes);
  }
  [[nodiscard]] std::byte* combined_buffer(std::size_t bytes) const {
    return bytes <= sizeof MessageHeader::payload ? context_.layout.tree(round_)->payload
                                                  : context_.layout.combined_slot(round_);
  }

  /// Returns the summary if this rank must publish it.
  [[gnu::always_inline]] MessageHeader* post_header(const Signature& shown) {
    MessageHeader& own = header(rank_, ++round_);
    own.signature = shown;
    own.sequence.store(round_, std::memory_order_release);
    context_.notify_peers();

    records_[round_ % max_lead].signature = signature_;
    records_[round_ % max_lead].call = call_;
    const bool swaps_next = size_ == 2 && signature_.kind() != Kind::broadcast;
    records_[(round_ + 1) % max_lead].is_swapped = swaps_next;
    if (!swaps_next) cpu::prefetch_for_write(&context_.layout.ring_header(rank_, round_ + prefetched_rounds));
    return has_summary(round_) ? arrive(context_.layout, rank_, size_, round_) : nullptr;
  }

  [[nodiscard]] bool has_summary(std::uint64_t round) const { return can_combine() && round != 1; }

  [[gnu::always_inline]] bool collect_next(const Signature& own) {
    const std::uint64_t round = collected_ + 1;
    bool unanimous = true;
    if (!has_summary(round) || !is_confirmed_by_summary(round, own)) {
      for (int peer = 0; peer < size_; ++peer) {
        if (peer != rank_ && !compare(peer, round, own)) unanimous = false;
      }
    }
    collected_ = round;
    return unanimous;
  }

  [[gnu::noinline]] void collect_through(std::uint64_t round) {
    while (collected_ < round) collect_next(record_of(collected_ + 1).signature);
  }

  /// A rank that runs ahead does not wait, and so would miss the health checks of a PeerWait.
  bool is_health_check_due() {
    timespec now{};
    ::clock_gettime(CLOCK_MONOTONIC_COARSE, &now);
    const std::int64_t period = (std::chrono::seconds{now.tv_sec} + std::chrono::nanoseconds{now.tv_nsec}) /
                                PeerWait::health_check_period;
    return std::exchange(checked_period_, period) != period;
  }

  [[gnu::cold]] void check_health() {
    try_complete_round_in(*op_);
    context_.take_turn_looking_for_deaths();
    if (const std::optional<Failure> leaver = find_leaver()) context_.fail(*leaver);
    context_.check(name_of(*op_), op_->site);
  }

  [[gnu::cold]] void fail_as_second_root() {
    if (MessageHeader* const summary = post_header(no_common_signature()))
      summary->sequence.store(round_, std::memory_order_release);
    complete_round();
  }

  /// It first polls the last of these rounds, so that peers can post the others without losing each line to
  /// it.
  [[gnu::noinline]] void catch_up(std::uint64_t round) {
    if (!can_combine()) poll(header(*cpu::Peers{rank_, size_}, round), round);
    collect_through(round);
  }

  bool poll(const MessageHeader& awaited, std::uint64_t round) const {
    return has_transfers() ? awaited.sequence.load(std::memory_order_acquire) == round
                           : poll_briefly(context_, awaited, round);
  }

  [[nodiscard, gnu::noinline]] bool is_confirmed_by_summary(std::uint64_t round, const Signature& own) const {
    const MessageHeader& summary = *context_.layout.tree(round);
    // A summary wakes no one, so a long wait is for the first rank that has not posted.
    for (int peer = 0; !poll(summary, round); ++peer) {
      while (peer < size_ && has_posted(peer, round) && header(peer, round).signature == own) ++peer;
      if (peer == size_) return poll(summary, round) && summary.signature == own;
      if (has_posted(peer, round)) return false;
      wait_for(peer, round);
      if (header(peer, round).signature != own) return false;
    }
    return summary.signature == own;
  }

  /// Waits for a peer's post. False if one of the two has made a proposal that the other has not.
  [[gnu::always_inline]] bool compare(int peer, std::uint64_t round, const Signature& own) const {
    if (!has_posted(peer, round)) wait_for(peer, round);
    const Signature& theirs = header(peer, round).signature;
    if (record_of(round + 1).is_swapped) cpu::prefetch_for_write(&theirs);  // this rank's next header
    if (theirs == own) [[likely]]
      return true;
    if (((theirs.shape | own.shape) & proposal) == 0 || theirs.kind() != own.kind() ||
        theirs.origin_id() != own.origin_id())
      fail_for_mismatch(round, theirs);
    return false;
  }

  /// A proposal's signature does not describe its call, which is always the current one.
  [[nodiscard]] Awaited awaited(std::uint64_t round) const {
    const RoundRecord& record = record_of(round);
    const bool describes_call = (record.signature.shape & proposal) == 0 && round != 1;
    return {describes_call ? record.signature : Signature{*op_, size_}, record.call, round};
  }

  [[nodiscard]] bool has_transfers() const { return transfers_ != nullptr && !transfers_->finished(); }

  [[gnu::noinline]] void wait_for(int peer, std::uint64_t round) const {
    const std::atomic<std::uint64_t>& sequence = header(peer, round).sequence;
    for (bool moved = true; moved;) {
      const bool advances = has_transfers();
      PeerWait wait{context_, *op_, peer, awaited(round),
                    advances ? transfers_->wake_on(context_) : WakeOn::peer};
      moved = false;
      while (sequence.load(std::memory_order_acquire) != round &&
             !(moved = advances && transfers_->advance()))
        wait.pause();
    }
  }

  [[noreturn, gnu::cold]] void fail_for_mismatch(std::uint64_t round, const Signature& theirs) const {
    const Deadline deadline{failures::mismatch_grace};
    for (Backoff backoff; !have_all_posted(round) && !deadline.passed() && !context_.has_failed();)
      backoff.pause();
    const Signature& own = record_of(round).signature;
    const std::uint64_t call = record_of(round).call;
    std::string calls;
    for (int rank = 0; rank < size_; ++rank) {
      const bool differs = has_posted(rank, round) && header(rank, round).signature != own;
      if (rank >= failures::listed_ranks && rank != rank_ && !differs) continue;
      const Signature& shown = differs ? header(rank, round).signature : own;
      const auto& recorder = context_.layout.rank_slot(rank).recorder;
      // Only a rank that has run ahead can have dropped the call from its recorder.
      calls += failures::call_line(rank, shown.kind() == Kind::broadcast
                                             ? recorder.collective(call, describe(shown))
                                             : recorder.collective(call));
    }
    calls += cpu::grouping_advice(own, theirs);
    context_.fail_in(*op_, failures::collective_mismatch(context_.info, call, calls));
  }

  /// How far ahead a rank takes the cache lines of its ring.
  static constexpr std::uint64_t prefetched_rounds = 4;

  TransferSet* transfers_ = nullptr;
  ShmContext& context_;
  BasicRecorder<max_lead>& recorder_ = context_.own_slot().recorder;
  int rank_;
  int size_;
  const Op* op_ = nullptr;
  Signature signature_;
  std::uint64_t call_ = 0;
  std::uint64_t round_ = 0;      // the last one posted
  std::uint64_t collected_ = 0;  // the last one collected
  std::int64_t checked_period_ = 0;
  std::vector<std::uint64_t> compared_;  // for each peer, the last round of `collect_from`
  std::array<RoundRecord, max_lead> records_{};
};

}  // namespace tutti::detail::shm
