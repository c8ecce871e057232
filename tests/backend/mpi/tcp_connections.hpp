#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include <netdb.h>
#include <sys/socket.h>

namespace support {

/// The numeric addresses of its two ends.
struct TcpConnection {
  std::string own;
  std::string peer;
};

/// Those of this process, with the one to its launcher.
inline std::vector<TcpConnection> tcp_connections() {
  std::vector<TcpConnection> connections;
  for (const auto& entry : std::filesystem::directory_iterator{"/proc/self/fd"}) {
    const auto address_by = [socket = std::stoi(entry.path().filename())](auto get_name) -> std::string {
      sockaddr_storage storage{};
      auto* const address = reinterpret_cast<sockaddr*>(&storage);
      socklen_t length = sizeof storage;
      char host[NI_MAXHOST]{};
      if (get_name(socket, address, &length) == 0 && storage.ss_family != AF_UNIX)
        getnameinfo(address, length, host, sizeof host, nullptr, 0, NI_NUMERICHOST);
      return host;
    };
    if (std::string peer = address_by(getpeername); !peer.empty())
      connections.push_back({address_by(getsockname), std::move(peer)});
  }
  return connections;
}

}  // namespace support
