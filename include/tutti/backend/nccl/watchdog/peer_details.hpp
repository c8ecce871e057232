#pragma once

#include <bit>
#include <cstdint>

#include <tutti/bootstrap/peer_info.hpp>

namespace tutti::detail::nccl {

/// What this back end keeps in a PeerInfo's `backend_data`.
struct PeerDetails {
  std::uint64_t nccl_host = 0;   ///< equal for ranks that NCCL joins without its network
  std::uint64_t shm_domain = 0;  ///< equal for ranks that can map each other's memory; 0 if it maps none
  std::int32_t max_ctas = 0;     ///< 0 if it gave none
  std::int32_t checks = 0;       ///< whether it asks for `Options::check`
};

inline PeerDetails details_of(const PeerInfo& peer) { return std::bit_cast<PeerDetails>(peer.backend_data); }

}  // namespace tutti::detail::nccl
