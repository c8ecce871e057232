#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <tutti/bootstrap/wire.hpp>
#include <tutti/core/comm_info.hpp>

namespace tutti::detail {

/// What a rank tells the others about itself.
struct PeerInfo {
  std::uint64_t machine = 0;
  std::uint64_t secret = 0;      ///< the token of the rank's own store, if it has one
  std::uint64_t nccl_host = 0;   ///< equal for ranks that NCCL joins without its network
  std::uint64_t shm_domain = 0;  ///< equal for ranks that can map each other's memory; 0 if it maps none
  std::int32_t max_ctas = 0;     ///< 0 if it gave none
  std::int32_t port = 0;         ///< and that store's port
  std::int32_t process = 0;
  std::uint8_t checks = 0;  ///< whether it asks for `Options::check`
  char host[59]{};          ///< numeric; rank 0's machine leaves it empty, and each reader fills it in
};

/// What every rank knows once all have met.
struct RendezvousResult {
  CommInfo info;
  std::vector<PeerInfo> peers;
  std::string root_payload;  ///< rank 0's bytes for everyone

  /// Takes in a peer table: the communicator's id, the root payload, and a card for each of the
  /// communicator's ranks. False if it is anything else.
  [[gnu::cold]] bool read(std::string_view peer_table) {
    Reader reader{peer_table};
    info.id = reader.take<std::uint64_t>();
    root_payload = reader.take_string(max_key_bytes);
    if (reader.rest().size() != to_size(info.size) * sizeof(PeerInfo)) return false;
    peers = std::vector<PeerInfo>(to_size(info.size));
    for (PeerInfo& card : peers) {
      card = reader.take<PeerInfo>();
      card.host[sizeof card.host - 1] = '\0';
      info.world_ranks.push_back(static_cast<int>(info.world_ranks.size()));
    }
    return reader.fine();
  }
};

}  // namespace tutti::detail
