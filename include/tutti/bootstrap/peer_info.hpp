#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <tutti/bootstrap/store_protocol.hpp>
#include <tutti/core/comm_info.hpp>

namespace tutti::detail {

/// What a rank tells the others about itself.
struct PeerInfo {
  using BackendData = std::array<std::uint64_t, 3>;

  std::uint64_t machine = 0;                    ///< equal for the ranks of one machine
  BackendData backend_data{};                   ///< opaque: only the back end interprets it
  std::uint64_t nonce = 0;                      ///< shows the rank that a peer table was made for it
  std::array<std::uint64_t, 2> store_secret{};  ///< the key of the rank's own store, if it runs one
  std::int32_t store_port = 0;
  std::int32_t process = 0;
  char host[64]{};  ///< numeric; ranks on rank 0's machine leave it empty, and each reader fills it in
};

/// What every rank knows after the rendezvous.
struct RendezvousResult {
  CommInfo info;
  std::vector<PeerInfo> peers;
  std::string root_payload;  ///< rank 0's bytes for everyone

  /// Parses a peer table for `info.size` ranks. False if it is malformed.
  [[gnu::cold]] bool read(std::string_view peer_table) {
    ByteReader reader{peer_table};
    info.id = reader.take<std::uint64_t>();
    root_payload = reader.take_string(max_key_bytes);
    if (reader.rest().size() != to_size(info.size) * sizeof(PeerInfo)) return false;
    peers = std::vector<PeerInfo>(to_size(info.size));
    for (PeerInfo& peer : peers) {
      peer = reader.take<PeerInfo>();
      peer.host[sizeof peer.host - 1] = '\0';
      info.world_ranks.push_back(static_cast<int>(info.world_ranks.size()));
    }
    return reader.ok();
  }
};

}  // namespace tutti::detail
