#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include <tutti/backend/mpi/context.hpp>

namespace tutti::detail::mpi {

/// Asks all ranks for their call. In the tree a rank hears only from its neighbours, so it needs this to
/// report a timeout or a mismatch. A rank answers once it has begun the collective, while it is in a call on
/// the communicator. The caller holds the context's mutex.
class RollCall {
 public:
  RollCall(MpiContext& context, std::uint64_t number)
      : context_{context}, number_{number}, calls_(to_size(context.info.size)) {
    context.ask_all_about(number);
  }

  /// Takes the new answers. True once all ranks have answered, or none has for a while.
  bool is_over() {
    for (int rank = 0; rank < context_.info.size; ++rank) {
      const std::optional<MpiContext::Collective>& answer = context_.peer(rank).answer;
      if (calls_[to_size(rank)] || !answer || answer->number < number_) continue;
      calls_[to_size(rank)] = answer->header;
      ++answers_;
      silence_ = Deadline{longest_silence};
    }
    return answers_ == calls_.size() || silence_.passed();
  }

  /// By rank.
  [[nodiscard]] std::span<const std::optional<MessageHeader>> calls() const { return calls_; }

  [[nodiscard]] std::vector<int> silent_ranks() const {
    std::vector<int> ranks;
    for (int rank = 0; rank < context_.info.size; ++rank) {
      if (!calls_[to_size(rank)]) ranks.push_back(rank);
    }
    return ranks;
  }

 private:
  /// MPI may first have to connect the ranks.
  static constexpr Milliseconds longest_silence{1000};

  MpiContext& context_;
  std::uint64_t number_;
  std::vector<std::optional<MessageHeader>> calls_;
  std::size_t answers_ = 0;
  Deadline silence_{longest_silence};
};

}  // namespace tutti::detail::mpi
