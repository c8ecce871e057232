// First contact: the connections that a launch needs, which the host makes before it enqueues the kernel.
#pragma once

#include <set>

#include "fabric.hpp"

namespace doubled {

/// What one rank has connected, or what one launch adds to that.
struct Connections {
  std::set<std::size_t> sends;     ///< peers
  std::set<std::size_t> receives;  ///< peers
  std::set<std::size_t> algorithms;

  /// Adds what these calls need, and returns what is new.
  Connections add(std::span<const Call> collectives, std::span<const Call> transfers, int rank);
};

/// Blocks until each new peer has made the matching handshake, and that peer's other handshakes are over.
void connect_peers(Fabric& fabric, const Connections& added);

/// Blocks until all ranks connect the same algorithms.
void connect_algorithms(Fabric& fabric, const Connections& added);

/// Blocks until the peers on this host have begun to close, and those on others have this rank's last sends.
/// Returns whether there is a peer on another host.
bool disconnect(Fabric& fabric);

}  // namespace doubled
