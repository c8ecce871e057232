#pragma once

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include <unistd.h>

#include <tutti/backend/cpu/launch_queue.hpp>
#include <tutti/core/comm_info.hpp>
#include <tutti/core/op.hpp>

namespace tutti::detail::cpu {

/// Finds a communicator's first collective, and its first send to and receive from each peer. NCCL connects
/// ranks in these calls, which block the host even if they are asynchronous. With the order check, a first
/// collective does so too, and begins only once its thread's first sends and receives have finished. Those
/// may cross each other, as they may on Nccl.
class FirstCalls {
 public:
  /// Without the order check, no call counts as a first.
  FirstCalls(const CommInfo& info, bool checks_order)
      : rank_{info.rank}, seen_(checks_order && info.size > 1 ? 1 + 2 * to_size(info.size) : 0) {}

  /// True if `op` is a first call.
  bool add(const Op& op) {
    if (seen_.empty()) [[likely]]
      return false;
    if (is_transfer(op.kind) && op.root == rank_) return false;
    const std::size_t index =
        is_transfer(op.kind) ? 1 + 2 * to_size(op.root) + (op.kind == Kind::send ? 0 : 1) : 0;
    return std::exchange(seen_[index], 1) == 0;
  }

  /// This thread's asynchronous launches with a first send or receive each hold a ticket of this queue.
  [[gnu::visibility("default")]] static const std::shared_ptr<LaunchQueue>& unfinished_transfers() {
    static thread_local std::shared_ptr<LaunchQueue> queue;
    static thread_local pid_t process = 0;  // a forked child has none of its parent's launches
    if (std::exchange(process, ::getpid()) != ::getpid()) queue = std::make_shared<LaunchQueue>();
    return queue;
  }

 private:
  int rank_;
  std::vector<char> seen_;  // any collective, then a send to and a receive from each rank
};

}  // namespace tutti::detail::cpu
