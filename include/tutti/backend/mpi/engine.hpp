#pragma once

#include <memory>

#include <tutti/backend/cpu/engine.hpp>
#include <tutti/backend/mpi/api.hpp>
#include <tutti/bootstrap/job_config.hpp>
#include <tutti/core/config.hpp>

namespace tutti::detail::mpi {

class MpiTransport;

struct MpiTraits {
  using TransportType = MpiTransport;
  using NativeHandle = MPI_Comm;
  static constexpr bool can_probe = false;
  static constexpr bool can_shrink = false;
  static constexpr bool has_rendezvous = false;
  static constexpr bool has_symmetric_memory = true;
  static constexpr const char* cannot_shrink =
      "tutti::Mpi cannot go on without a rank, as MPI ends the job when one dies; start the job again from a "
      "checkpoint, or use tutti::Host or tutti::Nccl";
};

/// Collective. An engine for the ranks of `comm`, which stays the user's.
TUTTI_INLINE std::unique_ptr<cpu::Engine<MpiTraits>> borrow_engine(MPI_Comm comm, const Options& options,
                                                                   const Site& site);

/// Collective. The configuration with which another back end starts on the ranks of `comm`.
TUTTI_INLINE JobConfig job_config_over(MPI_Comm comm, const Options& options, const Site& site);

}  // namespace tutti::detail::mpi

#if TUTTI_DEFINITIONS
#include <tutti/backend/mpi/engine_impl.hpp>
#endif
