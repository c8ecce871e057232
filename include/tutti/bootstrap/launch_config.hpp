#pragma once

#include <cstdlib>
#include <string>

#include <tutti/bootstrap/launcher_choice.hpp>
#include <tutti/core/text.hpp>
#include <tutti/os/random.hpp>

namespace tutti::detail {

inline constexpr int max_local_ranks = 1024;

/// What a launcher tells the ranks that it starts on one machine. Each rank reads it back as a JobConfig.
struct LaunchConfig {
  int local_size = 1;
  int machines = 1;
  int machine = 0;
  std::string address{};  ///< if empty, the rendezvous is at a Unix socket named after `id`
  int port = 0;
  std::string id = text({random_u64()});
  std::string token = text({random_u64(), random_u64()});

  [[nodiscard]] int rank_of(int local_rank) const { return machine * local_size + local_rank; }

  /// Sets this process's environment to that of one rank.
  void export_for(int local_rank) const {
    ::unsetenv("TUTTI_ALONE_IN");
    if (const std::string outer = machines * local_size == 1 ? list_outer_launchers() : ""; !outer.empty())
      set("TUTTI_ALONE_IN", outer);
    set("RANK", rank_of(local_rank));
    set("WORLD_SIZE", machines * local_size);
    set("LOCAL_RANK", local_rank);
    set("LOCAL_WORLD_SIZE", local_size);
    // Launchers on several machines cannot make up the same id or token.
    if (machines == 1) set("TUTTI_JOB_ID", id);
    if (machines == 1 && std::getenv("TUTTI_TOKEN") == nullptr) set("TUTTI_TOKEN", token);
    // These describe an outer job, or this one to its launcher.
    for (const char* name :
         {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_RUN_ID", "PET_NNODES",
          "PET_NODE_RANK", "PET_NPROC_PER_NODE", "PET_MASTER_ADDR", "PET_MASTER_PORT"})
      ::unsetenv(name);
    if (address.empty()) return;
    set("MASTER_ADDR", address);
    set("MASTER_PORT", port);
  }

 private:
  static void set(const char* name, TextPart value) { ::setenv(name, text({value}).c_str(), 1); }
};

}  // namespace tutti::detail
