// Which place a process gets from launchers that nest or disagree, and how many ranks its CPUs can take.
#include <filesystem>
#include <fstream>

#include <tutti/backend/shm/cpu_set.hpp>
#include <tutti/bootstrap/job_config.hpp>

#include "process.hpp"

using namespace support;
using tutti::detail::text;

namespace {

/// A launcher that gives `command` these variables. It stays as the parent of what it starts.
std::string launched(const std::string& settings, const std::string& command) {
  std::string quoted;
  for (const char letter : text({settings, " ", command, "; exit"}))
    quoted += letter == '\'' ? "'\\''" : std::string{letter};
  return "sh -c '" + quoted + "'";
}

/// All that a command prints, which begins with only these variables and the tests' own.
std::string output_of(const std::string& settings, const std::string& command) {
  Process job{text({R"(exec env -i PATH="$PATH" LD_LIBRARY_PATH="$LD_LIBRARY_PATH" SELF="$SELF" )",
                    R"(TUTTI_RUN="$TUTTI_RUN" TUTTI_TOKEN=ours )", settings, " ", launched("", command)})};
  job.status();
  return job.out() + job.err();
}

const std::string show_place = "\"$SELF\" 'a place'";
const std::string run_here = "\"$TUTTI_RUN\" ";
const std::string pod = "RANK=0 WORLD_SIZE=1";
const std::string open_mpi =
    "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=3 "
    "PMIX_RANK=1 PMIX_NAMESPACE=77";
const std::string mpich = "PMI_RANK=2 PMI_SIZE=4 MPI_LOCALRANKID=2 MPI_LOCALNRANKS=4 MASTER_PORT=7";
const std::string slurm_step =
    "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_LOCALID=0 SLURM_STEP_NUM_NODES=2 SLURM_JOB_ID=100 "
    "SLURM_STEP_ID=4";

}  // namespace

// The program that the tests below launch.
TEST_CASE("a place", "[.]") {
  try {
    const tutti::detail::JobConfig job{{}};
    std::printf("<%d of %d in %s>%s\n", job.rank, job.size, job.job_id.name.c_str(), job.overruled.c_str());
  } catch (const tutti::ArgumentError& error) {
    std::puts(error.what());
  }
}

TEST_CASE("the innermost launcher gives a rank its place", "[launch]") {
  const std::string under_open_mpi = launched(open_mpi, show_place);
  check_mentions(output_of(pod, under_open_mpi), {"<1 of 3 in PMIX_NAMESPACE=77>\n"});
  check_mentions(output_of(slurm_step, under_open_mpi), {"<1 of 3 in PMIX_NAMESPACE=77>\n"});
  check_mentions(output_of(mpich, under_open_mpi), {"<1 of 3 "});
  check_mentions(output_of(open_mpi, launched(mpich, show_place)), {"<2 of 4 "});
  check_mentions(output_of("", run_here + "-n 1 " + under_open_mpi), {"[0] <1 of 3 "});
  check_mentions(output_of("", run_here + "-n 3 " + under_open_mpi), {"[1] <1 of 3 in PMIX_NAMESPACE=77>"});
  check_mentions(output_of(open_mpi, run_here + "-n 2 " + show_place),
                 {"<0 of 2 in TUTTI_JOB_ID=", "<1 of 2 "});
  check_mentions(output_of(slurm_step, "RANK=3 WORLD_SIZE=4 MASTER_PORT=7 " + show_place),
                 {"<3 of 4 in SLURM_JOB_ID=100>\n"});
  // A launcher of one rank takes no peers away.
  check_mentions(output_of("RANK=1 WORLD_SIZE=2 MASTER_PORT=7",
                           launched("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1 PMIX_RANK=0", show_place)),
                 {"<1 of 2 "});
}

TEST_CASE("launchers that disagree are named, and never give worlds of one", "[launch]") {
  const char* both = "RANK=0 WORLD_SIZE=1 and OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=3 disagree";
  check_mentions(output_of(pod + " " + open_mpi, show_place), {"ArgumentError", both});
  check_mentions(output_of(open_mpi, pod + " " + show_place), {"ArgumentError", both});
  check_mentions(output_of(pod + " " + slurm_step, show_place), {"ArgumentError", pod, "SLURM_PROCID=1"});
  check_mentions(output_of("RANK=0 WORLD_SIZE=2", launched(open_mpi, show_place)),
                 {"ArgumentError", "RANK=0 WORLD_SIZE=2 and OMPI_COMM_WORLD_RANK=1"});
  check_mentions(output_of(pod, launched("PMI_ID=0 MPI_LOCALNRANKS=2", show_place)),
                 {"ArgumentError", "RANK=0 WORLD_SIZE=1 and PMI_ID=0 disagree"});
  // Only the rendezvous can tell whether each process has a rank of its own.
  check_mentions(output_of("RANK=0 WORLD_SIZE=2 MASTER_ADDR=localhost:7 " + slurm_step, show_place),
                 {"<0 of 2 ", "RANK=0 WORLD_SIZE=2 and SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 disagree"});
}

TEST_CASE("a script that sets RANK from its launcher's keeps that launcher's job and machines", "[launch]") {
  const std::string script = "RANK=1 WORLD_SIZE=3 " + show_place;
  check_mentions(output_of(open_mpi, script), {"<1 of 3 in PMIX_NAMESPACE=77>"});
  check_mentions(output_of(open_mpi, "TUTTI_JOB_ID=own " + script), {"<1 of 3 in TUTTI_JOB_ID=own>"});
  check_mentions(output_of(slurm_step, "RANK=1 WORLD_SIZE=2 " + show_place), {"set MASTER_ADDR"});
}

TEST_CASE("a world of one inside a launcher of several ranks must be asked for", "[launch]") {
  const std::string alone = run_here + "-n 1 --nnodes 1 ";
  const std::string one_rank = run_here + "-n 1 " + show_place;
  for (const std::string& outer : {open_mpi, "PET_NNODES=1 " + open_mpi, "RANK=9 " + open_mpi}) {
    check_mentions(output_of(outer, one_rank),
                   {"OMPI_COMM_WORLD_SIZE=3", "each would start a world of one", "--nnodes 1"});
  }
  check_mentions(output_of(pod, launched(open_mpi, alone + show_place)), {"<0 of 1 "});
  check_mentions(output_of(pod, one_rank), {"<0 of 1 "});
  // In a container the ancestors do not show, as if all variables had been set at once.
  const std::string torchrun = pod + " LOCAL_RANK=0 LOCAL_WORLD_SIZE=1";
  const std::string asked = " TUTTI_ALONE_IN='[OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=3]' ";
  check_mentions(output_of(open_mpi + asked + torchrun, show_place), {"<0 of 1 "});
  check_mentions(output_of(open_mpi, alone + launched(mpich, show_place)), {"<2 of 4 "});

  const std::string first_task = slurm_step + " SLURM_PROCID=0 SLURM_STEP_NUM_NODES=1";
  const std::string under_torchrun = launched(torchrun, show_place);
  check_mentions(output_of(first_task, under_torchrun), {"ArgumentError", pod, "SLURM_STEP_NUM_TASKS=2"});
  for (const std::string& command : {under_torchrun, one_rank})
    check_mentions(output_of(first_task + " SLURM_PTY_PORT=7", command), {"<0 of 1 "});
  const std::string under_mpirun = launched("OMPI_COMM_WORLD_RANK=0 OMPI_COMM_WORLD_SIZE=1", show_place);
  check_mentions(output_of(first_task, under_mpirun), {"<0 of 1 "});
  check_mentions(output_of(slurm_step, under_mpirun), {"ArgumentError", "SIZE=1 and SLURM_PROCID=1"});
}

TEST_CASE("every launcher's rank gives its world, or an error that names it", "[launch]") {
  const std::pair<std::string, const char*> cases[] = {
      {"MV2_COMM_WORLD_RANK=1 MV2_COMM_WORLD_SIZE=2 PMI_ID=1", "<1 of 2 "},
      {"PALS_RANKID=1 PALS_LOCAL_RANKID=0 PMI_RANK=1 PMI_SIZE=2 PALS_APID=a", "<1 of 2 in PALS_APID=a>"},
      {"FLUX_TASK_RANK=1 FLUX_JOB_SIZE=2 FLUX_JOB_ID=f", "<1 of 2 in FLUX_JOB_ID=f>"},
      {"JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=2 PMIX_RANK=1", "<1 of 2 "},
      {"PMIX_RANK=1 PMIX_NAMESPACE=n " + slurm_step, "<1 of 2 in SLURM_JOB_ID=100 SLURM_STEP_ID=4>"},
      {"PMI_ID=1 MPI_LOCALNRANKS=2 WORLD_SIZE=2", "<1 of 2 "},
      {"PMIX_RANK=0 OMPI_MCA_ess=singleton", "<0 of 1 "},
      {"PET_NNODES=1", "<0 of 1 "},
      {"PMI_ID=0 MPI_LOCALNRANKS=2", "PMI_ID is set, but WORLD_SIZE is not"},
      {"PMI_ID=0 MPI_LOCALNRANKS=2 WORLD_SIZE=1", "MPI_LOCALNRANKS is 2, but WORLD_SIZE is 1"},
      {"PMIX_RANK=0", "PMIX_RANK is set, but WORLD_SIZE is not"},
      {"PALS_RANKID=0", "PALS_RANKID is set, but PMI_SIZE is not"},
      {"SLURM_PROCID=1", "SLURM_PROCID is set, but SLURM_STEP_NUM_TASKS is not"},
      {"PET_NNODES=2", "PET_NNODES is \"2\", but RANK is not set"}};
  for (const auto& [settings, outcome] : cases)
    check_mentions(output_of(settings + " MASTER_ADDR=localhost:7", show_place), {outcome});
}

TEST_CASE("tutti-run on several machines makes one job, unless it is asked for separate ones", "[launch]") {
  const std::string show = " sh -c 'echo $RANK of $WORLD_SIZE at $MASTER_ADDR:$MASTER_PORT.$PET_NNODES'";
  const auto check_gives = [&](const std::string& settings, const char* options,
                               std::initializer_list<std::string_view> parts) {
    check_mentions(output_of(settings, run_here + options + show), parts);
  };
  const std::string kubeflow =
      "PET_NNODES=2 PET_NODE_RANK=1 PET_NPROC_PER_NODE=3 PET_MASTER_ADDR=::1 PET_MASTER_PORT=7 RANK=1 "
      "WORLD_SIZE=2";
  check_gives(kubeflow, "-n 2", {"2 of 4 at ::1:7.\n", "3 of 4 "});
  check_gives(kubeflow, "", {"3 of 6 ", "5 of 6 "});
  check_gives(kubeflow, "-n 1 --node-rank 0 --master-port 8", {"0 of 2 at ::1:8.\n"});
  check_gives(kubeflow, "-n 2 --nnodes 1", {"0 of 2 at :.\n"});
  check_gives("PET_NNODES=1:2", "-n 1", {"PET_NNODES is \"1:2\", but must be one number"});
  check_gives("PET_NODE_RANK=1", "-n 1", {"PET_NODE_RANK is 1, but --nnodes is 1"});

  check_gives(slurm_step, "-n 2", {"SLURM_STEP_NUM_NODES=2", "give --nnodes", "--nnodes 1"});
  check_gives(pod + " " + slurm_step, "-n 2", {"SLURM_STEP_NUM_NODES=2"});
  check_gives(open_mpi + " OMPI_COMM_WORLD_LOCAL_SIZE=1", "-n 2",
              {"OMPI_COMM_WORLD_LOCAL_SIZE=1", "--nnodes"});
  check_gives("RANK=1 WORLD_SIZE=2 MASTER_ADDR=pod-0", "-n 2",
              {"WORLD_SIZE=2 MASTER_ADDR=pod-0", "--nnodes"});
  check_gives(slurm_step, "-n 2 --nnodes 1", {"1 of 2 at :."});
  check_gives(slurm_step, "-n 2 --nnodes 2 --master-addr ::1", {"2 of 4 at ::1:29500."});
  check_gives(slurm_step + " SLURM_STEP_NUM_NODES=1", "-n 2", {"1 of 2 at :."});
  check_mentions(output_of(slurm_step, run_here + "-n 1 --nnodes 2 --master-addr ::1 " + show_place),
                 {"<1 of 2 in SLURM_JOB_ID=100>"});
}

TEST_CASE("a process has the least CPU quota of its cgroup and those above it", "[launch]") {
  std::string top = P_tmpdir "/cgroups-XXXXXX";
  REQUIRE(::mkdtemp(top.data()) != nullptr);
  std::filesystem::create_directories(top + "/pod/container");
  const auto cpus = [&](const char* cgroups, const char* root, const char* type) {
    const std::string mounts = text({"1 0 0:1 / /none rw - cgroup cgroup rw,cpuset\n", "2 0 0:2 ", root, " ",
                                     top, " rw shared:5 - ", type, "\n"});
    const auto quota = tutti::detail::find_cpu_quota(cgroups, mounts);
    return quota ? quota->cpus : 0;
  };
  const char* version_2 = "cgroup2 cgroup2 rw";
  std::ofstream{top + "/pod/container/cpu.max"} << "max 100000\n";
  CHECK(cpus("0::/pod/container\n", "/", version_2) == 0);
  std::ofstream{top + "/pod/cpu.max"} << "350000 100000\n";
  CHECK(cpus("0::/pod/container\n", "/", version_2) == 3);
  CHECK(cpus("0::/\n", "/", version_2) == 0);
  std::ofstream{top + "/pod/container/cpu.max"} << "20000 100000\n";
  CHECK(cpus("0::/pod/container\n", "/", version_2) == 1);

  // Without a cgroup namespace, a container has its own cgroup at the top of the mount.
  const char* version_1 = "cgroup cgroup rw,cpu,cpuacct";
  const char* hybrid = "3:cpuset:/\n2:cpu,cpuacct:/docker/a\n0::/pod\n";
  std::ofstream{top + "/cpu.cfs_period_us"} << "50000\n";
  std::ofstream{top + "/cpu.cfs_quota_us"} << "-1\n";
  CHECK(cpus(hybrid, "/docker/a", version_1) == 0);
  std::ofstream{top + "/cpu.cfs_quota_us"} << "200000\n";
  CHECK(cpus(hybrid, "/docker/a", version_1) == 4);
  CHECK(cpus(hybrid, "/docker/b", version_1) == 0);
  std::filesystem::remove_all(top);

  const Shared<tutti::detail::shm::SharedCpuSet> set;
  for (const std::uint64_t cgroup : {1U, 1U, 1U, 2U}) set->add_quota({{.cpus = 2, .cgroup = cgroup}});
  CHECK(!set->is_quota_below(4));
  CHECK(set->is_quota_below(5));
}
