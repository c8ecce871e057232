#pragma once

#include <cstring>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include <ifaddrs.h>
#include <net/if.h>
#include <netinet/in.h>

#include <tutti/core/text.hpp>
#include <tutti/os/address.hpp>
#include <tutti/os/environment.hpp>

// How other machines can reach a rank that has no connection from which to learn its address. The machine's
// name would not do: it often resolves to loopback.
namespace tutti::detail {

/// Whether a value of NCCL_SOCKET_IFNAME, such as "eth,ib", "=eth0" or "^docker", admits an interface.
inline bool admits_interface(std::string_view list, std::string_view name) {
  const bool excludes = list.starts_with('^');
  list.remove_prefix(excludes ? 1 : 0);
  const bool is_exact = list.starts_with('=');
  list.remove_prefix(is_exact ? 1 : 0);
  while (!list.empty()) {
    const std::string_view item = take_until(list, ',');
    if (!item.empty() && (is_exact ? name == item : name.starts_with(item))) return !excludes;
  }
  return excludes;
}

/// This machine's addresses on the interfaces that `list` admits, IPv4 first.
[[gnu::cold]] inline std::vector<std::string> local_addresses(std::string_view list) {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) raise_errno({"list this machine's addresses"});
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner{first, ::freeifaddrs};
  std::vector<std::string> hosts;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family ||
          (entry->ifa_flags & IFF_UP) == 0 || !admits_interface(list, entry->ifa_name))
        continue;
      SocketAddress address{.length = family == AF_INET ? socklen_t{sizeof(sockaddr_in)}
                                                        : socklen_t{sizeof(sockaddr_in6)}};
      std::memcpy(&address.storage, entry->ifa_addr, address.length);
      if (const std::string host = address.numeric().host; host.find('%') == std::string::npos)
        hosts.push_back(host);
    }
  }
  return hosts;
}

/// This machine's address on an interface that NCCL may use for its sockets. Empty if there is none.
inline std::string address_for_peers() {
  const std::string_view given = env_string("NCCL_SOCKET_IFNAME").value_or("");
  const std::vector<std::string> hosts = local_addresses(given.empty() ? "^docker,lo,virbr" : given);
  return hosts.empty() ? "" : hosts.front();
}

inline constexpr const char* no_address_for_peers =
    "no network interface has an address for the other ranks; name one in NCCL_SOCKET_IFNAME";

}  // namespace tutti::detail
