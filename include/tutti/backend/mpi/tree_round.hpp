#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include <tutti/backend/cpu/copy.hpp>
#include <tutti/backend/mpi/mismatch.hpp>
#include <tutti/backend/mpi/roll_call.hpp>
#include <tutti/backend/mpi/transfers.hpp>

namespace tutti::detail::mpi {

/// A gather up the Tree, and then a broadcast down it. A parent compares its children's calls with its own,
/// so a rank that gets the broadcast knows that all agree. The tree is the same for every call, or ranks that
/// disagree would not hear from each other. No rank returns before all have come.
class TreeRound {
 public:
  explicit TreeRound(MpiContext& context) : context_{context}, tree_{context.tree} {}

  void advance_while_waiting(TransferSet* transfers) { transfers_ = transfers; }

  /// Starts the round of `op`. Rank 0 gets the bytes of all ranks, in the Tree's order, and may overwrite
  /// them.
  std::span<std::byte> gather(const Op& op, const MpiContext::Collective& call,
                              std::span<const std::byte> own) {
    op_ = &op;
    call_ = call;
    from_children_.resize(tree_.children.size());
    {
      const std::lock_guard lock{context_.mutex};
      context_.begin_collective(call);
    }
    wait_until([&](PeerWait& wait) { return try_to_gather(wait, own); });
    return held_data();
  }

  /// Ends the round. All ranks get the first `bytes` of what rank 0 has gathered, until the next round.
  std::span<const std::byte> broadcast(std::size_t bytes, OnFailure on_failure = OnFailure::throw_at_once) {
    wait_until([&](PeerWait& wait) { return try_to_broadcast(wait, bytes, on_failure); });
    return held_data();
  }

 private:
  [[nodiscard]] std::span<std::byte> held_data() const { return {held_->data(), held_->data_bytes()}; }

  void hold(Message* message) {
    if (held_ != nullptr) context_.messages.pool.release(held_);
    held_ = message;
    held_->set_header(call_.header);
  }

  /// Runs `attempt` under the context's mutex.
  template <std::predicate<PeerWait&> Attempt>
  void wait_until(Attempt attempt) {
    roll_call_.reset();
    for (PeerWait wait;;) {
      if (const std::lock_guard lock{context_.mutex}; attempt(wait)) return;
      if (transfers_ != nullptr && transfers_->advance()) {
        wait = {};
      } else {
        wait.pause(context_.runtime);
      }
    }
  }

  bool try_to_gather(PeerWait& wait, std::span<const std::byte> own) {
    if (!tree_.children.empty()) context_.poll();
    context_.check(*op_);
    awaited_.clear();
    bool agreed = true;
    std::size_t bytes = own.size();
    for (std::size_t index = 0; index < from_children_.size(); ++index) {
      Message*& message = from_children_[index];
      if (message == nullptr) message = context_.take_round_message(tree_.children[index]);
      if (message == nullptr) {
        awaited_.push_back(tree_.children[index]);
      } else {
        agreed = agreed && message->header().signature == call_.header.signature;
        bytes += message->data_bytes();
      }
    }
    if (!agreed) {
      if (roll_call().is_over()) fail_for_mismatch();
      return false;
    }
    if (!awaited_.empty()) {
      if (wait.is_check_due()) check_health(wait);
      return false;
    }

    MessageQueue& messages = context_.messages;
    hold(messages.pool.acquire(sizeof(MessageHeader) + bytes));
    cpu::copy_bytes(held_->data(), own.data(), own.size());
    std::byte* next = held_->data() + own.size();
    for (Message*& message : from_children_) {
      cpu::copy_bytes(next, message->data(), message->data_bytes());
      next += message->data_bytes();
      messages.pool.release(std::exchange(message, nullptr));
    }
    if (!tree_.is_top()) messages.send(tree_.parent, Tag::round, held_);
    return true;
  }

  bool try_to_broadcast(PeerWait& wait, std::size_t bytes, OnFailure on_failure) {
    if (tree_.is_top()) {
      held_->bytes = sizeof(MessageHeader) + bytes;
    } else {
      context_.poll();
      if (on_failure == OnFailure::throw_at_once || !context_.may_call_mpi()) context_.check(*op_);
      Message* message = context_.take_round_message(tree_.parent);
      if (message == nullptr) {
        awaited_.assign(1, tree_.parent);
        if (wait.is_check_due()) check_health(wait);
        return false;
      }
      hold(message);
    }
    // The last children have the deepest subtrees.
    for (std::size_t index = tree_.children.size(); index-- > 0;)
      context_.messages.send(tree_.children[index], Tag::round, held_);
    context_.note_agreement();
    return true;
  }

  RollCall& roll_call() { return roll_call_ ? *roll_call_ : roll_call_.emplace(context_, call_.number); }

  void check_health(PeerWait& wait) {
    context_.check_senders(*op_, call_, awaited_);
    if (wait.waited() < context_.info.timeout)
      return wait.check_health(context_, *op_, call_.header, call_.number, awaited_);
    if (!roll_call().is_over()) return;
    const std::vector<int> silent = roll_call().silent_ranks();
    wait.check_health(context_, *op_, call_.header, call_.number, silent.empty() ? awaited_ : silent);
  }

  [[noreturn]] void fail_for_mismatch() {
    std::vector<std::optional<MessageHeader>> calls{roll_call().calls().begin(), roll_call().calls().end()};
    for (std::size_t index = 0; index < from_children_.size(); ++index) {
      if (const Message* message = from_children_[index])
        calls[to_size(tree_.children[index])] = message->header();
    }
    context_.fail_in(*op_, mismatch_failure(context_.info, call_.number, call_.header, calls));
  }

  MpiContext& context_;
  const Tree& tree_;
  TransferSet* transfers_ = nullptr;
  const Op* op_ = nullptr;
  MpiContext::Collective call_;
  std::vector<Message*> from_children_;
  Message* held_ = nullptr;  // the subtree's bytes, and then the broadcast's
  std::vector<int> awaited_;
  std::optional<RollCall> roll_call_;
};

}  // namespace tutti::detail::mpi
