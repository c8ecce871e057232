#pragma once

#include <string>

#include <sys/socket.h>

#include <tutti/os/environment.hpp>

namespace tutti::detail {

/// The variables through which a launcher tells a process its rank. One of the last two is null.
struct LauncherVariables {
  const char* name;
  const char* rank;
  const char* size;
  const char* local_rank;
  const char* local_size;
  const char* machines = nullptr;
};

/// The launcher that started this process, if any. Slurm comes last because the others run inside it.
[[gnu::cold]] inline const LauncherVariables* detect_launcher() {
  static constexpr LauncherVariables plain{"RANK and WORLD_SIZE", "RANK", "WORLD_SIZE", "LOCAL_RANK",
                                           "LOCAL_WORLD_SIZE"};
  static constexpr LauncherVariables open_mpi{"Open MPI", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE",
                                              "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"};
  static constexpr LauncherVariables mpich{"MPICH", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID",
                                           "MPI_LOCALNRANKS"};
  static constexpr LauncherVariables slurm{"Slurm",         "SLURM_PROCID", "SLURM_STEP_NUM_TASKS",
                                           "SLURM_LOCALID", nullptr,        "SLURM_STEP_NUM_NODES"};
  if (env_string(plain.rank)) return &plain;
  if (env_string(open_mpi.rank)) return &open_mpi;
  // A batch script has a SLURM_PROCID too, but only a step has ranks.
  const bool in_step = env_string(slurm.size).has_value();
  // `srun --mpi=pmi2` sets MPICH's rank and size, but not the rest.
  if (env_string(mpich.rank) && (!in_step || env_string(mpich.local_rank))) return &mpich;
  return in_step ? &slurm : env_string(plain.size) ? &plain : nullptr;
}

/// What sets this launch apart from others on the machine; empty if the launcher tells nothing.
[[gnu::cold]] inline std::string launch_id() {
  for (const char* name : {"TUTTI_JOB_ID", "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid"}) {
    if (const auto id = env_nonempty(name)) return std::string{*id};
  }
  // MPICH names no job, but all ranks of a machine hold a socket to one proxy process.
  const int pmi_socket = env_int("PMI_FD", 0).value_or(-1);
  ucred proxy{};
  socklen_t length = sizeof proxy;
  if (::getsockopt(pmi_socket, SOL_SOCKET, SO_PEERCRED, &proxy, &length) == 0) {
    return text({"pmi-", proxy.pid});
  }
  if (const auto step = env_string("SLURM_STEP_ID"))
    return text({"slurm-", env_string("SLURM_JOB_ID").value_or(""), ".", *step});
  return {};
}

}  // namespace tutti::detail
