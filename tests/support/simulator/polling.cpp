// NCCL spins on non-blocking sockets. With more ranks than cores that starves the rank that it waits for, so
// here a poll that finds nothing sleeps.
#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <concepts>

#include "functions.hpp"

namespace simulator {
namespace {

/// Longer the longer that the thread has found nothing.
void back_off(bool idle) {
  thread_local useconds_t idle_streak = 0;
  if (!idle) {
    idle_streak = 0;
    return;
  }
  const int error = errno;
  report_idle_poll();
  idle_streak = std::min<useconds_t>(idle_streak + 1, 200);
  usleep(20 + 5 * idle_streak);
  errno = error;
}

template <std::signed_integral Result>
Result back_off_if_would_block(Result result) {
  back_off(result < 0 && errno == EAGAIN);
  return result;
}

/// ncclCommDestroy and ncclCommAbort join threads that see their stop flag only between two polls.
constexpr int longest_poll_ms = 20;

}  // namespace

void add_polling_functions(Functions& imports) {
  imports.add("recv", [](int socket, void* data, std::size_t bytes, int flags) {
    return back_off_if_would_block(recv(socket, data, bytes, flags));
  });
  imports.add("recvmsg", [](int socket, msghdr* message, int flags) {
    return back_off_if_would_block(recvmsg(socket, message, flags));
  });
  imports.add("accept", [](int socket, sockaddr* address, socklen_t* size) {
    return back_off_if_would_block(accept(socket, address, size));
  });
  imports.add("poll", [](pollfd* requests, nfds_t count, int timeout_ms) {
    const int ready = poll(requests, count, std::min(timeout_ms, longest_poll_ms));
    back_off(ready == 0 && timeout_ms == 0);
    return ready;
  });
  imports.add("sched_yield", [] { return back_off(true), 0; });
}

}  // namespace simulator
