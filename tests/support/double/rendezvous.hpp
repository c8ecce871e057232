#pragma once

#include "abort_flag.hpp"
#include "mapping.hpp"

namespace doubled {

/// Gives the `size` ranks that call it with one `name` the same zeroed `bytes` of memory.
/// Rank 0 hands an anonymous file out over a socket, which is abstract unless TUTTI_DOUBLE_NETWORK is set.
Mapping share_memory(std::uint64_t name, std::size_t rank, std::size_t size, std::size_t bytes,
                     const AbortFlag& abort);

}  // namespace doubled
