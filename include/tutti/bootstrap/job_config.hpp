#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include <tutti/bootstrap/launcher_choice.hpp>
#include <tutti/bootstrap/options.hpp>
#include <tutti/bootstrap/table_exchange.hpp>
#include <tutti/bootstrap/timeout.hpp>
#include <tutti/core/comm_info.hpp>
#include <tutti/os/environment.hpp>
#include <tutti/os/socket.hpp>

namespace tutti::detail {

inline constexpr int max_world_size = 100'000;

/// The launcher's or the scheduler's name for a job.
struct JobId {
  std::string name{};  ///< empty if there is none
  /// Whether all ranks of the job have it. A scheduler's is missing in those that were started over ssh.
  bool is_on_all_ranks = false;

  [[nodiscard]] bool excludes(const JobId& other) const {
    return name != other.name &&
           (is_on_all_ranks || other.is_on_all_ranks || (!name.empty() && !other.name.empty()));
  }
};

/// This rank's number, the size of its job, and the address of the rendezvous.
struct JobConfig {
  /// Whether all ranks are threads of this process. process_ranks.hpp decides a `maybe`.
  enum class Threads { no, maybe, yes };

  int rank = 0;
  int size = 1;
  // The option or variable that each value came from, for messages.
  const char* rank_source = "Options::rank";
  const char* size_source = "Options::size";
  const char* address_source = "Options::address";
  const char* port_source = "Options::port";
  JobId job_id{};
  /// A last line for the rendezvous's errors, if another launcher's variables disagree with those taken.
  std::string overruled{};
  std::optional<int> local_rank{};
  /// Known only if the launcher says, or the address is a loopback one.
  std::optional<bool> one_machine{};
  /// Whether the launcher named several machines, but the address is a loopback one.
  bool kept_to_loopback = false;
  Endpoint master{};
  /// If not null, the ranks meet through this and not at `master`.
  TableExchange* exchange = nullptr;
  Threads threads = Threads::no;
  /// Whether a launcher has started other processes beside this one.
  bool has_sibling_processes = false;
  /// Whether it has started `size` of them, and given this one another rank.
  bool has_rank_of_sibling = false;
  std::string token{};  ///< `Options::token`; job_key.hpp has the other sources of a key
  /// Whether torchrun's agent, and not rank 0, hosts the store.
  bool uses_agent_store = false;
  Milliseconds timeout{};
  std::string name{};

  /// What `options` do not give comes from the environment. An ArgumentError names a wrong value's source.
  [[gnu::cold]] explicit JobConfig(const Options& options, const Site& site = Site::current(),
                                   TableExchange* through = nullptr)
      : exchange{through}, token{options.token}, timeout{timeout_of(options)}, name{name_of(options)} {
    try {
      read_rank_and_size(options);
      if (size == 1) one_machine = true;
      if (size == 1 || exchange != nullptr) return;
      if (options.rank && options.address.empty() && !options.port) threads = Threads::maybe;
      read_address(options);
    } catch (const ArgumentError& error) {
      refuse("init", site, {reason_of(error)});
    }
  }

  /// One rank of a world in this process, of which no launcher knows.
  JobConfig(int own_rank, int ranks, const Options& options, TableExchange& through)
      : rank{own_rank},
        size{ranks},
        size_source{"the number of ranks"},
        one_machine{true},
        exchange{&through},
        threads{Threads::yes},
        timeout{timeout_of(options)},
        name{name_of(options)} {}

  /// Moves the rendezvous to a socket and a key that only the threads of this process have.
  [[gnu::cold]] void meet_in_process(std::uint64_t process, std::string_view secret) {
    master = {text({"tutti-threads-", process, "-", std::hash<std::string_view>{}(name)}), 0, true};
    token = secret;
    one_machine = true;
    kept_to_loopback = uses_agent_store = false;
  }

 private:
  [[gnu::cold]] static std::string name_of(const Options& options) {
    return options.name.empty() ? "world" : options.name;
  }

  [[gnu::cold]] void read_rank_and_size(const Options& options) {
    rank = options.rank.value_or(0);
    size = options.size.value_or(1);
    const bool stated = options.size && (options.rank || size == 1);
    const LauncherChoice choice;
    has_sibling_processes = choice.launcher && choice.launcher->size > 1;
    if (!stated && choice.launcher) {
      if (!choice.conflict.empty()) raise(ErrorKind::argument, {choice.conflict});
      overruled = choice.overruled;
      read_launcher(*choice.launcher->variables, options);
      if (choice.wrapped && choice.wrapped->spans_machines()) one_machine = false;
    } else if (!stated && size > 1) {
      raise(ErrorKind::argument, {"Options::size is ", size, ", but neither Options::rank nor RANK is set"});
    } else if (!stated) {
      expect_one_machine();
    }
    if (choice.launcher && size > 1 && choice.launcher->rank == rank &&
        choice.launcher->size.value_or(size) == size) {
      job_id.name = choice.job_id();
      job_id.is_on_all_ranks = !job_id.name.empty() && !options.rank;
      if (job_id.name.empty()) job_id.name = settings_of({"SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID"});
    }
    has_rank_of_sibling = choice.launcher && choice.launcher->size == size && choice.launcher->rank != rank;
    if (size < 1 || size > max_world_size) {
      raise(ErrorKind::argument, {size_source, " is ", size, ", but must be from 1 to ", max_world_size});
    }
    if (rank < 0 || rank >= size) {
      raise(ErrorKind::argument, {rank_source, " is ", rank, ", but ", size_source, " is ", size,
                                  ", so it must be from 0 to ", size - 1});
    }
  }

  [[gnu::cold]] void read_launcher(const LauncherVariables& launcher, const Options& options) {
    if (!options.size) size = required(size_source = launcher.size, 1, launcher.rank);
    if (!options.rank && (size > 1 || env_string(launcher.rank)))
      rank = required(rank_source = launcher.rank, 0, size_source);
    if (!options.rank) local_rank = env_int(launcher.local_rank, 0);
    if (*launcher.machines != '\0') {
      one_machine = env_int(launcher.machines, 1).value_or(1) == 1;
    } else if (const auto local_size = env_int(launcher.local_size, 1)) {
      one_machine = *local_size >= size;
      if (!launcher.tells_size() && !options.size && *local_size > size)
        raise(ErrorKind::argument, {launcher.local_size, " is ", *local_size, ", but WORLD_SIZE is ", size});
    }
  }

  [[gnu::cold]] static void expect_one_machine() {
    const std::string sign = sign_of_several_machines();
    if (sign.empty()) return;
    raise(ErrorKind::argument,
          {sign, ", but RANK is not set: start this ",
           "program with tutti-run or torchrun, or set Options::size to 1 to run alone"});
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
      uses_agent_store = env_flag("TORCHELASTIC_USE_AGENT_STORE");
    }
    if (host.empty() && !port) return choose_unix_socket(options);
    if (!port)
      raise(ErrorKind::argument,
            {address_source, " ", in_quotes(host), " comes without a port: set MASTER_PORT"});
    if (*port < 1 || *port > 65'535)
      raise(ErrorKind::argument, {port_source, " is ", *port, ", but must be from 1 to 65535"});
    if (host.empty() && one_machine == false)
      raise(ErrorKind::argument, {"this job spans machines, so it needs MASTER_ADDR"});

    master = {std::string{host.empty() ? "127.0.0.1" : host}, *port};
    // Under torchrun, the first machine of several may be given as localhost.
    if (!master.is_loopback() || (uses_agent_store && one_machine)) return;
    kept_to_loopback = one_machine == false;
    one_machine = true;
  }

  [[gnu::cold]] void choose_unix_socket(const Options& options) {
    // Ranks given by Options::rank are threads of this process, unless a launcher started a job of this size.
    const LauncherVariables* launcher = detect_launcher();
    const bool launched = launcher != nullptr && env_string(launcher->size) == text({size});
    if (!launched && options.rank) threads = Threads::yes;
    const std::string id = launched ? launch_id() : "";
    if ((id.empty() && threads != Threads::yes) || one_machine == false) {
      raise(ErrorKind::argument,
            {"the ", size, " ranks of this job do not know where to meet: set MASTER_ADDR to rank 0's ",
             "machine and MASTER_PORT to a free port on it"});
    }
    master = {text({"tutti-", ::geteuid(), "-", std::hash<std::string_view>{}(id)}), 0, true};
    one_machine = true;
  }
};

[[noreturn, gnu::cold]] inline void fail_rendezvous(const JobConfig& job, const Site& site, ErrorKind kind,
                                                    TextParts reason) {
  raise(kind, {text(reason), job.overruled, "\n  in init at ", file_of(site), ":", site.line(), ", on rank ",
               job.rank});
}

}  // namespace tutti::detail
