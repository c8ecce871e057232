#pragma once

#include <memory>

#include <tutti/backend/cpu/engine_impl.hpp>
#include <tutti/backend/mpi/bootstrap.hpp>
#include <tutti/backend/mpi/engine.hpp>
#include <tutti/backend/mpi/transport.hpp>

#ifdef TUTTI_IMPLEMENTATION
template class tutti::detail::cpu::Engine<tutti::detail::mpi::MpiTraits>;
#endif

namespace tutti::detail::mpi {

TUTTI_INLINE std::unique_ptr<cpu::Engine<MpiTraits>> borrow_engine(MPI_Comm comm, const Options& options,
                                                                   const Site& site) {
  return std::make_unique<cpu::Engine<MpiTraits>>(MpiTransport::borrow(comm, options, site));
}

TUTTI_INLINE JobConfig job_config_over(MPI_Comm comm, const Options& options, const Site& site) {
  return MpiBootstrap{*MessageTransport::over(comm, options, "MPI", "init", site), site}.job_config(options);
}

}  // namespace tutti::detail::mpi
