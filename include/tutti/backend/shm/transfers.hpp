#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <utility>

#include <tutti/backend/cpu/failures.hpp>
#include <tutti/backend/cpu/partitioned_region.hpp>
#include <tutti/backend/cpu/transfer_chains.hpp>
#include <tutti/backend/shm/peer_wait.hpp>

// A transfer is a send or a receive. It goes in chunks through the P2pRing from the sender to the receiver:
// the sender fills a slot and then its header, and the receiver counts the chunks that it has consumed. The
// transfers of one ring go one after another.
namespace tutti::detail::shm {

class Transfer;

/// This rank's private count of what has gone through one ring.
struct P2pCounters {
  std::uint64_t chunks = 0;
  std::uint64_t known_consumed = 0;  ///< the sender's copy of P2pRing::consumed, to spare reading it
  std::uint64_t transfers_begun = 0;
  std::uint64_t transfers_finished = 0;
  Transfer* last_linked = nullptr;  ///< see cpu::ChainedTransfer
};

/// The failure for a ring that still holds a chunk, once its receiver has left.
[[gnu::cold]] inline std::optional<Failure> unreceived_send(const ShmContext& context, int from, int to) {
  const P2pRing& ring = context.layout.p2p_ring(from, to);
  const std::uint64_t chunk = ring.consumed.load();
  const MessageHeader& header = ring.headers[chunk % P2pRing::depth];
  if (header.sequence.load() != chunk + 1) return std::nullopt;
  return cpu::unreceived_send_failure(context.info, from, to,
                                      context.layout.rank_slot(from).recorder.find(header.signature));
}

/// One send or receive under way.
class Transfer {
 public:
  /// A `synchronous` send finishes only once its receiver has consumed all of it.
  Transfer(ShmContext& context, P2pCounters& counters, const Op& op, bool synchronous)
      : context_{&context},
        counters_{&counters},
        op_{&op},
        signature_{op, context.info.size},
        index_{counters.transfers_begun++},
        synchronous_{synchronous && op.kind == Kind::send} {
    context.own_slot().recorder.record(signature_, op.site);
  }

  [[nodiscard]] bool finished() const { return counters_->transfers_finished > index_; }
  [[nodiscard]] const ShmContext& context() const { return *context_; }
  [[nodiscard]] const Op& op() const { return *op_; }

  /// Moves one chunk if it can.
  bool advance() {
    if (counters_->transfers_finished != index_) return false;
    if (synchronous_) [[unlikely]]
      return advance_synchronously();
    if (!move_chunk()) return false;
    if (done_ == signature_.bytes) ++counters_->transfers_finished;
    return true;
  }

  [[nodiscard]] Transfer*& last_linked() const { return counters_->last_linked; }

  Transfer* next_in_chain = nullptr;
  Transfer* next_active = nullptr;

 private:
  [[gnu::noinline]] bool advance_synchronously() {
    if (!is_posted_) {
      const bool moved = move_chunk();
      is_posted_ = moved && done_ == signature_.bytes;
      return moved;
    }
    const P2pRing& p2p_ring = context_->layout.p2p_ring(context_->info.rank, op_->root);
    if (p2p_ring.consumed.load(std::memory_order_acquire) != counters_->chunks) return false;
    ++counters_->transfers_finished;
    return true;
  }

  [[gnu::always_inline]] bool move_chunk() {
    const std::size_t bytes = std::min(context_->layout.p2p_slot_bytes(), signature_.bytes - done_);
    if (!(op_->kind == Kind::send ? send(bytes) : receive(bytes))) return false;
    context_->notify_peers();
    done_ += bytes;
    return true;
  }

  bool send(std::size_t bytes) {
    const int rank = context_->info.rank;
    P2pRing& p2p_ring = context_->layout.p2p_ring(rank, op_->root);
    const std::uint64_t chunk = counters_->chunks;
    if (chunk - counters_->known_consumed == P2pRing::depth)
      counters_->known_consumed = p2p_ring.consumed.load(std::memory_order_acquire);
    if (chunk - counters_->known_consumed == P2pRing::depth) return false;
    MessageHeader& header = p2p_ring.headers[chunk % P2pRing::depth];
    std::byte* slot =
        bytes <= sizeof header.payload ? header.payload : context_->layout.p2p_slot(rank, op_->root, chunk);
    context_->store_tuner.write(
        bytes, [&](StorePolicy policy) { cpu::copy_bytes(slot, op_->in.data + done_, bytes, policy); });
    header.signature = signature_;
    header.sequence.store(++counters_->chunks, std::memory_order_release);
    return true;
  }

  bool receive(std::size_t bytes) {
    const int rank = context_->info.rank;
    P2pRing& p2p_ring = context_->layout.p2p_ring(op_->root, rank);
    const std::uint64_t chunk = counters_->chunks;
    const MessageHeader& header = p2p_ring.headers[chunk % P2pRing::depth];
    if (header.sequence.load(std::memory_order_acquire) != chunk + 1) return false;
    if (header.signature.payload() != signature_.payload()) fail_for_mismatch(header.signature);
    const std::byte* slot =
        bytes <= sizeof header.payload ? header.payload : context_->layout.p2p_slot(op_->root, rank, chunk);
    cpu::PartitionedRegion{op_->out, op_->out.bytes}.write(0, done_, bytes, slot);
    p2p_ring.consumed.store(++counters_->chunks, std::memory_order_release);
    return true;
  }

  [[noreturn, gnu::cold]] void fail_for_mismatch(const Signature& sent) const {
    context_->fail_in(*op_, cpu::transfer_failure(context_->info, op_->root,
                                                  context_->layout.rank_slot(op_->root).recorder.find(sent),
                                                  context_->own_slot().recorder.find(signature_)));
  }

  ShmContext* context_;
  P2pCounters* counters_;
  const Op* op_;
  Signature signature_;
  std::uint64_t index_;  // among the ring's transfers
  std::size_t done_ = 0;
  bool synchronous_;
  bool is_posted_ = false;  // whether a synchronous send's last chunk is in the ring
};

/// The sends and receives of one launch, which advance together.
class TransferSet {
 public:
  explicit TransferSet(std::span<Transfer> transfers)
      : chains_{transfers}, only_context_{transfers.empty() ? nullptr : &transfers.front().context()} {
    for (const Transfer& transfer : transfers) {
      if (&transfer.context() != only_context_) only_context_ = nullptr;
    }
  }

  [[nodiscard]] bool finished() const { return chains_.finished(); }

  /// What must wake a rank that sleeps on this communicator, for these transfers to advance.
  [[nodiscard]] WakeOn wake_on(const ShmContext& context) const {
    return &context == only_context_ ? WakeOn::any_rank : WakeOn::timer;
  }

  /// True if any of them moved.
  [[gnu::noinline]] bool advance() {
    return chains_.advance([](Transfer& transfer) { return transfer.advance(); });
  }

  void finish() {
    while (!finished()) {
      const Transfer& oldest = chains_.oldest();
      const ShmContext& context = oldest.context();
      for (PeerWait wait{context, oldest.op(), oldest.op().root, 0, wake_on(context)}; !advance();) {
        if (wait.pause() && check_all_peers()) break;
      }
    }
  }

 private:
  /// The PeerWait watches only the oldest transfer's peer. True if a transfer has moved after all.
  bool check_all_peers() {
    const ShmContext* checked = &chains_.oldest().context();
    for (const Transfer* transfer = chains_.first_active(); transfer != nullptr;
         transfer = transfer->next_active) {
      const ShmContext& context = transfer->context();
      const Op& op = transfer->op();
      if (std::exchange(checked, &context) != &context) context.take_turn_looking_for_deaths();
      context.check(name_of(op), op.site);
      if (!context.has_left(op.root)) continue;
      if (advance()) return true;
      context.fail_for_leaver(op, op.root, 0);
    }
    return false;
  }

  cpu::TransferChains<Transfer> chains_;
  const ShmContext* only_context_;  // null if they are on several communicators
};

}  // namespace tutti::detail::shm
