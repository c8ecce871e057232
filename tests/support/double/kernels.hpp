// What NCCL runs on a stream. A kernel that waits for a peer throws once its communicator is aborted.
#pragma once

#include "fabric.hpp"

namespace doubled {

/// Where the ranks' calls differ, the result is garbage. It hangs if they differ in kind, or much in size.
void run_collective(Fabric& fabric, const Call& call);

/// A collective on a communicator of one rank.
void run_alone(const Call& call);

/// Moves all these sends and receives forward together, those to or from one peer in order.
/// A send ends when the rest of it fits the Fifo. A receive of another size than its send gets garbage.
void run_transfers(Fabric& fabric, std::span<const Call> calls);

}  // namespace doubled
