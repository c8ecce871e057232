#pragma once

#include "abort_flag.hpp"
#include "descriptor.hpp"

namespace doubled {

/// Gives the `size` ranks that call it with one `name` the same file of `bytes` zeros.
/// Rank 0 hands an anonymous file out over a socket, which is abstract unless TUTTI_DOUBLE_NETWORK is set.
Descriptor share_file(std::uint64_t name, std::size_t rank, std::size_t size, std::size_t bytes,
                      const AbortFlag& abort);

}  // namespace doubled
