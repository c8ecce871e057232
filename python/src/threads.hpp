#pragma once

#include <thread>
#include <vector>

#include "call.hpp"
#include "interpreter.hpp"

// What the threads of a group's two queues have in common.
namespace tutti_torch {

/// Most asynchronous calls are waited for at once, and the waiting thread then runs them. To spare each such
/// call the cost of waking a thread, a queue's thread looks for work at this period, for `ticks_after_call`
/// periods after the last call.
inline constexpr Milliseconds tick{1};
inline constexpr int ticks_after_call = 50;

/// How long calls that nobody has waited for may go on, once their group is dropped or the process ends.
inline constexpr Milliseconds exit_grace{2000};

inline constexpr const char* closed_group = "this process group has been destroyed";

/// A callback or a signal handler that closes a group cannot wait for its threads. They own their queue.
inline void join_or_detach(std::vector<std::thread> threads) {
  for (std::thread& thread : threads)
    is_group_thread || SignalPoll::is_in_handler() ? thread.detach() : thread.join();
}

}  // namespace tutti_torch
