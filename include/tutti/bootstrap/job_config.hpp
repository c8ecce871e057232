#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include <tutti/bootstrap/options.hpp>
#include <tutti/bootstrap/store_protocol.hpp>
#include <tutti/bootstrap/timeout.hpp>
#include <tutti/core/comm_info.hpp>
#include <tutti/os/environment.hpp>
#include <tutti/os/socket.hpp>

namespace tutti::detail {

inline constexpr int max_world_size = 100'000;

/// The variables through which a launcher tells a rank its place. One of the last two is null.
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
  ucred proxy{};
  socklen_t length = sizeof proxy;
  if (::getsockopt(env_int("PMI_FD", 0).value_or(-1), SOL_SOCKET, SO_PEERCRED, &proxy, &length) == 0) {
    return text({"pmi-", proxy.pid});
  }
  if (const auto step = env_string("SLURM_STEP_ID"))
    return text({"slurm-", env_string("SLURM_JOB_ID").value_or(""), ".", *step});
  return {};
}

/// This rank's place in its job, and where the job meets.
struct JobConfig {
  int rank = 0;
  int size = 1;
  const char* rank_source = "Options::rank";
  const char* size_source = "Options::size";
  const char* address_source = "Options::address";
  const char* port_source = "Options::port";
  const char* token_source = "Options::token";
  std::optional<int> local_rank{};
  /// Known only if the launcher says, or the address is a loopback one.
  std::optional<bool> one_machine{};
  /// Whether the launcher spoke of several machines, and a loopback address overruled it.
  bool kept_to_loopback = false;
  Endpoint master{};
  std::string token{};
  /// Whether torchrun's agent, and not rank 0, hosts the store.
  bool agent_hosts = false;
  Milliseconds timeout{};
  std::string name{};

  /// Reads the environment wherever `options` are silent. Anything amiss is an ArgumentError that names its
  /// source.
  [[gnu::cold]] explicit JobConfig(const Options& options, const Site& site = Site::current())
      : timeout{timeout_of(options)}, name{options.name} {
    if (name.empty()) name = "world";
    try {
      read_place(options);
      if (size == 1) one_machine = true;
      if (size == 1) return;
      read_address(options);
      token = options.token.empty() ? env_nonempty(token_source = "TUTTI_TOKEN").value_or("") : options.token;
      if (token.size() > max_key_bytes)
        raise(ErrorKind::argument, {token_source, " is longer than ", max_key_bytes, " bytes"});
    } catch (const ArgumentError& error) {
      refuse("init", site, {reason_of(error)});
    }
  }

 private:
  [[gnu::cold]] void read_place(const Options& options) {
    rank = options.rank.value_or(0);
    size = options.size.value_or(1);
    const bool stated = options.size && (options.rank || size == 1);
    const LauncherVariables* launcher = stated ? nullptr : detect_launcher();
    if (launcher != nullptr) {
      if (!options.size) size = required(size_source = launcher->size, 1, launcher->rank);
      if (!options.rank && (size > 1 || env_string(launcher->rank)))
        rank = required(rank_source = launcher->rank, 0, size_source);
      if (!options.rank) local_rank = env_int(launcher->local_rank, 0);
      if (launcher->machines != nullptr) {
        one_machine = env_int(launcher->machines, 1).value_or(1) == 1;
      } else if (const auto local_size = env_int(launcher->local_size, 1)) {
        one_machine = *local_size >= size;
      }
    } else if (!stated && size > 1) {
      raise(ErrorKind::argument, {"Options::size is ", size, ", but neither Options::rank nor RANK is set"});
    }
    if (size < 1 || size > max_world_size) {
      raise(ErrorKind::argument, {size_source, " is ", size, ", but must be from 1 to ", max_world_size});
    }
    if (rank < 0 || rank >= size) {
      raise(ErrorKind::argument, {rank_source, " is ", rank, ", but ", size_source, " is ", size,
                                  ", so it must be from 0 to ", size - 1});
    }
  }

  [[gnu::cold]] static int required(const char* name, int least, const char* because_of) {
    const auto number = env_int(name, least);
    if (!number) raise(ErrorKind::argument, {because_of, " is set, but ", name, " is not"});
    return *number;
  }

  [[gnu::cold]] void read_address(const Options& options) {
    std::string_view host =
        options.address.empty() ? env_nonempty(address_source = "MASTER_ADDR").value_or("") : options.address;
    std::optional<int> port = options.port;
    const std::size_t colon = host.rfind(':');
    if (colon != std::string_view::npos && (host.find(':') == colon || host[colon - 1] == ']')) {
      if (!port) {
        port_source = options.address.empty() ? "the port in MASTER_ADDR" : "the port in Options::address";
        port = parse_int_setting(port_source, host.substr(colon + 1), 1, 65'535);
      }
      host = host.substr(0, colon);
    }
    if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
    if (!port) {
      port = env_int(port_source = "MASTER_PORT", 1, 65'535);
      agent_hosts = env_flag("TORCHELASTIC_USE_AGENT_STORE");
    }
    if (host.empty() && !port) return meet_locally(options);
    if (!port)
      raise(ErrorKind::argument,
            {address_source, " ", in_quotes(host), " comes without a port: set MASTER_PORT"});
    if (*port < 1 || *port > 65'535)
      raise(ErrorKind::argument, {port_source, " is ", *port, ", but must be from 1 to 65535"});
    if (host.empty() && one_machine == false)
      raise(ErrorKind::argument, {"this job spans machines, so it needs MASTER_ADDR"});

    master = {std::string{host.empty() ? "127.0.0.1" : host}, *port};
    // Under torchrun, only the first machine need call itself localhost.
    if (!master.is_loopback() || (agent_hosts && one_machine)) return;
    kept_to_loopback = one_machine == false;
    one_machine = true;
  }

  [[gnu::cold]] void meet_locally(const Options& options) {
    // Ranks that state a place of their own are threads of this process, unless it is their launcher's job.
    const LauncherVariables* launcher = detect_launcher();
    const bool launched = launcher != nullptr && env_string(launcher->size) == text({size});
    const std::string id = launched ? launch_id() : options.rank ? text({"threads-", ::getpid()}) : "";
    if (id.empty() || one_machine == false) {
      raise(ErrorKind::argument,
            {"the ", size, " ranks of this job do not know where to meet: set MASTER_ADDR to rank 0's ",
             "machine and MASTER_PORT to a free port on it"});
    }
    master = {text({"tutti-", ::geteuid(), "-", std::hash<std::string_view>{}(id)}), 0, true};
    one_machine = true;
  }
};

}  // namespace tutti::detail
