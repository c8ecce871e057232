#pragma once

#include <algorithm>
#include <cstring>
#include <string>

#include <tutti/backend/mpi/api.hpp>
#include <tutti/bootstrap/launcher_choice.hpp>

// A process that another launcher than its MPI's has started takes itself for a whole world.
namespace tutti::detail::mpi {

/// What says that this process, which MPI sees alone, is one of several. Empty if nothing does.
inline std::string evidence_of_peers() {
  const LauncherChoice choice;
  if (!choice.launcher) {
    // MPI_Init has overwritten the variables of a PMIx launcher that it could not speak to.
    const InitialEnvironment initial;
    if (is_mpi_singleton() && initial.find("PMIX_RANK") && !initial.find("OMPI_MCA_ess"))
      return "PMIX_RANK is set";
    return sign_of_several_machines();
  }
  const Launcher& launcher = *choice.launcher;
  const LauncherVariables& variables = *launcher.variables;
  if (launcher.size > 1) return text({variables.size, " is ", *launcher.size});
  if (launcher.size) return {};
  const bool has_peers =
      launcher.rank > 0 || launcher.local_size > 1 || (launcher.rank && is_mpi_singleton());
  return has_peers ? text({variables.rank, " is set"}) : "";
}

inline void expect_own_launcher(const char* call, const Site& site) {
  const std::string evidence = evidence_of_peers();
  if (evidence.empty()) return;
  char version[MPI_MAX_LIBRARY_VERSION_STRING + 1]{};
  int length = 0;
  MPI_Get_library_version(version, &length);
  std::string name{version, std::strcspn(version, ",\n")};
  std::ranges::replace(name, '\t', ' ');
  refuse(
      call, site,
      {evidence, ", but MPI sees this process alone: its launcher does not speak to the MPI that it is ",
       "linked with (", name, "); start it with that MPI's mpirun, or set Options::size to 1 to run alone"});
}

}  // namespace tutti::detail::mpi
