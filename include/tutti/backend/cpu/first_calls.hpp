#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include <unistd.h>

#include <tutti/backend/cpu/worker.hpp>
#include <tutti/comm/backend.hpp>

namespace tutti::detail::cpu {

/// NCCL connects ranks in their first calls, which block the host even if they are asynchronous. With the
/// check, a communicator's first collective does so too, and begins only once its thread's first sends and
/// receives have finished. Those may cross each other, as they may on Nccl.
class FirstCalls {
 public:
  struct Found {
    bool collective = false;
    bool transfer = false;
  };

  /// For the thread that makes a launch, before it starts. The engines have a `first_calls_`.
  template <Object Engine, std::semiregular Stream>
  static Found before(std::span<const Call<Engine, Stream>> calls) {
    Found found;
    for (const auto& call : calls) {
      FirstCalls& first = call.engine->first_calls_;
      if (first.made_.empty() || !first.add(call.op, call.engine->info().rank)) [[likely]]
        continue;
      (is_transfer(call.op.kind) ? found.transfer : found.collective) = true;
    }
    if (found.collective) unfinished_transfers()->drain();
    return found;
  }

  /// This thread's asynchronous launches with a first send or receive each hold a ticket of it.
  [[gnu::visibility("default")]] static const std::shared_ptr<Queue>& unfinished_transfers() {
    static thread_local std::shared_ptr<Queue> queue;
    static thread_local pid_t process = 0;  // a forked child has none of its parent's launches
    if (std::exchange(process, ::getpid()) != ::getpid()) queue = std::make_shared<Queue>();
    return queue;
  }

  void enable(int ranks) { made_.resize(ranks > 1 ? 1 + 2 * to_size(ranks) : 0); }

 private:
  /// True if it is the first of its kind.
  bool add(const Op& op, int rank) {
    if (is_transfer(op.kind) && op.root == rank) return false;
    const std::size_t index =
        is_transfer(op.kind) ? 1 + 2 * to_size(op.root) + (op.kind == Kind::send ? 0 : 1) : 0;
    return std::exchange(made_[index], 1) == 0;
  }

  std::vector<char> made_;  // any collective, then a send to and a receive from each rank
};

}  // namespace tutti::detail::cpu
