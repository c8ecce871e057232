#pragma once

#include <algorithm>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <tutti/bootstrap/job_config.hpp>
#include <tutti/bootstrap/launch_config.hpp>
#include "namespace.hpp"
#include "outer_launcher.hpp"

namespace tutti_run {

inline constexpr const char* usage = R"(usage: tutti-run -n RANKS [option...] PROGRAM [argument...]
       tutti-run --check [option...]

Runs PROGRAM as the ranks of one job, and returns the status of the rank that failed first.

  -n, --nproc-per-node N  the number of ranks on this machine; gpu or cpu for one on each; auto for
                          one on each GPU, or on each CPU if there is none
  --bind-to core|none     core: give each rank its own share of the cores that tutti-run may use,
                          with neighbouring ranks on one NUMA node (default none)
  --check                 say whether a job would run on this machine, and what to change if not
  --keep-going            let the other ranks run on when one fails
  --no-label              do not put "[rank] " before each line of output
  --grace SECONDS         the time from SIGTERM, or a forwarded signal, to SIGKILL (default 5)
  -h, --help              print this text

For a job on several machines, run it once on each:
  --nnodes N              the number of machines (default 1; required where another launcher has
                          started tutti-run on several, or several times with -n 1)
  --node-rank I           this machine's number, from 0 (default: the rank from a launcher that has
                          started N of tutti-run)
  --master-addr HOST      machine 0's name or address
  --master-port PORT      a free port on machine 0 (default 29500)

PET_NPROC_PER_NODE, PET_NNODES, PET_NODE_RANK, PET_MASTER_ADDR and PET_MASTER_PORT stand in for
options that are not given, as in torchrun.
)";

/// What tutti-run was asked to do.
class CommandLine {
 public:
  /// Takes the words after the launcher's own name. A wrong one is an ArgumentError.
  explicit CommandLine(std::span<const char* const> words) : rest_{words} {
    while (!help && !rest_.empty() && rest_.front()[0] == '-') {
      const std::string_view word = take_word();
      if (word == "--") break;
      read_option(word);
    }
    program.assign(rest_.begin(), rest_.end());
    if (help) return;
    read_variables();
    validate_and_fill_defaults();
  }

  /// What gets one rank each, where `-n` gave no number. `config.local_size` is then 0.
  enum class Per { nothing, gpu, cpu, either };

  /// Sets the number of ranks on this machine.
  void set_local_size(int ranks) {
    config.local_size = ranks;
    if (const int size = config.machines * ranks; size > max_world_size)
      raise(ErrorKind::argument, {"that makes ", size, " ranks, but a job has at most ", max_world_size});
    if (ranks != 1 || siblings_.empty()) return;
    raise(ErrorKind::argument,
          {"tutti-run is one of several processes (", siblings_, "), and each would start a world of one: ",
           "leave tutti-run out for one job, or give --nnodes 1 for separate ones"});
  }

  LaunchConfig config{.local_size = 0, .machines = 0, .machine = -1};
  Per per = Per::nothing;
  std::vector<std::string> program;
  std::chrono::seconds grace{5};
  bool binds = false;
  bool keep_going = false;
  bool labels = true;
  bool check = false;
  bool help = false;

 private:
  std::string_view take_word() {
    const std::string_view word = rest_.front();
    rest_ = rest_.subspan(1);
    return word;
  }

  void read_option(std::string_view word) {
    if (word.starts_with("-n") && word.find_first_of("0123456789") == 2) {
      read_ranks("-n", word.substr(2));
      return;
    }
    std::string name{word.substr(0, word.find('='))};
    std::ranges::replace(name, '_', '-');  // torchrun takes both spellings
    const bool has_value = name.size() < word.size();
    const auto flag = [&] {
      if (has_value) raise(ErrorKind::argument, {name, " takes no value"});
      return true;
    };
    const auto value = [&] {
      const std::string_view given = has_value       ? word.substr(name.size() + 1)
                                     : rest_.empty() ? ""
                                                     : take_word();
      if (given.empty()) raise(ErrorKind::argument, {name, " needs a value"});
      return given;
    };

    if (name == "-n" || name == "-np" || name == "--nproc-per-node") {
      read_ranks(name, value());
    } else if (name == "--nnodes") {
      read_machines("--nnodes", value());
      has_nnodes_ = true;
    } else if (name == "--node-rank") {
      config.machine = parse_int_setting(name, value(), 0);
    } else if (name == "--master-addr") {
      config.address = value();
    } else if (name == "--master-port") {
      config.port = parse_int_setting(name, value(), 1, 65'535);
    } else if (name == "--grace") {
      grace = std::chrono::seconds{parse_int_setting(name, value(), 0)};
    } else if (name == "--bind-to") {
      read_binding(value());
    } else if (name == "--keep-going") {
      keep_going = flag();
    } else if (name == "--no-label") {
      labels = !flag();
    } else if (name == "--check") {
      check = flag();
    } else if (name == "-h" || name == "--help") {
      help = flag();
    } else {
      raise(ErrorKind::argument, {"there is no option ", in_quotes(word)});
    }
  }

  void read_ranks(std::string_view name, std::string_view value) {
    per = value == "gpu"    ? Per::gpu
          : value == "cpu"  ? Per::cpu
          : value == "auto" ? Per::either
                            : Per::nothing;
    const int ranks = parse_int(value).value_or(0);
    if (per == Per::nothing && (ranks < 1 || ranks > max_local_ranks)) {
      raise(ErrorKind::argument, {name, " is ", in_quotes(value), ", but must be a whole number from 1 to ",
                                  max_local_ranks, ", or gpu, cpu or auto"});
    }
    config.local_size = ranks;
  }

  void read_binding(std::string_view value) {
    binds = value == "core";
    if (!binds && value != "none")
      raise(ErrorKind::argument, {"--bind-to is ", in_quotes(value), ", but must be core or none"});
  }

  /// torchrun also takes the least and the most, as in 2:4.
  void read_machines(const char* name, std::string_view value) {
    const std::size_t colon = value.find(':');
    config.machines = parse_int_setting(machines_source_ = name, value.substr(0, colon), 1, max_world_size);
    if (colon != std::string_view::npos && value.substr(colon + 1) != value.substr(0, colon))
      raise(ErrorKind::argument,
            {name, " is ", in_quotes(value), ", but must be one number; for a range, use torchrun"});
  }

  /// Kubeflow, for one, describes a job in these. Those that place a machine among several mean nothing to a
  /// job of one.
  void read_variables() {
    if (config.local_size == 0 && per == Per::nothing) {
      if (const auto ranks = env_nonempty("PET_NPROC_PER_NODE")) read_ranks("PET_NPROC_PER_NODE", *ranks);
    }
    if (config.machines == 1) return;
    if (config.machines == 0) {
      if (const auto machines = env_nonempty("PET_NNODES")) read_machines("PET_NNODES", *machines);
    }
    if (config.machine < 0 && env_string("PET_NODE_RANK"))
      config.machine = env_int(machine_source_ = "PET_NODE_RANK", 0).value_or(0);
    if (config.machines <= 1) return;
    if (config.address.empty()) config.address = env_nonempty("PET_MASTER_ADDR").value_or("");
    if (config.port == 0) config.port = env_int("PET_MASTER_PORT", 1, 65'535).value_or(0);
  }

  void fit_into_outer_launcher() {
    const std::optional<Launcher> outer = outer_launcher();
    if (outer && config.machines > 1 && config.machine < 0 && outer->size == config.machines)
      config.machine = outer->rank.value_or(-1);
    if (const std::string evidence = outer ? evidence_of_machines(*outer) : "";
        config.machines == 0 && !check && !evidence.empty()) {
      raise(ErrorKind::argument,
            {"tutti-run is started on several machines (", evidence, "): give --nnodes and ",
             "--master-addr for one job, or --nnodes 1 for a separate job on each"});
    }
    if (!has_nnodes_ && config.machines <= 1 && !check) siblings_ = evidence_of_siblings();
    config.machines = std::max(config.machines, 1);
  }

  void validate_and_fill_defaults() {
    if (check && !program.empty())
      raise(ErrorKind::argument, {"--check runs no program, but was given ", in_quotes(program.front())});
    if (!check && program.empty()) raise(ErrorKind::argument, {"name a program to run"});
    if (!check && config.local_size == 0 && per == Per::nothing)
      raise(ErrorKind::argument,
            {"say how many ranks to start, with -n before the program ", in_quotes(program.front())});
    fit_into_outer_launcher();
    if (config.machines > 1 && (config.address.empty() || config.machine < 0))
      raise(ErrorKind::argument,
            {machines_source_, " ", config.machines, " needs --master-addr and --node-rank"});
    config.machine = std::max(config.machine, 0);
    if (config.machine >= config.machines) {
      raise(ErrorKind::argument, {machine_source_, " is ", config.machine, ", but ", machines_source_, " is ",
                                  config.machines, ", so it must be from 0 to ", config.machines - 1});
    }
    set_local_size(config.local_size);
    if (config.port != 0 && config.address.empty()) config.address = "127.0.0.1";
    if (config.port == 0) config.port = 29'500;
  }

  std::span<const char* const> rest_;
  const char* machines_source_ = "--nnodes";
  const char* machine_source_ = "--node-rank";
  bool has_nnodes_ = false;
  std::string siblings_;  // what speaks against a world of one
};

}  // namespace tutti_run
