#pragma once

#include <cerrno>
#include <cstdint>
#include <mutex>

#include <sys/socket.h>

#include <tutti/os/address.hpp>
#include <tutti/os/close_on_fork.hpp>
#include <tutti/os/descriptor.hpp>
#include <tutti/os/random.hpp>

namespace tutti::detail {

/// A Unix datagram socket with a random name in Linux's abstract namespace. All processes of a network
/// namespace reach it, whatever their other namespaces. The name vanishes with the socket, and so with its
/// process; a forked child does not keep it.
class LocalSocket {
 public:
  [[gnu::cold]] LocalSocket() {
    SocketAddress address = address_of(name_);
    if (::bind(socket_.get(), address.get(), address.length) != 0) raise_errno({"bind a Unix socket"});
  }

  [[gnu::cold]] static SocketAddress address_of(std::uint64_t name) {
    return SocketAddress::abstract(text({"tutti-local-", name}));
  }

  /// Never 0. Every user can list it.
  [[nodiscard]] std::uint64_t name() const { return name_; }
  [[nodiscard]] const Descriptor& descriptor() const { return socket_; }

  /// For a thread that sends while another may probe.
  [[nodiscard]] std::unique_lock<std::mutex> lock() const { return std::unique_lock{mutex_}; }

  /// Whether the socket with this name exists. It needs no free descriptor, and nothing of the other
  /// process. This socket can afterwards send to any, but no longer receive from any.
  [[nodiscard, gnu::cold]] bool probe(std::uint64_t name) const {
    SocketAddress address = address_of(name);
    const std::lock_guard guard{mutex_};
    return ::connect(socket_.get(), address.get(), address.length) == 0 || errno != ECONNREFUSED;
  }

 private:
  static Descriptor open() {
    Descriptor socket{::socket(AF_UNIX, SOCK_DGRAM | SOCK_CLOEXEC, 0)};
    if (!socket) raise_errno({"open a Unix socket"});
    return socket;
  }

  std::uint64_t name_ = random_u64() | 1;
  Descriptor socket_ = open();
  CloseOnFork close_on_fork_{socket_.get()};
  mutable std::mutex mutex_;
};

}  // namespace tutti::detail
