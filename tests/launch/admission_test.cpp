// Who gets into a job: where keys come from, and what a stranger can read or do.
#include <fstream>

#include <tutti/bootstrap/rank_processes.hpp>

#include "by_hand.hpp"

using namespace support;
using namespace std::chrono_literals;
using namespace tutti::detail;
using tutti::ArgumentError;
namespace fs = std::filesystem;

namespace {

/// The settings of a user who has set nothing.
std::string as_user_of(const fs::path& home) {
  return text({"|TUTTI_TRUST_NETWORK=0|HOME=", home.native(), "|TMPDIR=", home.parent_path().native()});
}

std::string contents_of(const fs::path& file) {
  std::ostringstream contents;
  contents << std::ifstream{file}.rdbuf();
  return contents.str();
}

constexpr const char* line_to_type = "export TUTTI_TOKEN=$(openssl rand -hex 32)";

}  // namespace

TEST_CASE("with nothing set, a user's ranks get in and another user's do not", "[launch]") {
  const ScratchFolder homes;
  for (const char* user : {"ours", "theirs"}) fs::create_directory(homes.path / user);
  const ReservedPort port;
  const Shared<std::atomic<bool>> is_turned_away;
  on_bare_processes(5, [&](int number) {
    ::umask(0);
    if (number == 4) {
      set_environment(variables_for(3, 4, port) + as_user_of(homes.path / "theirs"));
      check_throws<ArgumentError>([] { start(); }, {"has another key", "theirs/.tutti-key", line_to_type});
      CHECK(connect_client(port.at, "").status() == StoreClient::Status::wrong_key);
      *is_turned_away = true;
      return;
    }
    set_environment(variables_for(number, 4, port) + as_user_of(homes.path / "ours"));
    if (number == 3) wait_until([&] { return is_turned_away->load(); });
    join(number, 4);
  });
  CHECK(std::distance(fs::directory_iterator{homes.path / "ours"}, {}) == 1);
  CHECK(fs::status(homes.path / "ours/.tutti-key").permissions() == fs::perms{0600});
  CHECK(fs::file_size(homes.path / "ours/.tutti-key") == 65);
}

TEST_CASE("a rank 0 whose ranks have another key gives the line to type", "[launch]") {
  const ReservedPort port;
  on_bare_processes(2, [&](int number) {
    set_environment(variables_for(number, 3, port) + "|TUTTI_TOKEN=ours");
    if (number == 1) check_throws<ArgumentError>([] { start({.token = "theirs"}); }, {"from Options::token"});
    const auto start_late = [&] { start({.timeout = number == 1 ? 300ms : 1h}); };
    if (number == 1) return check_throws<tutti::TimeoutError>(start_late);
    check_throws<tutti::TimeoutError>(start_late, {"another key was turned away", line_to_type});
  });
}

TEST_CASE("a key comes from the first source that there is", "[launch]") {
  const ScratchFolder scratch;
  const fs::path home = scratch.path / "home", file = home / ".tutti-key";
  on_bare_processes(1, [&](int) {
    const auto key_with = [&](const std::string& settings, const tutti::Options& options = {}) {
      set_environment(settings + as_user_of(home));
      if (settings.ends_with("TRUST=1")) ::setenv("TUTTI_TRUST_NETWORK", "1", 1);
      return JobKey::find(JobConfig{options}, {});
    };
    const std::string by_hand = "RANK=0|WORLD_SIZE=2|MASTER_ADDR=::1|MASTER_PORT=7";
    const std::string derived =
        "OMPI_COMM_WORLD_RANK=0|OMPI_COMM_WORLD_SIZE=2|MASTER_PORT=7|OMPI_MCA_orte_precondition_transports=1-"
        "2";
    const std::string mpirun = derived + "|OMPI_MCA_orte_launch=1";

    CHECK(key_with(by_hand).source == text({scratch.path.native(), "/.tutti-key-", ::geteuid()}));
    fs::create_directory(home);
    CHECK(key_with(mpirun + "|TUTTI_TOKEN=a", {.token = "b"}).key.mac({}) == Key{"b"}.mac({}));
    CHECK(key_with(mpirun + "|TUTTI_TOKEN=a|TRUST=1").key.mac({}) == Key{"a"}.mac({}));
    CHECK(key_with(mpirun + "|TRUST=1").source == "TUTTI_TRUST_NETWORK");
    CHECK(key_with(mpirun).key.mac({}) == Key{"1-2"}.mac({}));
    CHECK(fs::is_empty(home));
    CHECK(key_with(derived).source == file);
    CHECK(key_with(mpirun, {.rank = 0, .size = 4}).source == file);
    CHECK(key_with(by_hand).key.mac({}) == Key{contents_of(file).substr(0, 64)}.mac({}));
    check_mentions(key_with(by_hand).advice(JobConfig{{.rank = 1, .size = 2, .address = "node0:7"}}),
                   {"scp -p node0:.tutti-key ~/"});

    const fs::path open_to_all = scratch.path / "open";
    fs::create_directory(open_to_all);
    fs::create_symlink(file, open_to_all / ".tutti-key");
    set_environment(by_hand + as_user_of(open_to_all));
    fs::permissions(open_to_all, fs::perms{0700});
    CHECK(JobKey::find(JobConfig{{}}, {}).source == open_to_all / ".tutti-key");
    fs::permissions(open_to_all, fs::perms{0777});
    CHECK(JobKey::find(JobConfig{{}}, {}).source != open_to_all / ".tutti-key");

    fs::permissions(file, fs::perms{0640});
    check_throws<ArgumentError>([&] { key_with(by_hand); }, {".tutti-key is open to other users"});
    fs::permissions(file, fs::perms{0600});
    fs::resize_file(file, 0);
    check_throws<ArgumentError>([&] { key_with(by_hand); }, {".tutti-key is too short"});
    if (::geteuid() == 0 && ::chown(file.c_str(), 1, 1) == 0)
      check_throws<ArgumentError>([&] { key_with(by_hand); }, {".tutti-key belongs to another user"});
    set_environment(by_hand + as_user_of(home / "no" / "home"));
    check_throws<ArgumentError>([] { start(); }, {"no key file can be made", line_to_type});
  });
}

TEST_CASE("two jobs of one user on one port stay apart", "[launch]") {
  const ReservedPort port;
  const std::string job = GENERATE("SLURM_STEP_NUM_TASKS=2|SLURM_STEP_ID=0|SLURM_JOB_ID=",
                                   "SLURM_STEP_NUM_TASKS=2|SLURM_JOB_ID=5|SLURM_STEP_ID=");
  on_bare_processes(2, [&](int rank) {
    const std::string place = text({"|SLURM_PROCID=", rank, "|MASTER_PORT=", port.number()});
    if (rank == 1) {
      set_environment(job + "200" + place);
      check_throws<ArgumentError>([] { start(); }, {"_ID=200", "_ID=100", "a port of its own"});
    }
    set_environment(job + "100" + place);
    join(rank, 2);
  });
}

TEST_CASE("a job that its launcher names admits no rank without that name, and joins no such job",
          "[launch]") {
  const ReservedPort port;
  const int named = GENERATE(0, 1);
  on_bare_processes(2, [&](int rank) {
    const auto become = [&](bool is_named) {
      set_environment(
          is_named ? text({"SLURM_STEP_NUM_TASKS=2|SLURM_STEP_ID=0|SLURM_JOB_ID=100|SLURM_PROCID=", rank,
                           "|MASTER_PORT=", port.number()})
                   : variables_for(rank, 2, port));
    };
    if (rank == 1) {
      become(named == 1);
      check_throws<ArgumentError>([] { start(); }, {"a job with no id", "SLURM_JOB_ID=100"});
    }
    become(named == 0);
    join(rank, 2);
  });
}

TEST_CASE("a rank that was started over ssh joins the scheduler's job", "[launch]") {
  const ReservedPort port;
  on_bare_processes(2, [&](int rank) {
    set_environment(variables_for(rank, 2, port) + (rank == 0 ? "|PBS_JOBID=100" : ""));
    join(rank, 2);
  });
}

TEST_CASE("torchrun's store holds no secret, and gives a stranger no rank", "[launch]") {
  const ScratchFolder scratch;
  const ReservedPort port;
  const Descriptor listener = listen_at(port.at);
  const Descriptor log{::open((scratch.path / "log").c_str(), O_WRONLY | O_CREAT, 0600)};
  RankProcesses agent;
  agent.start({}, [&] { return serve_as_agent(listener, log), 0; });
  const std::string payload = "NCCL's unique id", token = "the job's own token";
  constexpr std::uint64_t secret = 0x0123'4567'89AB'CDEF;
  const auto meet = [&](int rank, const std::string& key) {
    set_environment(variables_for(rank, 2, port) + "|TORCHELASTIC_USE_AGENT_STORE=True|TUTTI_TOKEN=" + key);
    return run_rendezvous(JobConfig{{}}, {.store_secret = {secret, secret}}, rank == 0 ? payload : "", {});
  };
  on_bare_processes(2, [&](int rank) {
    if (rank == 1) check_throws<ArgumentError>([&] { meet(1, "theirs"); }, {"has another key", line_to_type});
    const RendezvousResult result = meet(rank, token);
    CHECK(result.root_payload == payload);
    CHECK(result.peers[to_size(1 - rank)].store_secret[0] == secret);
  });
  const std::string seen = contents_of(scratch.path / "log");
  CHECK(seen.find("tutti//1/result/0") != std::string::npos);
  for (const std::string_view hidden : {std::string_view{payload}, std::string_view{token}, bytes_of(secret)})
    CHECK(seen.find(hidden) == std::string::npos);

  // What the first round left there is of no use in a later one.
  const auto repeat = [&](StoreClient& store, int round, const char* key) {
    store.set(text({"tutti//", round, "/", key}), store.get(text({"tutti//1/", key})));
  };
  on_bare_processes(2, [&](int number) {
    if (number == 0)
      return check_throws<tutti::PeerError>([&] { meet(0, token); }, {"without the job's key"});
    StoreClient store{port.at, Deadline{long_timeout}};
    wait_until([&] { return store.has("tutti//2/peer/0"); });
    repeat(store, 2, "peer/1");
    CHECK(store.set_if_absent("tutti//2/decision/0", "+") == "+");
  });
  StoreClient store{port.at, Deadline{long_timeout}};
  repeat(store, 3, "identity/0");
  REQUIRE(store.increment("tutti//0/rounds/0") == 3);
  on_bare_processes(2, [&](int number) {
    if (number == 1)
      return check_throws<tutti::BackendError>([&] { meet(1, token); }, {"not make for this rendezvous"});
    wait_until([&] { return store.has("tutti//3/peer/1"); });
    repeat(store, 3, "result/0");
    CHECK(store.has("tutti//3/result/0"));
  });
}

TEST_CASE("a rank 0 that alone was given a loopback address says so", "[launch]") {
  const ReservedPort port;
  on_bare_processes(1, [&](int) {
    set_environment(variables_for(0, 2, port) + "|MASTER_ADDR=localhost|TUTTI_TIMEOUT=0.1");
    check_throws<tutti::TimeoutError>([] { start(); },
                                      {"rank 1 of 2", "listened on loopback only", "MASTER_ADDR"});
  });
}
