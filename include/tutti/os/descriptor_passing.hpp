#pragma once

#include <cerrno>
#include <cstdint>
#include <cstring>
#include <optional>
#include <string>
#include <string_view>

#include <sys/socket.h>

#include <tutti/core/serialization.hpp>
#include <tutti/os/local_socket.hpp>

// A server gives a descriptor to the clients that have its locator: its socket's name, and two secrets.
// A request is a datagram with the first secret and one end of a new socket pair. The reply goes to that end,
// with the second secret and the descriptor. So a process that merely knows a socket's name, or takes it over
// from a dead one, neither gets the descriptor nor passes off another. User ids are not compared, as they do
// not tell users apart across user namespaces. A note is a datagram with the first secret and some text.
namespace tutti::detail {

struct DescriptorLocator {
  std::uint64_t socket = 0;
  std::uint64_t request_secret = 0;
  std::uint64_t reply_secret = 0;
};

/// A message on a Unix socket: a secret, some text, and at most one descriptor.
struct Datagram {
  static constexpr std::size_t max_bytes = 512;

  std::uint64_t secret = 0;
  std::string body{};
  Descriptor attached{};
  bool lacks_room = false;  ///< for the descriptor that came with it

  /// Never blocks. `to` is null on a connected socket. False with `errno` set.
  [[gnu::cold]] static bool send(const Descriptor& socket, SocketAddress* to, std::uint64_t secret,
                                 std::string_view body, const Descriptor& attached) {
    std::string bytes = text({bytes_of(secret), body.substr(0, max_bytes - sizeof secret)});
    iovec part{bytes.data(), bytes.size()};
    Control control{};
    msghdr header = header_for(part, control);
    if (to != nullptr) {
      header.msg_name = to->get();
      header.msg_namelen = to->length;
    }
    if (const int number = attached.get(); attached) {
      cmsghdr* rights = CMSG_FIRSTHDR(&header);
      rights->cmsg_len = CMSG_LEN(sizeof number);
      rights->cmsg_level = SOL_SOCKET;
      rights->cmsg_type = SCM_RIGHTS;
      std::memcpy(CMSG_DATA(rights), &number, sizeof number);
    } else {
      header.msg_controllen = 0;
    }
    return ::sendmsg(socket.get(), &header, MSG_DONTWAIT | MSG_NOSIGNAL) >= 0;
  }

  /// Never blocks. Empty if nothing has come.
  [[gnu::cold]] static std::optional<Datagram> receive(const Descriptor& socket) {
    char bytes[max_bytes];
    iovec part{bytes, sizeof bytes};
    Control control{};
    msghdr header = header_for(part, control);
    const ssize_t length = ::recvmsg(socket.get(), &header, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    if (length < 0) return std::nullopt;
    ByteReader reader{{bytes, static_cast<std::size_t>(length)}};
    Datagram datagram{reader.take<std::uint64_t>()};
    datagram.body = reader.rest();
    datagram.lacks_room = (header.msg_flags & MSG_CTRUNC) != 0;
    if (const cmsghdr* rights = CMSG_FIRSTHDR(&header);
        rights != nullptr && rights->cmsg_type == SCM_RIGHTS) {
      int number = -1;
      std::memcpy(&number, CMSG_DATA(rights), sizeof number);
      datagram.attached = Descriptor{number};
    }
    return datagram;
  }

  void expect_complete() const {
    errno = EMFILE;
    if (lacks_room) raise_errno({"receive a descriptor"});
  }

 private:
  struct alignas(cmsghdr) Control {
    char bytes[CMSG_SPACE(sizeof(int))];
  };

  /// With no padding after the descriptor, or the kernel would deliver a second one there.
  static msghdr header_for(iovec& part, Control& control) {
    msghdr header{};
    header.msg_iov = &part;
    header.msg_iovlen = 1;
    header.msg_control = control.bytes;
    header.msg_controllen = CMSG_LEN(sizeof(int));
    return header;
  }
};

/// Has no thread: it answers only in `serve`.
class DescriptorServer {
 public:
  [[nodiscard]] const DescriptorLocator& locator() const { return locator_; }
  [[nodiscard]] const LocalSocket& socket() const { return socket_; }

  /// Answers the requests that have come with `file`, up to the next note, which it returns. It never blocks,
  /// and returns after a while even if datagrams keep coming.
  [[gnu::cold]] std::optional<std::string> serve(const Descriptor& file) const {
    constexpr int most_datagrams = 1024;
    for (int count = 0; count < most_datagrams; ++count) {
      std::optional<Datagram> datagram = Datagram::receive(socket_.descriptor());
      if (!datagram) break;
      if (datagram->secret != locator_.request_secret) continue;
      datagram->expect_complete();
      if (!datagram->attached) return std::move(datagram->body);
      Datagram::send(datagram->attached, nullptr, locator_.reply_secret, {}, file);
    }
    return std::nullopt;
  }

 private:
  LocalSocket socket_;
  DescriptorLocator locator_{socket_.name(), random_u64() | 1, random_u64() | 1};
};

/// False if the server is gone, or its queue is full.
[[gnu::cold]] inline bool send_to_server(const LocalSocket& own, const DescriptorLocator& server,
                                         std::string_view note, const Descriptor& attached = {}) {
  SocketAddress address = LocalSocket::address_of(server.socket);
  const auto lock = own.lock();
  return Datagram::send(own.descriptor(), &address, server.request_secret, note, attached);
}

/// One attempt to get a server's descriptor.
class DescriptorRequest {
 public:
  [[gnu::cold]] DescriptorRequest(const LocalSocket& own, const DescriptorLocator& server)
      : reply_secret_{server.reply_secret} {
    int ends[2];
    if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
      raise_errno({"open a Unix socket"});
    replies_ = Descriptor{ends[0]};
    send_to_server(own, server, {}, Descriptor{ends[1]});
  }

  /// True once the request has been answered, or lost.
  [[nodiscard]] bool wait(const Deadline& deadline) const { return replies_.wait_for(POLLIN, deadline); }

  /// None if no reply has come.
  [[nodiscard, gnu::cold]] Descriptor take() const {
    std::optional<Datagram> reply = Datagram::receive(replies_);
    if (!reply || reply->secret != reply_secret_) return {};
    reply->expect_complete();
    return std::move(reply->attached);
  }

 private:
  std::uint64_t reply_secret_;
  Descriptor replies_;
};

}  // namespace tutti::detail
