// What a user types: variables, addresses and tutti-run's command line. Nothing is started or connected to.
#include <cstdint>
#include <cstdlib>
#include <string>
#include <string_view>
#include <vector>

#include <tutti/bootstrap/job_config.hpp>
#include "tutti-run/command_line.hpp"

using namespace tutti::detail;
using tutti_run::CommandLine;

namespace {

constexpr const char* variables[] = {"RANK",
                                     "WORLD_SIZE",
                                     "LOCAL_RANK",
                                     "LOCAL_WORLD_SIZE",
                                     "MASTER_ADDR",
                                     "MASTER_PORT",
                                     "TUTTI_TOKEN",
                                     "TUTTI_TIMEOUT",
                                     "TUTTI_JOB_ID",
                                     "OMPI_COMM_WORLD_RANK",
                                     "OMPI_COMM_WORLD_SIZE",
                                     "PMI_RANK",
                                     "PMI_SIZE",
                                     "PMI_ID",
                                     "MPI_LOCALNRANKS",
                                     "PMIX_RANK",
                                     "PALS_RANKID",
                                     "PET_NNODES",
                                     "PET_NODE_RANK",
                                     "PET_NPROC_PER_NODE",
                                     "PET_MASTER_ADDR",
                                     "PET_MASTER_PORT",
                                     "SLURM_PROCID",
                                     "SLURM_STEP_NUM_TASKS",
                                     "SLURM_STEP_NUM_NODES",
                                     "SLURM_STEP_ID",
                                     "TORCHELASTIC_USE_AGENT_STORE"};
constexpr const char* options[] = {
    "",         "-n",           "--nnodes=",  "--node_rank=", "--master-addr=",    "--master-port=",
    "--grace=", "--keep-going", "--no-label", "--check",      "--nproc-per-node=", "--"};

void require(bool holds) {
  if (!holds) std::abort();
}

/// Each word's first byte picks what comes before the rest of it.
std::vector<std::string> words_of(std::string_view bytes, std::span<const char* const> starts,
                                  const char* joint) {
  std::vector<std::string> words;
  while (!bytes.empty()) {
    const char* start = starts[static_cast<unsigned char>(bytes[0]) % starts.size()];
    const std::string_view rest = bytes.substr(1, bytes.find('\0', 1) - 1);
    words.push_back(text({start, joint, rest}));
    bytes.remove_prefix(std::min(rest.size() + 2, bytes.size()));
  }
  return words;
}

void read_command(const std::vector<std::string>& words) {
  std::vector<const char*> pointers;
  pointers.reserve(words.size());
  for (const std::string& word : words) pointers.push_back(word.c_str());
  try {
    const CommandLine command{pointers};
    const LaunchConfig& config = command.config;
    require(command.help ||
            (command.program.empty() == command.check && config.rank_of(0) >= 0 &&
             (config.local_size > 0 || command.check || command.per != CommandLine::Per::nothing) &&
             config.rank_of(config.local_size) <= max_world_size));
  } catch (const tutti::ArgumentError& error) {
    require(*reason_of(error) != '\0');
  }
}

void read_job(std::vector<std::string> settings, const char* address) {
  std::vector<char*> environment;
  environment.reserve(settings.size() + 1);
  for (std::string& setting : settings) environment.push_back(setting.data());
  environment.push_back(nullptr);
  char** const own = std::exchange(environ, environment.data());
  try {
    const JobConfig job{address == nullptr ? tutti::Options{}
                                           : tutti::Options{.rank = 0, .size = 2, .address = address}};
    require(0 <= job.rank && job.rank < job.size && job.size <= max_world_size && job.timeout.count() > 0);
    require(job.size == 1 || job.master.is_unix || (0 < job.master.port && job.master.port < 65'536));
  } catch (const tutti::ArgumentError& error) {
    require(*reason_of(error) != '\0');
  }
  read_command({"program"});
  environ = own;
}

}  // namespace

// NOLINTNEXTLINE(readability-identifier-naming)
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  if (size == 0) return 0;
  const std::string bytes{reinterpret_cast<const char*>(data) + 1, size - 1};
  switch (data[0] % 3) {
    case 0: read_job(words_of(bytes, variables, "="), nullptr); break;
    case 1: read_job({}, bytes.c_str()); break;
    default: read_command(words_of(bytes, options, ""));
  }
  return 0;
}
