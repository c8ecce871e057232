#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <tutti/backend/cpu/peers.hpp>
#include <tutti/backend/mpi/mismatch.hpp>
#include <tutti/backend/mpi/transfers.hpp>

namespace tutti::detail::mpi {

/// The rounds of cpu/algorithms.hpp over MPI. A rank posts by sending every peer one message, if only a
/// header, and collects one from each. MPI's own collectives would not do: they cannot be cancelled, do not
/// tell who is missing, take a mismatch for data, and reduce in an order of their own.
class RoundProtocol {
 public:
  /// Who sends to whom in a round. Unless it is all to all, the ranks must know already that they agree about
  /// the call.
  struct Pattern {
    /// Each rank whose position in the Placement is a multiple of `senders` posts to those at the multiples
    /// of `receivers`.
    int senders;
    int receivers;
    /// A sender's shared send buffer goes to one rank of each other machine, its relay there, which passes it
    /// on to the rest. All ranks must then collect the round within their call.
    bool is_relayed;
  };
  static constexpr Pattern all_to_all{.senders = 1, .receivers = 1, .is_relayed = false};

  explicit RoundProtocol(MpiContext& context)
      : context_{context},
        placement_{context.placement},
        rank_{context.info.rank},
        size_{context.info.size},
        outgoing_(to_size(size_)),
        incoming_(to_size(size_)) {}

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] cpu::Peers peers() const { return {rank_, size_}; }

  /// It keeps what a rank sends in a round near 4 MiB.
  [[nodiscard]] std::size_t max_bytes_per_peer() const { return max_bytes_per_peer_; }

  void advance_while_waiting(TransferSet* transfers) { transfers_ = transfers; }

  /// Starts the rounds of `op`, which is collective number `call`.
  void begin(const Op& op, const MessageHeader& header, std::uint64_t call) {
    complete_round_in(op);
    header_ = header;
    call_ = call;
  }

  std::byte* send_buffer(int peer, std::size_t bytes) {
    return (outgoing_[to_size(peer)] = acquire(bytes))->data();
  }

  /// For all peers that get no send buffer of their own.
  std::byte* shared_send_buffer(std::size_t bytes) { return (shared_outgoing_ = acquire(bytes))->data(); }

  /// Valid until the next `post`. Its place does not depend on its size.
  [[nodiscard]] const std::byte* recv_buffer(int peer, std::size_t /*bytes*/ = 0) const {
    return incoming_[to_size(peer)]->data();
  }

  [[nodiscard]] const std::byte* shared_recv_buffer(int peer, std::size_t /*bytes*/) const {
    return recv_buffer(peer);
  }

  void post(Pattern pattern = all_to_all) {
    const std::lock_guard lock{context_.mutex};
    context_.check(*op_);
    pattern_ = pattern;
    const bool sends = placement_.position_of(rank_) % pattern.senders == 0;
    MessageQueue& messages = context_.messages;
    if (shared_outgoing_ == nullptr) shared_outgoing_ = messages.pool.acquire(sizeof(MessageHeader));
    shared_outgoing_->set_header(header_);
    for (const int peer : peers()) {
      Message* own = std::exchange(outgoing_[to_size(peer)], nullptr);
      if (own != nullptr) own->set_header(header_);
      if (sends && receives(peer) && last_hop(rank_, peer) == rank_)
        messages.send(peer, Tag::round, own != nullptr ? own : shared_outgoing_);
      if (own != nullptr) messages.pool.release(own);
      if (Message* read = std::exchange(incoming_[to_size(peer)], nullptr)) messages.pool.release(read);
    }
    messages.pool.release(std::exchange(shared_outgoing_, nullptr));
    has_relayed_ = false;
    is_collected_ = !receives(rank_);
  }

  /// Waits for all senders to post.
  void collect(OnFailure on_failure = OnFailure::throw_at_once) {
    for (PeerWait wait; !is_collected_ && !try_to_collect(wait, on_failure);) {
      if (transfers_ != nullptr && transfers_->advance()) {
        wait = {};
      } else {
        wait.pause(context_.runtime);
      }
    }
  }

  /// Collects the last round, if this rank only sent in it and has not yet.
  void complete_round() { collect(); }

  /// The same, with errors that name `op`.
  void complete_round_in(const Op& op) {
    op_ = &op;
    complete_round();
  }

  /// The same, if that takes no wait. True if the round is then complete.
  bool try_to_complete_round_in(const Op& op) {
    op_ = &op;
    if (PeerWait unused; !is_collected_) try_to_collect(unused, OnFailure::throw_at_once);
    return is_collected_;
  }

  /// Waits until all of this rank's sends have completed, as MPI moves messages only while it is called.
  void flush(const Op& op, OnFailure on_failure = OnFailure::throw_at_once) {
    for (PeerWait wait;; wait.pause(context_.runtime)) {
      const std::lock_guard lock{context_.mutex};
      if (context_.messages.has_pending() || !context_.messages.error.empty()) context_.poll();
      if (on_failure == OnFailure::throw_at_once || !context_.may_call_mpi()) context_.check(op);
      if (context_.has_sent_all()) return;
      if (!wait.is_check_due()) continue;
      awaited_.clear();
      for (int rank = 0; rank < size_; ++rank) {
        if (context_.is_sending_to(rank)) awaited_.push_back(rank);
      }
      wait.check_health(context_, op, MessageHeader{op, size_}, is_transfer(op.kind) ? 0 : call_, awaited_);
    }
  }

 private:
  Message* acquire(std::size_t bytes) {
    const std::lock_guard lock{context_.mutex};
    return context_.messages.pool.acquire(sizeof(MessageHeader) + bytes);
  }

  [[nodiscard]] bool receives(int rank) const {
    return placement_.position_of(rank) % pattern_.receivers == 0;
  }

  /// The rank from which `receiver` gets the message of `sender`. A machine's ranks take turns as relays.
  [[nodiscard]] int last_hop(int sender, int receiver) const {
    if (!pattern_.is_relayed || placement_.share_machine(sender, receiver)) return sender;
    const std::span<const int> ranks = placement_.local_ranks(receiver);
    const int relay = ranks[to_size(placement_.position_of(sender) / pattern_.senders) % ranks.size()];
    return relay == receiver ? sender : relay;
  }

  /// Takes the messages that come straight from their senders, and after `relay` the others too: a relay
  /// sends its own first, and then the others in their senders' order. False if one is of another call.
  bool take_messages() {
    awaited_.clear();
    bool agreed = true;
    for (int position = 0; position < size_; position += pattern_.senders) {
      const int sender = placement_.rank_at(position);
      const int from = last_hop(sender, rank_);
      if (sender == rank_ || (from != sender && !has_relayed_)) continue;
      Message*& message = incoming_[to_size(sender)];
      if (message == nullptr) message = context_.take_round_message(from);
      if (message == nullptr) awaited_.push_back(from);
      agreed = agreed && (message == nullptr || message->header().signature == header_.signature);
    }
    return agreed;
  }

  void relay() {
    has_relayed_ = true;
    for (int position = 0; position < size_; position += pattern_.senders) {
      const int sender = placement_.rank_at(position);
      if (placement_.share_machine(sender, rank_) || last_hop(sender, rank_) != sender) continue;
      for (const int peer : placement_.local_ranks(rank_)) {
        if (peer != rank_) context_.messages.send(peer, Tag::round, incoming_[to_size(sender)]);
      }
    }
  }

  bool try_to_collect(PeerWait& wait, OnFailure on_failure) {
    const std::lock_guard lock{context_.mutex};
    context_.poll();
    if (on_failure == OnFailure::throw_at_once || !context_.may_call_mpi()) context_.check(*op_);
    bool agreed = take_messages();
    if (agreed && awaited_.empty() && pattern_.is_relayed && !has_relayed_) {
      relay();
      agreed = take_messages();
    }
    if (!agreed && (awaited_.empty() || wait.waited() >= failures::mismatch_grace)) fail_for_mismatch();
    if (awaited_.empty()) return is_collected_ = true;
    if (agreed && wait.is_check_due()) check_health(wait);
    return false;
  }

  void check_health(PeerWait& wait) {
    std::ranges::sort(awaited_);
    awaited_.erase(std::ranges::unique(awaited_).begin(), awaited_.end());
    context_.check_senders(*op_, {call_, header_}, awaited_);
    wait.check_health(context_, *op_, header_, call_, awaited_);
  }

  [[noreturn]] void fail_for_mismatch() const {
    std::vector<std::optional<MessageHeader>> calls;
    calls.reserve(incoming_.size());
    for (const Message* message : incoming_)
      calls.push_back(message != nullptr ? std::optional{message->header()} : std::nullopt);
    context_.fail_in(*op_, mismatch_failure(context_.info, call_, header_, calls));
  }

  MpiContext& context_;
  const Placement& placement_;
  int rank_;
  int size_;
  std::size_t max_bytes_per_peer_ =
      std::clamp(std::bit_floor(16 * max_chunk_bytes / to_size(size_)), std::size_t{4096}, max_chunk_bytes);
  TransferSet* transfers_ = nullptr;
  const Op* op_ = nullptr;
  MessageHeader header_;
  std::uint64_t call_ = 0;
  Pattern pattern_ = all_to_all;
  bool has_relayed_ = false;
  bool is_collected_ = true;
  Message* shared_outgoing_ = nullptr;
  std::vector<Message*> outgoing_;
  std::vector<Message*> incoming_;
  std::vector<int> awaited_;
};

}  // namespace tutti::detail::mpi
