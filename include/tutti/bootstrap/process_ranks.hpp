#pragma once

#include <cstdint>

#include <tutti/bootstrap/job_config.hpp>
#include <tutti/core/config.hpp>

// The launcher and the environment speak to a process, but threads and forked children read them too. This
// decides where each of them meets, so that none takes the place of another process's rank.
//
// Callers that give Options::rank and no address may be processes, or the threads of one. They are threads if
// the process holds all ranks of the world, and then meet at a socket and with a key that no other process
// has. Only the main thread may go to other processes with another rank than the launcher's. So threads that
// come too far apart get an error, and one of them can join other processes only as its own process's rank.
namespace tutti::detail {

/// The job that a caller of `init` joins.
TUTTI_INLINE JobConfig job_of_caller(const Options& options, const Site& site);

/// A random number for this process. Unlike a pid, it also differs between containers.
TUTTI_INLINE std::uint64_t process_id();

}  // namespace tutti::detail

#if TUTTI_DEFINITIONS
#include <tutti/bootstrap/process_ranks_impl.hpp>
#endif
