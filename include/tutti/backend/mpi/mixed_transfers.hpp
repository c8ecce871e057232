#pragma once

#include <concepts>
#include <span>
#include <utility>
#include <variant>
#include <vector>

#include <tutti/backend/mpi/transfers.hpp>
#include <tutti/backend/shm/transfers.hpp>

// One launch may have sends and receives on communicators that share memory, and on others that do not.
namespace tutti::detail::mpi {

/// Room for the transfers of a launch, by transport. It serves the next launch too.
struct TransferLists {
  std::vector<shm::Transfer> shared;
  std::vector<Transfer> messages;
};

/// A send or a receive that has not yet moved. `lists` are its communicator's.
struct MixedTransfer {
  std::variant<shm::Transfer, Transfer> transfer;
  TransferLists* lists;
};

/// The sends and receives of one launch, which advance together. It moves from the ones that it is given.
class MixedTransferSet {
 public:
  explicit MixedTransferSet(std::span<MixedTransfer> transfers)
      : shared{take(transfers, &TransferLists::shared)},
        messages{take(transfers, &TransferLists::messages), shared} {}
  MixedTransferSet(const MixedTransferSet&) = delete;
  MixedTransferSet& operator=(const MixedTransferSet&) = delete;

  void finish() {
    if (!messages.finished()) messages.finish();
    shared.finish();
  }

  shm::TransferSet shared;
  TransferSet messages;

 private:
  template <std::move_constructible T>
  static std::span<T> take(std::span<MixedTransfer> transfers, std::vector<T> TransferLists::* member) {
    if (transfers.empty()) return {};
    if (transfers.size() == 1) {
      T* only = std::get_if<T>(&transfers.front().transfer);
      return {only, only != nullptr ? 1U : 0U};
    }
    std::vector<T>& list = transfers.front().lists->*member;
    list.clear();
    for (MixedTransfer& mixed : transfers) {
      if (T* transfer = std::get_if<T>(&mixed.transfer)) list.push_back(std::move(*transfer));
    }
    return list;
  }
};

}  // namespace tutti::detail::mpi
