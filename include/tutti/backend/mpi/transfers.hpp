#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <span>
#include <string>
#include <utility>

#include <tutti/backend/cpu/copy.hpp>
#include <tutti/backend/cpu/failures.hpp>
#include <tutti/backend/cpu/transfer_chains.hpp>
#include <tutti/backend/mpi/peer_wait.hpp>
#include <tutti/backend/shm/transfers.hpp>

// A transfer is a send or a receive. It goes in chunks, one message each. The receiver acknowledges the bytes
// that it has consumed, and a sender gets only so far ahead of that. The transfers in one direction between
// two ranks go one after another.
namespace tutti::detail::mpi {

/// One send or receive under way.
class Transfer {
 public:
  static constexpr std::size_t max_unacknowledged_bytes = 4 * max_chunk_bytes;

  /// A `synchronous` send finishes only once its receiver has consumed all of it. That needs the order check,
  /// with which receivers acknowledge every chunk.
  Transfer(MpiContext& context, const Op& op, bool synchronous)
      : context_{&context},
        op_{&op},
        header_{op, context.info.size},
        direction_{op.kind == Kind::send ? 0 : 1},
        index_{context.peer(op.root).transfers_begun[direction_]++},
        synchronous_{synchronous && op.kind == Kind::send} {
    context.recorder.record(header_.signature, op.site);
  }

  [[nodiscard]] bool finished() const {
    return context_->peer(op_->root).transfers_finished[direction_] > index_;
  }
  [[nodiscard]] MpiContext& context() const { return *context_; }

  /// Moves one chunk if it can. This and `check_health` need the context's mutex.
  bool advance() {
    MpiContext::PeerState& peer = context_->peer(op_->root);
    if (peer.transfers_finished[direction_] != index_) return false;
    context_->check(*op_);
    if (is_posted_) [[unlikely]]
      return finish_if_acknowledged(peer);
    const std::size_t bytes = std::min(max_chunk_bytes, header_.signature.bytes - done_);
    if (!(op_->kind == Kind::send ? send(peer, bytes) : receive(peer, bytes))) {
      if (peer.has_left &&
          (op_->kind == Kind::send || context_->messages.from(op_->root, Tag::transfer).empty()))
        context_->fail_for_leaver(*op_, op_->root, header_, 0);
      return false;
    }
    done_ += bytes;
    if (done_ != header_.signature.bytes) return true;
    is_posted_ = synchronous_;
    if (!synchronous_) ++peer.transfers_finished[direction_];
    return true;
  }

  void check_health(PeerWait& wait) const {
    context_->check(*op_);
    wait.check_health(*context_, *op_, header_, 0, {&op_->root, 1});
  }

  [[nodiscard]] Transfer*& last_linked() const { return context_->peer(op_->root).last_linked[direction_]; }

  Transfer* next_in_chain = nullptr;
  Transfer* next_active = nullptr;

 private:
  bool finish_if_acknowledged(MpiContext::PeerState& peer) {
    if (peer.unacknowledged != 0) {
      if (peer.has_left) context_->fail_for_leaver(*op_, op_->root, header_, 0);
      return false;
    }
    ++peer.transfers_finished[direction_];
    return true;
  }

  bool send(MpiContext::PeerState& peer, std::size_t bytes) {
    if (peer.unacknowledged >= max_unacknowledged_bytes) return false;
    MessageQueue& messages = context_->messages;
    Message* message = messages.pool.acquire(sizeof(MessageHeader) + bytes);
    message->set_header(header_);
    cpu::copy_bytes(message->data(), op_->in.data + done_, bytes);
    peer.unacknowledged += message->bytes;
    messages.send(op_->root, Tag::transfer, message);
    messages.pool.release(message);
    return true;
  }

  bool receive(MpiContext::PeerState& peer, std::size_t bytes) {
    MessageQueue& messages = context_->messages;
    RecvQueue& queue = messages.from(op_->root, Tag::transfer);
    if (!queue.is_ready()) return false;
    Message* message = queue.pop();
    context_->note_call_of(op_->root, message->header());
    if (peer.last_header.signature.payload() != header_.signature.payload())
      fail_for_mismatch(peer.last_header);
    cpu::copy_bytes(op_->out.data + done_, message->data(), bytes);
    peer.to_acknowledge += message->bytes;
    messages.pool.release(message);
    if (peer.to_acknowledge >= max_chunk_bytes || context_->checks_order) {
      std::string acknowledgement;
      put(acknowledgement, MpiContext::Control::acknowledgement);
      put(acknowledgement, std::exchange(peer.to_acknowledge, 0));
      messages.send(op_->root, Tag::control, acknowledgement);
    }
    return true;
  }

  [[noreturn]] void fail_for_mismatch(const MessageHeader& sent) const {
    context_->fail_in(*op_, cpu::transfer_failure(context_->info, op_->root, sent.call(), header_.call()));
  }

  MpiContext* context_;
  const Op* op_;
  MessageHeader header_;
  int direction_;
  std::uint64_t index_;  // among the transfers in this direction between the two ranks
  std::size_t done_ = 0;
  bool synchronous_;
  bool is_posted_ = false;  // whether MPI has a synchronous send's last chunk
};

/// The sends and receives of one launch, which advance together.
class TransferSet {
 public:
  /// `others` are those of the launch that go through shared memory. They advance whenever these do.
  TransferSet(std::span<Transfer> transfers, shm::TransferSet& others)
      : chains_{transfers}, others_{others} {}

  [[nodiscard]] bool finished() const { return chains_.finished(); }

  /// True if any of them moved.
  bool advance() {
    const bool moved = advance_own();
    return (!others_.finished() && others_.advance()) || moved;
  }

  /// The same without the others.
  bool advance_own() {
    const MpiContext* polled = nullptr;
    return chains_.advance([&polled](Transfer& transfer) {
      MpiContext& context = transfer.context();
      const std::lock_guard lock{context.mutex};
      if (std::exchange(polled, &context) != &context) context.poll();
      return transfer.advance();
    });
  }

  void finish() {
    for (PeerWait wait; !chains_.finished();) {
      if (advance()) {
        wait = {};
      } else if (wait.is_check_due()) {
        const std::lock_guard lock{chains_.oldest().context().mutex};
        chains_.oldest().check_health(wait);
      } else {
        wait.pause(chains_.oldest().context().runtime);
      }
    }
  }

 private:
  cpu::TransferChains<Transfer> chains_;
  shm::TransferSet& others_;
};

}  // namespace tutti::detail::mpi
