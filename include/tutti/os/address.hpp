#pragma once

#include <cstddef>
#include <cstdlib>
#include <cstring>
#include <iterator>
#include <string>

#include <netdb.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <tutti/os/descriptor.hpp>

namespace tutti::detail {

/// A TCP host and port, or a Unix socket in Linux's abstract namespace, which vanishes with its process.
struct Endpoint {
  std::string host{};  ///< or the Unix socket's name
  int port = 0;
  bool is_unix = false;

  [[nodiscard]] bool is_loopback() const {
    return host == "localhost" || host == "::1" || host.starts_with("127.");
  }

  [[nodiscard]] std::string label() const {
    return is_unix ? text({"the local socket ", host}) : text({host, " port ", port});
  }
};

/// An address of any family, as the socket calls take it.
struct SocketAddress {
  sockaddr_storage storage{};
  socklen_t length = sizeof storage;

  /// Of the Unix socket with this name.
  [[gnu::cold]] static SocketAddress abstract(const std::string& name) {
    SocketAddress address;
    auto& local = reinterpret_cast<sockaddr_un&>(address.storage);
    local.sun_family = AF_UNIX;
    const std::size_t copied = name.copy(local.sun_path + 1, sizeof local.sun_path - 1);
    address.length = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + copied);
    return address;
  }

  static SocketAddress local_of(const Descriptor& socket) {
    SocketAddress address;
    ::getsockname(socket.get(), address.get(), &address.length);
    return address;
  }

  static SocketAddress peer_of(const Descriptor& socket) {
    SocketAddress address;
    ::getpeername(socket.get(), address.get(), &address.length);
    return address;
  }

  sockaddr* get() { return reinterpret_cast<sockaddr*>(&storage); }

  Endpoint numeric() {
    char host[NI_MAXHOST]{};
    char port[NI_MAXSERV]{};
    ::getnameinfo(get(), length, host, sizeof host, port, sizeof port, NI_NUMERICHOST | NI_NUMERICSERV);
    return {host, std::atoi(port)};
  }
};

/// The first addresses of an endpoint; none if its name does not resolve.
class ResolvedAddresses {
 public:
  [[gnu::cold]] explicit ResolvedAddresses(const Endpoint& endpoint) {
    if (endpoint.is_unix) {
      found_[count_++] = SocketAddress::abstract(endpoint.host);
      return;
    }
    addrinfo hints{};
    hints.ai_socktype = SOCK_STREAM;
    addrinfo* list = nullptr;
    error_ = ::getaddrinfo(endpoint.host.c_str(), text({endpoint.port}).c_str(), &hints, &list);
    WaitClock::count_gap();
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
  /// Why the name does not resolve, or null.
  [[nodiscard]] const char* error() const { return error_ == 0 ? nullptr : ::gai_strerror(error_); }

 private:
  SocketAddress found_[8];
  std::size_t count_ = 0;
  int error_ = 0;
};

}  // namespace tutti::detail
