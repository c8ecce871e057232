#pragma once

#include <cerrno>
#include <cstring>

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

#include <tutti/os/address.hpp>
#include <tutti/os/descriptor.hpp>

namespace tutti::detail {

inline constexpr int socket_flags = SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC;

inline void set_option(const Descriptor& socket, int level, int option, int value) {
  ::setsockopt(socket.get(), level, option, &value, sizeof value);
}

/// Whether the other end of a Unix socket is another user's process.
[[gnu::cold]] inline bool peer_is_other_user(const Descriptor& socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  return SocketAddress::local_of(socket).storage.ss_family == AF_UNIX &&
         (::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0 ||
          peer.uid != ::geteuid());
}

/// A listening socket, or none with `errno` set. The host "::" means every interface.
[[gnu::cold]] inline Descriptor listen_at(const Endpoint& endpoint) {
  errno = EADDRNOTAVAIL;
  for (SocketAddress& address : ResolvedAddresses{endpoint}) {
    Descriptor socket{::socket(address.storage.ss_family, socket_flags, 0)};
    if (!socket) continue;
    // A crashed job's closing connections must not hold the port.
    set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
    if (address.storage.ss_family == AF_INET6) set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
    if (::bind(socket.get(), address.get(), address.length) == 0 && ::listen(socket.get(), SOMAXCONN) == 0)
      return socket;
    if (errno == EADDRINUSE) return {};
  }
  return endpoint.host == "::" ? listen_at({"0.0.0.0", endpoint.port}) : Descriptor{};
}

/// Whether the host resolves, and to no address of this machine.
inline bool is_another_machine(const Endpoint& endpoint) {
  return ResolvedAddresses{endpoint}.error() == nullptr && !listen_at({endpoint.host, 0});
}

/// A connected socket, or none with `errno` set.
[[gnu::cold]] inline Descriptor connect_to(const Endpoint& endpoint, const Deadline& deadline) {
  int error = EHOSTUNREACH;
  for (SocketAddress& address : ResolvedAddresses{endpoint}) {
    Descriptor socket{::socket(address.storage.ss_family, socket_flags, 0)};
    // This end may get the very port on which rank 0 is about to listen, and must not hold it.
    if (socket) set_option(socket, SOL_SOCKET, SO_REUSEADDR, 1);
    error = socket && ::connect(socket.get(), address.get(), address.length) == 0 ? 0 : errno;
    if (error == EINPROGRESS) {
      socklen_t length = sizeof error;
      error = ETIMEDOUT;
      if (socket.wait_for(POLLOUT, deadline.or_after(std::chrono::seconds{5}))) {
        ::getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &length);
      }
    }
    if (error != 0) continue;
    // With no listener, TCP can pick the port that it dials as its own, and connect to itself.
    const SocketAddress own = SocketAddress::local_of(socket);
    const SocketAddress peer = SocketAddress::peer_of(socket);
    if (own.length == peer.length && std::memcmp(&own.storage, &peer.storage, own.length) == 0) {
      error = ECONNREFUSED;
      continue;
    }
    set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1);
    return socket;
  }
  errno = error;
  return {};
}

}  // namespace tutti::detail
