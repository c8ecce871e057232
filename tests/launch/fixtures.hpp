#pragma once

#include <cstdlib>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include <tutti/bootstrap/store_client.hpp>
#include <tutti/os/backoff.hpp>

#include "support/suite.hpp"

namespace support {

/// Longer than anything here takes on a busy machine.
inline constexpr std::chrono::seconds long_timeout{60};

inline void wait_until(const std::function<bool()>& condition, tutti::Site site = tutti::Site::current()) {
  const tutti::detail::Deadline deadline{long_timeout};
  for (tutti::detail::Backoff backoff; !condition(); backoff.pause()) {
    if (deadline.passed()) FAIL("line " << site.line() << ": timed out");
  }
}

/// A loopback port that no other program gets while this lives, and on which a store can listen.
class ReservedPort {
 public:
  explicit ReservedPort(const std::string& host = "127.0.0.1") : at{host} {
    for (tutti::detail::SocketAddress& address : tutti::detail::ResolvedAddresses{at}) {
      socket_ = tutti::detail::Descriptor{::socket(address.storage.ss_family, SOCK_STREAM | SOCK_CLOEXEC, 0)};
      tutti::detail::set_option(socket_, SOL_SOCKET, SO_REUSEADDR, 1);
      if (::bind(socket_.get(), address.get(), address.length) == 0)
        at.port = tutti::detail::SocketAddress::local_of(socket_).numeric().port;
    }
  }

  [[nodiscard]] std::string number() const { return std::to_string(at.port); }

  tutti::detail::Endpoint at;

 private:
  tutti::detail::Descriptor socket_;
};

/// An empty folder that goes with this object.
struct ScratchFolder {
  ScratchFolder() { std::filesystem::create_directory(path); }
  ScratchFolder(const ScratchFolder&) = delete;
  ScratchFolder& operator=(const ScratchFolder&) = delete;
  ~ScratchFolder() { std::filesystem::remove_all(path); }

  std::filesystem::path path =
      std::filesystem::temp_directory_path() / ("tutti-test-" + std::to_string(tutti::detail::random_u64()));
};

/// A client of the store at `at`, once it is there.
inline tutti::detail::StoreClient connect_client(const tutti::detail::Endpoint& at,
                                                 std::string_view token = "") {
  tutti::detail::StoreClient client;
  wait_until([&] {
    client = {at, tutti::detail::Deadline{long_timeout}};
    return client.is_open();
  });
  client.begin_auth(tutti::detail::Key{token});
  client.finish_auth();
  return client;
}

/// Checks the communicator's place, and that it works.
inline void check_world(Comm& world, int rank, int size) {
  CHECK(world.rank() == rank);
  CHECK(world.size() == size);
  CHECK(tutti::all_reduce_value(world, rank + 1) == size * (size + 1) / 2);
}

}  // namespace support
