#pragma once

#include <cstdlib>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <tutti/bootstrap/launcher_variables.hpp>
#include <tutti/os/initial_environment.hpp>

// Launchers nest, and each passes the variables of the outer ones on. The innermost gives a process its
// place. It is the one whose variables were set last, which shows in the nearest ancestor that began with one
// launcher's variables and without the other's. Where no ancestor tells, the order of `known_launchers`
// decides, and the rendezvous finds any rank that is then taken twice. A world of one has no rendezvous, so
// inside a launcher of several ranks the user must ask for it, through `spawn` or tutti-run, which then list
// the launchers around them in TUTTI_ALONE_IN.
namespace tutti::detail {

/// The launchers whose variables this process has, in the order of `known_launchers`.
[[gnu::cold]] inline std::vector<Launcher> launchers_in_environment() {
  std::vector<Launcher> found;
  for (const LauncherVariables& variables : known_launchers) {
    const auto rank = env_string(variables.rank);
    // A batch script is Slurm's rank 0 too, but only a step has a size.
    const bool is_set =
        variables.is_slurm() ? env_string(variables.size) || rank.value_or("0") != "0" : rank.has_value();
    if (is_set && !(std::string_view{variables.rank} == "PMIX_RANK" && is_mpi_singleton()))
      found.push_back({&variables});
  }
  // A launcher may also set part of another's variables, as `srun --mpi=pmi2` does.
  for (auto part = found.begin(); part != found.end();) {
    const bool is_partial = !part->size || !env_string(part->variables->local_rank);
    bool repeats = false;
    for (const Launcher& whole : found) {
      repeats = repeats ||
                (&whole != &*part && !whole.variables->is_plain() && whole.size && whole.rank == part->rank &&
                 part->size.value_or(*whole.size) == whole.size && part->local_size <= whole.size);
    }
    part = is_partial && repeats && !part->variables->is_plain() ? found.erase(part) : part + 1;
  }
  return found;
}

/// The value of TUTTI_ALONE_IN for a world of one that this process starts.
[[gnu::cold]] inline std::string list_outer_launchers() {
  std::string list;
  for (const Launcher& outer : launchers_in_environment()) append(list, {"[", outer.describe(), "]"});
  return list;
}

/// Whether a world of one is meant, though `outer` may have started several ranks.
[[gnu::cold]] inline bool may_run_alone_in(const Launcher& outer) {
  // `srun --pty` gives its terminal to the first task, and the others' shells end at once.
  if (outer.variables->is_slurm() && outer.rank == 0 && env_string("SLURM_PTY_PORT")) return true;
  const std::string_view list = env_string("TUTTI_ALONE_IN").value_or("");
  return list.find(text({"[", outer.describe(), "]"})) != std::string_view::npos;
}

/// The one of two launchers that runs inside the other. Null if no ancestor tells.
[[gnu::cold]] inline const Launcher* inner_of(const Launcher& first, const Launcher& second) {
  const auto has = [](const InitialEnvironment& ancestor, const LauncherVariables& variables) {
    for (const char* name : {variables.rank, variables.local_rank, variables.local_size, variables.job,
                             variables.step, variables.tells_size() ? variables.size : ""}) {
      const char* value = std::getenv(name);
      if (value != nullptr && ancestor.find(name) != value) return false;
    }
    return true;
  };
  for (InitialEnvironment ancestor; !ancestor.empty(); ancestor = ancestor.of_parent()) {
    const bool has_first = has(ancestor, *first.variables);
    if (has_first != has(ancestor, *second.variables)) return has_first ? &second : &first;
    if (!has_first) break;
  }
  return nullptr;
}

/// Which launcher gives this process its place.
class LauncherChoice {
 public:
  [[gnu::cold]] LauncherChoice() {
    for (const Launcher& other : launchers_in_environment()) {
      if (!launcher) {
        launcher = other;
      } else if (conflict.empty()) {
        if (!wrapped && launcher->is_by_hand() && other.size > 1 && other.size == launcher->size)
          wrapped = other;
        weigh(*launcher, other);
      }
    }
    if (!launcher && env_string("WORLD_SIZE")) launcher = Launcher{&known_launchers[0]};
  }

  /// As `Launcher::job_id`. There must be a `launcher`.
  [[nodiscard]] std::string job_id() const {
    return (wrapped && !env_string("TUTTI_JOB_ID") ? wrapped : launcher).value().job_id();
  }

  std::optional<Launcher> launcher;
  /// A launcher of as many ranks as RANK by hand has, as when a script sets that from the launcher's rank.
  std::optional<Launcher> wrapped;
  /// If not empty, why the variables give no place.
  std::string conflict;
  /// If not empty, a line for the rendezvous's errors: `launcher` was taken without proof.
  std::string overruled;

 private:
  /// `first` comes before `other` in `known_launchers`.
  [[gnu::cold]] void weigh(Launcher first, const Launcher& other) {
    if (other.size == 1 || (first.variables->is_plain() && !(first.rank && first.size))) return;
    const Launcher* inner = inner_of(first, other);
    const bool agree = first.rank == other.rank && (other.size ? first.size == other.size : first.size > 1);
    if (agree && (inner != &other || first.is_by_hand())) return;
    const bool is_alone = first.size == 1;
    if (is_alone && inner != &other && may_run_alone_in(other)) return;
    // `mpirun -n 1` may start a daemon on every machine through the scheduler, and its rank on the first.
    const bool is_under_daemon = !first.variables->is_plain() && other.rank == 0;
    if (inner == &first && (!is_alone || is_under_daemon)) return;
    const std::string disagreement =
        text({first.describe(), " and ", other.describe(), " disagree; unset those that are left over",
              is_alone ? ", or run each process alone with tutti-run -n 1 --nnodes 1" : ""});
    if (inner != &other && !is_alone) {
      overruled = text({"\n  ", first.variables->rank, " gave this rank its place, but ", disagreement});
      return;
    }
    launcher = other;
    wrapped.reset();
    // RANK by hand says that this process has peers, which the inner launcher's ranks would go without.
    const bool loses_peers = first.is_by_hand() && !is_alone;
    if (inner != &other || loses_peers || !other.size) conflict = disagreement;
  }
};

/// The variables of the launcher that started this process, if any. In a conflict, the likelier one's.
[[gnu::cold]] inline const LauncherVariables* detect_launcher() {
  const LauncherChoice choice;
  return choice.launcher ? choice.launcher->variables : nullptr;
}

/// A pod's operator may describe the job only to a launcher, through torchrun's defaults. Says so if they
/// name several machines; empty otherwise.
[[gnu::cold]] inline std::string sign_of_several_machines() {
  const std::string_view machines = env_string("PET_NNODES").value_or("1");
  return machines == "1" || machines == "1:1" ? "" : text({"PET_NNODES is ", in_quotes(machines)});
}

/// What sets this launch apart from others on the machine; empty if no launcher tells.
[[gnu::cold]] inline std::string launch_id() {
  const LauncherChoice choice;
  std::string id = choice.launcher ? choice.launcher->launch_id() : "";
  for (const Launcher& outer : launchers_in_environment()) {
    if (id.empty()) id = outer.launch_id();
  }
  return id;
}

}  // namespace tutti::detail
