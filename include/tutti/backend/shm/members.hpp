#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include <tutti/core/comm_info.hpp>
#include <tutti/os/local_socket.hpp>

namespace tutti::detail::shm {

/// A communicator's ranks. Each keeps one LocalSocket for as long as it has a communicator of the job, so a
/// rank whose socket has vanished has died, unless it has left.
struct Members {
  struct Address {
    std::uint64_t socket;
    int process;  ///< in its own PID namespace
  };

  CommInfo info;
  std::vector<Address> addresses;
  std::shared_ptr<const LocalSocket> own_socket;  ///< null in a world of one
  /// If set, a wait calls it before each sleep, and sleeps only briefly; after true, not at all.
  std::function<bool()> make_progress{};

  [[nodiscard]] bool has_vanished(int rank) const {
    return rank != info.rank && !own_socket->probe(addresses[to_size(rank)].socket);
  }

  /// A world rank's rank here.
  [[nodiscard]] std::size_t index_of(int world_rank) const {
    return static_cast<std::size_t>(std::ranges::find(info.world_ranks, world_rank) -
                                    info.world_ranks.begin());
  }

  [[nodiscard, gnu::cold]] Members of(const CommInfo& child) const {
    Members members{child, {}, own_socket};
    for (const int world_rank : child.world_ranks)
      members.addresses.push_back(addresses[index_of(world_rank)]);
    return members;
  }
};

}  // namespace tutti::detail::shm
