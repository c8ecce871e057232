#pragma once

// The library with the Mpi back end. Link an MPI that implements MPI-3.

#if __cplusplus < 202002L
#error "tutti needs C++20: compile with -std=c++20 or later"
#elif !__has_include(<mpi.h>)
#error "<tutti/mpi.hpp> needs MPI: compile with mpicxx. For one machine, include <tutti/tutti.hpp>"
#endif

#include <concepts>

#include <tutti/backend/mpi/engine.hpp>
#include <tutti/library.hpp>

namespace tutti {

/// The back end for CPU ranks on any number of machines, over the program's MPI. A call returns with its
/// result. `init` initialises MPI unless the program has, and then also finalises it, at exit.
struct [[gnu::visibility("default")]] Mpi {  // so that shared libraries agree on its pool
  /// A placeholder, so that generic code compiles: the host's one stream is the calling thread.
  using Stream = detail::cpu::Stream;
  /// What runs the calls. Its members are not for users.
  using Engine = detail::cpu::Engine<detail::mpi::MpiTraits>;
  /// Where a call's buffers must be.
  static constexpr Memory memory = Memory::host;
  /// The stream of a call that names none.
  static Stream default_stream() { return {}; }
};

static_assert(Backend<Mpi>);
TUTTI_INSTANTIATE(Mpi);

// In both of these the type is deduced, or `{}` and `nullptr` would pass for an MPI_Comm.

/// Collective. A communicator of the ranks of an existing MPI one, which must outlive it and which tutti
/// never frees. It talks over a duplicate, so the program's own messages and error handler are left alone.
template <std::same_as<MPI_Comm> Handle>
[[nodiscard]] Communicator<Mpi> borrow(Handle comm, const Options& options = {},
                                       Site site = Site::current()) {
  detail::expect_valid(options, "borrow", site);
  return Communicator<Mpi>{detail::mpi::borrow_engine(comm, options, site)};
}

/// Collective. Starts `Nccl` on the ranks of an MPI communicator, which need no `MASTER_ADDR` and have no
/// further use for MPI. A rank's device is its launcher's local rank, unless `Options::device` is set.
template <Backend B, std::same_as<MPI_Comm> Handle>
  requires(B::memory == Memory::device)
[[nodiscard]] Communicator<B> init(Handle comm, const Options& options = {}, Site site = Site::current()) {
  detail::expect_valid(options, "init", site);
  const detail::JobConfig job = detail::mpi::job_config_over(comm, options, site);
  return Communicator<B>{B::Engine::connect(job, options, site)};
}

}  // namespace tutti
