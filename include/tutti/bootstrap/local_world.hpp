#pragma once

#include <tutti/bootstrap/options.hpp>
#include <tutti/core/config.hpp>

namespace tutti::detail {

struct JobConfig;

/// Makes one rank's engine, and keeps it in `engines`.
using ConnectRank = void (*)(void* engines, const JobConfig& job, const Options& options, const Site& site);

/// Runs `connect` for each of a private world's ranks, on a thread each, as it waits for the others. Rank i
/// gets device i. Throws the error of the rank that caused a failure.
TUTTI_INLINE void connect_local_world(int ranks, const Options& options, ConnectRank connect, void* engines,
                                      const Site& site);

}  // namespace tutti::detail

#if TUTTI_DEFINITIONS
#include <tutti/bootstrap/local_world_impl.hpp>
#endif
