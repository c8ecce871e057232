#pragma once

#include <concepts>
#include <span>
#include <utility>

namespace tutti::detail::cpu {

/// A send or a receive with the links that TransferChains keeps in it. `last_linked()` is one pointer for all
/// transfers of a chain, null except while a TransferChains is constructed.
template <class T>
concept ChainedTransfer = requires(T& transfer) {
  { transfer.finished() } -> std::same_as<bool>;
  { transfer.last_linked() } -> std::same_as<T*&>;
  { transfer.next_in_chain } -> std::same_as<T*&>;
  { transfer.next_active } -> std::same_as<T*&>;
};

/// The unfinished sends and receives of one launch. Those in one direction between two ranks form a chain,
/// whose first is active. Only active ones can move, so a poll costs the same however many wait behind them.
template <ChainedTransfer Transfer>
class TransferChains {
 public:
  explicit TransferChains(std::span<Transfer> transfers) : open_{transfers} {
    Transfer** last_active = &active_;
    for (Transfer& transfer : transfers) {
      if (Transfer* previous = std::exchange(transfer.last_linked(), &transfer)) {
        previous->next_in_chain = &transfer;
      } else {
        *std::exchange(last_active, &transfer.next_active) = &transfer;
      }
    }
    for (Transfer* first = active_; first != nullptr; first = first->next_active)
      first->last_linked() = nullptr;
  }

  [[nodiscard]] bool finished() const { return open_.empty(); }
  [[nodiscard]] const Transfer& oldest() const { return open_.front(); }
  [[nodiscard]] const Transfer* first_active() const { return active_; }

  /// Calls `step` for each active transfer, and for each that becomes active. True if any call returned true.
  template <std::invocable<Transfer&> Step>
  [[gnu::always_inline]] bool advance(Step step) {
    bool moved = false;
    for (Transfer** link = &active_; *link != nullptr;) {
      Transfer& transfer = **link;
      moved = step(transfer) || moved;
      if (!transfer.finished()) {
        link = &transfer.next_active;
      } else if (transfer.next_in_chain == nullptr) {
        *link = transfer.next_active;
      } else {
        *link = transfer.next_in_chain;
        (*link)->next_active = transfer.next_active;
      }
    }
    while (!open_.empty() && open_.front().finished()) open_ = open_.subspan(1);
    return moved;
  }

 private:
  std::span<Transfer> open_;  // from the oldest that is unfinished
  Transfer* active_ = nullptr;
};

}  // namespace tutti::detail::cpu
