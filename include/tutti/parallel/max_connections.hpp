#pragma once

#include <tutti/core/config.hpp>
#include <tutti/core/error.hpp>

// With one queue to the device, kernels start in the order of their launch, so a collective starts before the
// matrix product that should overlap it. CUDA reads the variable once, when it starts.
namespace tutti {

/// Whether `CUDA_DEVICE_MAX_CONNECTIONS` is 1. If not, it says so on stderr, once in the process.
TUTTI_INLINE bool advise_max_connections();

/// Throws ArgumentError unless `CUDA_DEVICE_MAX_CONNECTIONS` is 1. Once it has been, it is not read again.
TUTTI_INLINE void require_max_connections(Site site = Site::current());

}  // namespace tutti

#if TUTTI_DEFINITIONS
#include <tutti/parallel/max_connections_impl.hpp>
#endif
