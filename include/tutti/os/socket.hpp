#pragma once

#include <cstddef>
#include <cstring>
#include <string>

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <tutti/os/descriptor.hpp>

namespace tutti::detail {

/// Where a store listens: a host and a port, or the name of a socket that only this machine sees.
struct Endpoint {
  std::string host{};
  int port = 0;
  bool named = false;

  [[gnu::cold]] [[nodiscard]] bool is_loopback() const {
    return host == "localhost" || host == "::1" || host.starts_with("127.");
  }

  [[gnu::cold]] [[nodiscard]] std::string label() const {
    return named ? text({"the local socket ", host}) : text({host, " port ", port});
  }
};

inline constexpr int socket_flags = SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC;

/// An address of any family, as the socket calls take it.
struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t length = sizeof storage;

  /// In Linux's abstract namespace, where a socket vanishes with its process.
  static SocketAddress abstract(const std::string& name) {
    SocketAddress address;
    auto& local = reinterpret_cast<sockaddr_un&>(address.storage);
    local.sun_family = AF_UNIX;
    const std::size_t copied = name.copy(local.sun_path + 1, sizeof local.sun_path - 1);
    address.length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + copied);
    return address;
  }

  /// This end of a socket.
  static SocketAddress local_of(const Descriptor& socket) {
    SocketAddress address;
    ::getsockname(socket.get(), address.get(), &address.length);
    return address;
  }

  /// The other end of a socket.
  static SocketAddress peer_of(const Descriptor& socket) {
    SocketAddress address;
    ::getpeername(socket.get(), address.get(), &address.length);
    return address;
  }

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }

  [[gnu::cold]] Endpoint numeric() {
    char host[NI_MAXHOST]{};
    char port[NI_MAXSERV]{};
    ::getnameinfo(get(), length, host, sizeof host, port, sizeof port, NI_NUMERICHOST | NI_NUMERICSERV);
    return {host, std::atoi(port)};
  }
};

/// All addresses of an endpoint; none if its name does not resolve.
class Addresses {
 public:
  [[gnu::cold]] explicit Addresses(const Endpoint& endpoint) {
    if (endpoint.named) {
      found_[count_++] = SocketAddress::abstract(endpoint.host);
      return;
    }
    addrinfo hints{};
    hints.ai_socktype = SOCK_STREAM;
    addrinfo* list = nullptr;
    error_ = ::getaddrinfo(endpoint.host.c_str(), text({endpoint.port}).c_str(), &hints, &list);
    if (error_ != 0) return;
    for (const addrinfo* entry = list; entry != nullptr && count_ < std::size(found_);
         entry = entry->ai_next) {
      std::memcpy(&found_[count_].storage, entry->ai_addr, entry->ai_addrlen);
      found_[count_++].length = entry->ai_addrlen;
    }
    ::freeaddrinfo(list);
  }

  SocketAddress* begin() { return found_; }
  SocketAddress* end() { return found_ + count_; }
  [[nodiscard]] const char* error() const { return error_ == 0 ? nullptr : ::gai_strerror(error_); }

 private:
  SocketAddress found_[8];
  std::size_t count_ = 0;
  int error_ = 0;
};

inline void set_option(const Descriptor& socket, int level, int option, int value) {
  ::setsockopt(socket.get(), level, option, &value, sizeof value);
}

/// Whether the other end of a local socket is another user's process.
inline bool belongs_to_stranger(const Descriptor& socket) {
  ucred peer{};
  socklen_t length = sizeof peer;
  return SocketAddress::local_of(socket).storage.ss_family == AF_UNIX &&
         (::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0 ||
          peer.uid != ::geteuid());
}

/// A listening socket, or none with `errno` set. The host "::" means every interface.
[[gnu::cold]] inline Descriptor listen_at(const Endpoint& endpoint) {
  errno = EADDRNOTAVAIL;
  for (SocketAddress& address : Addresses{endpoint}) {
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
[[gnu::cold]] inline bool is_another_machine(const Endpoint& endpoint) {
  return Addresses{endpoint}.error() == nullptr && !listen_at({endpoint.host, 0});
}

/// A connected socket, or none with `errno` set.
[[gnu::cold]] inline Descriptor connect_to(const Endpoint& endpoint, const Deadline& deadline) {
  int error = EHOSTUNREACH;
  for (SocketAddress& address : Addresses{endpoint}) {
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
