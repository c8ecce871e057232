#pragma once

#include <cstddef>
#include <optional>

namespace tutti {

/// What `probe` finds out about one peer.
struct PeerStatus {
  std::optional<std::size_t> incoming_bytes{};  ///< the size of its next send to this rank, if that has begun
  std::size_t free_bytes = 0;  ///< unless it is 0, one send of up to this size does not wait for its `recv`
  bool has_left = false;       ///< it has left the communicator, so `incoming_bytes` misses no send
};

}  // namespace tutti
