#pragma once

#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>

#include <sys/socket.h>
#include <sys/stat.h>

#include <tutti/os/environment.hpp>

namespace tutti::detail {

/// The variables through which a launcher tells a process its place. Those that it lacks are "".
struct LauncherVariables {
  const char* name;
  const char* rank;
  const char* size;  ///< WORLD_SIZE, for the user to set, if the launcher has none
  const char* local_rank = "";
  const char* local_size = "";
  const char* machines = "";
  const char* job = "";  ///< with `step`, the same on all machines of one launch
  const char* step = "";

  /// Whether these are RANK and WORLD_SIZE, which tutti-run, torchrun, a pod or the user may have set.
  [[nodiscard]] bool is_plain() const { return std::string_view{rank} == "RANK"; }
  [[nodiscard]] bool is_slurm() const { return std::string_view{rank} == "SLURM_PROCID"; }
  [[nodiscard]] bool tells_size() const { return is_plain() || std::string_view{size} != "WORLD_SIZE"; }
};

/// Each usually runs inside those after it.
inline constexpr LauncherVariables known_launchers[] = {
    {"RANK and WORLD_SIZE", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "", "TUTTI_JOB_ID"},
    {"Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
     "OMPI_COMM_WORLD_LOCAL_SIZE", "", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"},
    {"MVAPICH", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK",
     "MV2_COMM_WORLD_LOCAL_SIZE"},
    {"MPICH", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
    {"MPICH with -pmi-port", "PMI_ID", "WORLD_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
    {"PALS", "PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE", "", "PALS_APID"},
    {"jsrun", "JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_RANK",
     "JSM_NAMESPACE_LOCAL_SIZE", "", "PMIX_NAMESPACE"},
    {"PMIx", "PMIX_RANK", "WORLD_SIZE", "", "", "", "PMIX_NAMESPACE"},
    {"Flux", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", "", "FLUX_JOB_NNODES", "FLUX_JOB_ID"},
    {"Slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "", "SLURM_STEP_NUM_NODES",
     "SLURM_JOB_ID", "SLURM_STEP_ID"},
};

/// Open MPI's MPI_Init, where no launcher speaks to it, sets PMIx's variables for a job of this process.
inline bool is_mpi_singleton() { return env_string("OMPI_MCA_ess") == "singleton"; }

/// Those of the variables that are set, as in "RANK=0 WORLD_SIZE=1".
[[gnu::cold]] inline std::string settings_of(std::initializer_list<const char*> names) {
  std::string settings;
  for (const char* name : names) {
    if (const auto value = env_string(name))
      append(settings, {settings.empty() ? "" : " ", name, "=", *value});
  }
  return settings;
}

/// What a launcher has told this process. A number that is missing or malformed is empty; JobConfig reports
/// it if it is needed.
struct Launcher {
  const LauncherVariables* variables;
  std::optional<int> rank = number_in(variables->rank);
  std::optional<int> size = variables->tells_size() ? number_in(variables->size) : std::nullopt;
  std::optional<int> local_size = number_in(variables->local_size);

  /// Whether no launcher, but the user or a pod's operator, set RANK. tutti-run and torchrun set more.
  [[nodiscard]] bool is_by_hand() const { return variables->is_plain() && !local_size; }

  [[nodiscard]] bool spans_machines() const {
    return number_in(variables->machines) > 1 || (local_size && local_size < size);
  }

  [[nodiscard]] std::string describe() const {
    return settings_of({variables->rank, variables->tells_size() ? variables->size : ""});
  }

  /// The name that the launcher gives every rank of the job. Empty if it gives none.
  [[nodiscard, gnu::cold]] std::string job_id() const {
    // A torchrun that is given no --rdzv-id names its job "none".
    if (variables->is_plain() && env_string("TORCHELASTIC_RUN_ID").value_or("none") != "none")
      return settings_of({"TORCHELASTIC_RUN_ID"});
    return env_nonempty(variables->job) ? settings_of({variables->job, variables->step}) : "";
  }

  /// What sets this launch apart from others on the machine. Empty if the launcher tells nothing.
  [[nodiscard, gnu::cold]] std::string launch_id() const {
    if (*variables->job != '\0')
      return env_nonempty(variables->job) ? settings_of({variables->job, variables->step}) : "";
    // MPICH and MVAPICH name no job, but all ranks of a machine are connected to one proxy process.
    ucred proxy{};
    socklen_t length = sizeof proxy;
    if (::getsockopt(number_in("PMI_FD").value_or(-1), SOL_SOCKET, SO_PEERCRED, &proxy, &length) != 0)
      return settings_of({"PMI_PORT"});
    if (proxy.pid != 0) return text({"pmi-", proxy.pid});
    // From another PID namespace the proxy has no number. The ranks also inherit one socket from it.
    struct stat shared{};
    if (::fstat(number_in("HYDI_CONTROL_FD").value_or(-1), &shared) != 0) return {};
    return text({"pmi-socket-", shared.st_ino});
  }

  static std::optional<int> number_in(const char* name) { return parse_int(env_string(name).value_or("")); }
};

}  // namespace tutti::detail
