#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <utility>

#include <tutti/backend/cpu/failures.hpp>
#include <tutti/backend/cpu/partitioned_region.hpp>
#include <tutti/backend/cpu/transfer_chains.hpp>
#include <tutti/backend/shm/peer_wait.hpp>
#include <tutti/backend/shm/senders_share.hpp>
#include <tutti/core/peer_status.hpp>

// A transfer is a send or a receive. It goes in chunks through the P2pRing from the sender to the receiver:
// the sender fills a slot and then its header, and the receiver counts the chunks that it has consumed. The
// transfers of one ring go one after another.
//
// A send that the ring cannot hold waits for its receiver anyway, so its first chunk is an offer; see
// peer_memory.hpp. The receiver consumes that chunk once its output is complete, or declines.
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
  const MessageHeader& header = ring.headers[chunk % P2pRing::header_depth];
  if (header.sequence.load() != chunk + 1) return std::nullopt;
  return cpu::unreceived_send_failure(context.info, from, to,
                                      context.layout.rank_slot(from).recorder.find(header.signature));
}

/// The state of the two rings between this rank and `peer`, while no transfer is under way.
inline PeerStatus peer_status(const ShmContext& context, int peer, const P2pCounters& sent,
                              const P2pCounters& received) {
  const int rank = context.info.rank;
  PeerStatus status{.has_left = context.has_left(peer)};  // first, so that its last send is seen
  const MessageHeader& next =
      context.layout.p2p_ring(peer, rank).headers[received.chunks % P2pRing::header_depth];
  if (next.sequence.load(std::memory_order_acquire) == received.chunks + 1)
    status.incoming_bytes = next.signature.bytes;
  if (context.checks_order) return status;  // every send waits
  const std::uint64_t unread = sent.chunks - context.layout.p2p_ring(rank, peer).consumed.load();
  status.free_bytes =
      (P2pRing::depth - std::min<std::uint64_t>(unread, P2pRing::depth)) * context.layout.p2p_slot_bytes();
  return status;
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
        synchronous_{synchronous && op.kind == Kind::send},
        step_{signature_.bytes > P2pRing::depth * context.layout.p2p_slot_bytes() ? Step::offer
                                                                                  : Step::chunks} {
    context.own_slot().recorder.record(signature_, op.site);
  }

  [[nodiscard]] bool finished() const { return counters_->transfers_finished > index_; }
  [[nodiscard]] const ShmContext& context() const { return *context_; }
  [[nodiscard]] const Op& op() const { return *op_; }
  [[nodiscard]] const Signature& signature() const { return signature_; }

  /// Moves one chunk if it can.
  bool advance() {
    if (counters_->transfers_finished != index_) return false;
    const bool moved = step_ != Step::chunks ? advance_handshake()
                       : is_send()           ? send_chunk()
                                             : receive_chunk();
    if (moved) context_->notify_peers();
    return moved;
  }

  [[nodiscard]] Transfer*& last_linked() const { return counters_->last_linked; }

  Transfer* next_in_chain = nullptr;
  Transfer* next_active = nullptr;

 private:
  /// A sender waits for the `answer` to its offer, and a synchronous one for the `receipt` of its last chunk.
  enum class Step : std::uint8_t { offer, answer, chunks, receipt };

  static_assert(sizeof(Offer) <= sizeof MessageHeader::payload);

  [[nodiscard]] bool is_send() const { return op_->kind == Kind::send; }
  [[nodiscard]] P2pRing& ring() const {
    const int rank = context_->info.rank;
    return is_send() ? context_->layout.p2p_ring(rank, op_->root)
                     : context_->layout.p2p_ring(op_->root, rank);
  }
  [[nodiscard]] std::size_t next_bytes() const {
    return std::min(context_->layout.p2p_slot_bytes(), signature_.bytes - done_);
  }
  void finish() { ++counters_->transfers_finished; }

  [[gnu::noinline]] bool advance_handshake() {
    if (step_ == Step::offer) return is_send() ? send_offer() : receive_offer();
    if (ring().consumed.load(std::memory_order_acquire) != counters_->chunks)
      return step_ == Step::answer && write_senders_share(*context_, *op_);
    if (step_ == Step::answer && ring().has_declined.load(std::memory_order_relaxed)) {
      step_ = Step::chunks;
    } else {
      finish();
    }
    return true;
  }

  bool send_offer() {
    MessageHeader* const header = free_header(P2pRing::header_depth);
    if (header == nullptr) return false;
    const Offer offer = context_->peer_memory.offer(op_->in, signature_.bytes);
    std::memcpy(header->payload, &offer, sizeof offer);
    publish(*header);
    step_ = offer.access == Offer::none ? Step::chunks : Step::answer;
    return true;
  }

  bool receive_offer() {
    const MessageHeader* const header = arrived_header();
    if (header == nullptr) return false;
    Offer offer;
    std::memcpy(&offer, header->payload, sizeof offer);
    if (offer.access == Offer::cma)
      trial_ = context_->peer_memory.begin_trial(Kind::recv, op_->out, signature_.bytes);
    trial_.start();
    const bool has_read = (offer.access == Offer::window || trial_.uses_cma()) &&
                          (receive_with_sender(*context_, *op_, offer) ||
                           context_->peer_memory.read(op_->root, offer, {}, op_->out, {}));
    if (has_read) context_->check_after_reading_peers(*op_);
    ring().has_declined.store(!has_read, std::memory_order_relaxed);
    consume();
    step_ = Step::chunks;
    if (!has_read) return true;
    trial_.finish(true);
    finish();
    return true;
  }

  bool send_chunk() {
    const std::size_t bytes = next_bytes();
    const bool fits_header = bytes <= sizeof MessageHeader::payload;
    MessageHeader* const header = free_header(fits_header ? P2pRing::header_depth : P2pRing::depth);
    if (header == nullptr) return false;
    std::byte* slot = fits_header
                          ? header->payload
                          : context_->layout.p2p_slot(context_->info.rank, op_->root, counters_->chunks);
    context_->store_tuner.write(
        bytes, [&](StorePolicy policy) { cpu::copy_bytes(slot, op_->in.data + done_, bytes, policy); });
    publish(*header);
    done_ += bytes;
    if (done_ != signature_.bytes) return true;
    step_ = Step::receipt;
    if (!synchronous_) finish();
    return true;
  }

  bool receive_chunk() {
    const MessageHeader* const header = arrived_header();
    if (header == nullptr) return false;
    const std::size_t bytes = next_bytes();
    const std::byte* slot =
        bytes <= sizeof header->payload
            ? header->payload
            : context_->layout.p2p_slot(op_->root, context_->info.rank, counters_->chunks);
    cpu::PartitionedRegion{op_->out, op_->out.bytes}.write(0, done_, bytes, slot);
    consume();
    done_ += bytes;
    if (done_ != signature_.bytes) return true;
    trial_.finish(false);
    finish();
    return true;
  }

  /// The next chunk's header, or null if `depth` chunks are unconsumed.
  MessageHeader* free_header(std::size_t depth) {
    const std::uint64_t chunk = counters_->chunks;
    if (chunk - counters_->known_consumed >= depth)
      counters_->known_consumed = ring().consumed.load(std::memory_order_acquire);
    return chunk - counters_->known_consumed >= depth ? nullptr
                                                      : &ring().headers[chunk % P2pRing::header_depth];
  }

  void publish(MessageHeader& header) {
    header.signature = signature_;
    header.sequence.store(++counters_->chunks, std::memory_order_release);
  }

  /// The next chunk's header, or null if it has not been sent.
  [[nodiscard]] const MessageHeader* arrived_header() const {
    const MessageHeader& header = ring().headers[counters_->chunks % P2pRing::header_depth];
    if (header.sequence.load(std::memory_order_acquire) != counters_->chunks + 1) return nullptr;
    if (header.signature.payload() != signature_.payload()) fail_for_mismatch(header.signature);
    return &header;
  }

  void consume() { ring().consumed.store(++counters_->chunks, std::memory_order_release); }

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
  Step step_;
  PeerMemory::Trial trial_;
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
      for (PeerWait wait{context, oldest.op(), oldest.op().root, {oldest.signature()}, wake_on(context)};
           !advance();) {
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
      context.fail_in(op, context.leaver_failure(op.root, {transfer->signature()}));
    }
    return false;
  }

  cpu::TransferChains<Transfer> chains_;
  const ShmContext* only_context_;  // null if they are on several communicators
};

}  // namespace tutti::detail::shm
