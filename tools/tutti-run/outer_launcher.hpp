#pragma once

#include <optional>
#include <string>

#include <tutti/bootstrap/launcher_choice.hpp>
#include <tutti/os/address.hpp>
#include "namespace.hpp"

// tutti-run may itself be a rank of srun's or mpirun's, or the program of one of a job's pods.
namespace tutti_run {

/// The launcher that started tutti-run, if any. An incomplete RANK counts for nothing, as it is replaced.
inline std::optional<Launcher> outer_launcher() {
  const std::optional<Launcher> chosen = LauncherChoice{}.launcher;
  if (!chosen || !chosen->is_by_hand()) return chosen;
  for (const Launcher& other : launchers_in_environment()) {
    if (!other.variables->is_plain() && other.spans_machines()) return other;
  }
  return chosen->rank && chosen->size ? chosen : std::nullopt;
}

/// The settings which say that the launcher's processes are on several machines. Empty if none do.
inline std::string evidence_of_machines(const Launcher& launcher) {
  const LauncherVariables& variables = *launcher.variables;
  if (launcher.spans_machines())
    return settings_of({variables.size, variables.local_size, variables.machines});
  // A pod's operator tells only where rank 0 is.
  const Endpoint master{std::string{env_string("MASTER_ADDR").value_or("localhost")}};
  const bool is_pod = launcher.is_by_hand() && launcher.size > 1 && !master.is_loopback();
  return is_pod ? settings_of({variables.size, "MASTER_ADDR"}) : "";
}

/// The settings which say that other processes may have been started beside this one. Empty if none do.
inline std::string evidence_of_siblings() {
  for (const Launcher& outer : launchers_in_environment()) {
    const bool is_incomplete = outer.variables->is_plain() && !(outer.rank && outer.size);
    if (!is_incomplete && outer.size != 1 && !may_run_alone_in(outer)) return outer.describe();
  }
  return {};
}

}  // namespace tutti_run
