// How init reads the environment, and how ranks that nobody launched find each other.
#include <csignal>
#include <filesystem>
#include <fstream>
#include <thread>

#include <tutti/bootstrap/rank_processes.hpp>

#include "by_hand.hpp"

using namespace support;
using namespace std::chrono_literals;
using tutti::ArgumentError;
using tutti::detail::Deadline;
using tutti::detail::Descriptor;
using tutti::detail::JobConfig;
using tutti::detail::text;

namespace {

pid_t process_of(const ReservedPort& port, int rank) {
  const tutti::detail::Key key{""};
  const auto identity = tutti::detail::JobIdentity::unseal(key, wait_for_key(port, "identity/0")).value();
  const std::string peer =
      key.unseal(identity.peer_context(rank), wait_for_key(port, text({"peer/", rank}))).value();
  const pid_t process = tutti::detail::ByteReader{peer}.take<tutti::detail::PeerInfo>().process;
  REQUIRE(process > 0);
  return process;
}

}  // namespace

TEST_CASE("each launcher's variables give the rank, the size and the address", "[launch]") {
  on_bare_processes(1, [](int) {
    const auto config_from = [](const std::string& settings, const tutti::Options& options = {}) {
      set_environment(settings);
      const JobConfig job{options};
      return text({job.rank, " of ", job.size, ", local ", job.local_rank.value_or(-1), " at ",
                   job.master.is_unix ? "a name" : job.master.label()});
    };
    const std::string slurm =
        "SLURM_PROCID=3|SLURM_STEP_NUM_TASKS=8|SLURM_LOCALID=2|SLURM_JOB_ID=5|SLURM_STEP_ID=0";
    const std::string master = "|MASTER_ADDR=::1|MASTER_PORT=7";
    CHECK(config_from(slurm) == "3 of 8, local 2 at a name");
    CHECK(config_from(slurm + "|PMI_RANK=1|PMI_SIZE=4|MPI_LOCALRANKID=0" + master) ==
          "1 of 4, local 0 at ::1 port 7");
    CHECK(config_from(slurm + "|PMI_RANK=3|PMI_SIZE=8") == "3 of 8, local 2 at a name");
    CHECK(
        config_from(slurm + "|OMPI_COMM_WORLD_RANK=1|OMPI_COMM_WORLD_SIZE=2|OMPI_COMM_WORLD_LOCAL_RANK=1") ==
        "1 of 2, local 1 at a name");
    CHECK(config_from(slurm + "|RANK=4|WORLD_SIZE=5" + master) == "4 of 5, local -1 at ::1 port 7");
    CHECK(config_from("SLURM_PROCID=0|SLURM_NTASKS=8").starts_with("0 of 1,"));
    CHECK(config_from("RANK= 1\r|WORLD_SIZE=\t2 |MASTER_ADDR=[::1]:7\r\n") ==
          "1 of 2, local -1 at ::1 port 7");
    CHECK(config_from("RANK=1|WORLD_SIZE=2|MASTER_PORT=7") == "1 of 2, local -1 at 127.0.0.1 port 7");
    CHECK(config_from("RANK=x|WORLD_SIZE=|MASTER_ADDR=|MASTER_PORT=x",
                      {.rank = 2, .size = 3, .address = "localhost:9"}) ==
          "2 of 3, local -1 at localhost port 9");

    set_environment("TUTTI_TIMEOUT=2.5\r");
    CHECK(JobConfig{{}}.timeout.count() == 2500);
    set_environment("");
    CHECK(JobConfig{{}}.timeout.count() == 600'000);
    join(0, 1);
  });
}

TEST_CASE("a bad variable or option is an error that names it", "[launch]") {
  on_bare_processes(1, [](int) {
    const ReservedPort port;
    const std::string valid = variables_for(1, 2, port) + "|TUTTI_TIMEOUT=1|";
    const auto check_refused = [](const std::string& settings, std::string_view reason) {
      set_environment(settings);
      check_throws<ArgumentError>([] { start(); }, {reason});
    };
    for (const char* name :
         {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_PORT", "TUTTI_TIMEOUT"}) {
      for (const char* value : {"two", "1x", "-1", "1 1", "0x1", "nan"})
        check_refused(text({valid, name, "=", value}), text({name, " is \"", value, "\""}));
      for (const char* value : {"", " \r"})
        check_refused(text({valid, name, "=", value}), text({name, " is set but empty"}));
    }
    check_refused(valid + "RANK=4294967297", "RANK is \"4294967297\"");
    check_refused(valid + "RANK=2",
                  "RANK is 2, but WORLD_SIZE is 2, so it must be from 0 to 1\n  in init at suite.cpp");
    check_refused(valid + "WORLD_SIZE=100001", "WORLD_SIZE is 100001");
    check_refused(valid + "MASTER_PORT=65536", "from 1 to 65535");
    check_refused(valid + "MASTER_ADDR=", "MASTER_ADDR is set but empty");
    check_refused(valid + "MASTER_ADDR=[::1]:", "the port in MASTER_ADDR");
    check_refused(valid + "TUTTI_TOKEN=", "TUTTI_TOKEN is set but empty");
    check_refused(valid + "TUTTI_TOKEN=" + std::string(1025, 'x'), "TUTTI_TOKEN is longer than 1024");
    check_refused("RANK=0", "RANK is set, but WORLD_SIZE is not");
    check_refused("WORLD_SIZE=2", "WORLD_SIZE is set, but RANK is not");
    check_refused("RANK=0|WORLD_SIZE=2", "set MASTER_ADDR");
    check_refused("RANK=0|WORLD_SIZE=2|TUTTI_JOB_ID=", "TUTTI_JOB_ID is set but empty");
    check_refused("RANK=0|WORLD_SIZE=2|MASTER_ADDR=::1", "set MASTER_PORT");
    check_refused(
        "OMPI_COMM_WORLD_RANK=0|OMPI_COMM_WORLD_SIZE=4|OMPI_COMM_WORLD_LOCAL_SIZE=2|PMIX_NAMESPACE=1",
        "set MASTER_ADDR to rank 0's machine and MASTER_PORT");

    set_environment("");
    check_throws<ArgumentError>([] { start({.rank = 2, .size = 2}); }, {"Options::rank is 2"});
    check_throws<ArgumentError>([] { start({.size = 2}); }, {"neither Options::rank nor RANK"});
    check_throws<ArgumentError>([] { start({.timeout = 0s}); }, {"Options::timeout"});
    check_throws<ArgumentError>([] { start({.rank = 0, .size = 2, .address = "127.0.0.1:7", .port = 0}); },
                                {"Options::port is 0"});
  });
}

TEST_CASE("ranks start by hand in any order, again and again", "[launch]") {
  const ReservedPort port{GENERATE("127.0.0.1", "::1")};
  SKIP_UNLESS(port.at.port != 0, "this machine lacks that loopback address");
  on_bare_processes(3, [&](int rank) {
    set_environment(variables_for(rank, 3, port) + "\r");
    for (int latest = 0; latest < 20; ++latest) {
      if (rank == latest) ::usleep(100'000);
      join(rank, 3);
    }
  });
}

TEST_CASE("launched ranks can hold two worlds", "[launch]") {
  on_world(4, [](Comm& first) {
    Comm second = start();
    check_world(second, first.rank(), 4);
    check_world(first, second.rank(), 4);
  });
}

TEST_CASE("options beat the environment", "[launch]") {
  const ReservedPort port;
  tutti::on_ranks(2, [&] {
    const int rank = 1 - std::atoi(std::getenv("RANK"));
    ::setenv("TUTTI_TOKEN", std::getenv("RANK"), 1);
    join(rank, 2, {.rank = rank, .size = 2, .address = "localhost:" + port.number(), .token = "ours"});
  });
}

TEST_CASE("threads can be ranks", "[launch]") {
  const ReservedPort port;
  const std::string address = GENERATE(true, false) ? "127.0.0.1:" + port.number() : "";
  on_bare_processes(1, [&](int) {
    int sums[3]{};
    const auto run_rank = [&](int rank) {
      for (int round = 0; round < 2; ++round) {
        Comm world = start({.rank = rank, .size = 3, .address = address});
        sums[rank] += tutti::all_reduce_value(world, world.rank() + 1);
      }
    };
    std::thread threads[] = {std::thread{run_rank, 2}, std::thread{run_rank, 1}, std::thread{run_rank, 0}};
    for (std::thread& thread : threads) thread.join();
    for (const int sum : sums) CHECK(sum == 12);
  });
}

TEST_CASE("ranks that never arrive are named to all, and all can try again", "[launch]") {
  const ReservedPort port;
  const int first_to_time_out = GENERATE(0, 2);
  on_bare_processes(2, [&](int number) {
    const int rank = 2 * number;
    set_environment(variables_for(rank, 5, port));
    if (rank == 2) wait_for_key(port, "peer/0");
    check_throws<tutti::TimeoutError>([&] { start({.timeout = rank == first_to_time_out ? 1s : 1h}); },
                                      {"ranks 1,3,4 of 5 did not join", port.number(), "within 1 s"});
    join(number, 2, {.rank = number, .size = 2});
  });
}

TEST_CASE("a rank 0 that never arrives is named", "[launch]") {
  const ReservedPort port;
  on_bare_processes(1, [&](int) {
    set_environment(variables_for(1, 2, port) + "|TUTTI_TIMEOUT=0.1");
    check_throws<tutti::TimeoutError>([] { start(); }, {"rank 0 did not answer", port.number(), "100 ms"});
  });
}

TEST_CASE("ranks that wait on loopback for another machine say so", "[launch]") {
  on_bare_processes(2, [](int rank) {
    const ReservedPort port;
    set_environment(variables_for(rank, 2, port) + "|LOCAL_WORLD_SIZE=1|TUTTI_TIMEOUT=0.1");
    check_throws<tutti::TimeoutError>([] { start(); }, {"MASTER_ADDR is a loopback address"});
  });
}

TEST_CASE("a rank 0 that may not open a file for each rank says so at once", "[launch]") {
  const ReservedPort port;
  on_bare_processes(1, [&](int) {
    set_environment(variables_for(0, 200, port));
    const rlimit few{100, 100};
    REQUIRE(::setrlimit(RLIMIT_NOFILE, &few) == 0);
    check_throws<tutti::BackendError>([] { start(); }, {"200 ranks, but its hard limit is 100", "ulimit"});
  });
}

TEST_CASE("a rank that dies in the rendezvous fails it, and the job restarts on the same port", "[launch]") {
  const ReservedPort port;
  const int victim = GENERATE(0, 1);
  const auto body = [&](int rank) {
    if (rank == 3) {
      for (const char* key : {"peer/0", "peer/1", "peer/2"}) wait_for_key(port, key);
      ::kill(process_of(port, victim), SIGKILL);
      return;
    }
    set_environment(variables_for(rank, 4, port));
    check_throws<tutti::PeerError>([] { start(); }, {victim == 0 ? "rank 0 left" : "rank 1 of 4 (process"});
  };
  on_bare_processes(4, body, {.casualties = {victim}});
  on_bare_processes(4, [&](int rank) {
    set_environment(variables_for(rank, 4, port));
    join(rank, 4);
  });
}

TEST_CASE("a port that another program holds is an error that names it", "[launch]") {
  const ReservedPort port;
  const Descriptor listener = tutti::detail::listen_at(port.at);
  const std::string behaviour = GENERATE("talks", "hangs up", "is silent");
  const auto body = [&](int rank) {
    while (rank == 2 && behaviour != "is silent" && listener.wait_for(POLLIN, Deadline{long_timeout})) {
      Descriptor client{::accept(listener.get(), nullptr, nullptr)};
      if (behaviour == "talks" && client.write("SSH-2.0\r\n")) ::pause();
    }
    if (rank == 2) return;
    set_environment(variables_for(rank, 2, port));
    if (rank == 1 && behaviour == "is silent")
      return check_throws<tutti::TimeoutError>([] { start({.timeout = 200ms}); }, {port.number()});
    check_throws<ArgumentError>([] { start(); },
                                {"MASTER_PORT", port.number(), rank == 0 ? "is taken" : "not a tutti job"});
  };
  on_bare_processes(3, body, {.casualties = {2}});
}

TEST_CASE("other jobs and programs are rejected, and the job goes on", "[launch]") {
  const ReservedPort port;
  on_bare_processes(3, [&](int rank) {
    const std::string own = variables_for(rank, 3, port) + "|TUTTI_TOKEN=ours|";
    std::vector<Descriptor> other_programs;
    if (rank == 2) {
      wait_for_key(port, "peer/1", "ours");
      const auto check_refused = [&](const char* change, std::string_view reason) {
        set_environment(own + change);
        check_throws<ArgumentError>([] { start(); }, {reason});
      };
      check_refused("TUTTI_TOKEN=theirs", "rank 2 has its key from TUTTI_TOKEN");
      check_refused("WORLD_SIZE=4", "WORLD_SIZE is 4 on rank 2, but 3 on rank 0");
      check_refused("RANK=1", "two processes have RANK 1");
      check_refused("RANK=0", "a second process whose RANK is 0");
      for (const char* words : {"", "", "t", "GET / HTTP/1.1\r\n\r\n"}) {
        other_programs.push_back(tutti::detail::connect_to(port.at, Deadline{long_timeout}));
        CHECK(other_programs.back().write(words));
      }
    }
    set_environment(own);
    join(rank, 3);
  });
}

TEST_CASE("a job that times out names the process that it rejected", "[launch]") {
  const ReservedPort port;
  on_bare_processes(2, [&](int rank) {
    set_environment(variables_for(rank, 3 + rank, port));
    if (rank == 1) check_throws<ArgumentError>([] { start(); }, {"WORLD_SIZE"});
    const tutti::Options options{.timeout = rank == 1 ? 300ms : 1h, .size = 3};
    check_throws<tutti::TimeoutError>([&] { start(options); },
                                      {"rank 2 of 3", "WORLD_SIZE is 4 on rank 1, but 3 on rank 0"});
  });
}

TEST_CASE("a one-machine job listens on loopback alone, and only during the rendezvous", "[launch]") {
  const ReservedPort port;
  const auto listeners = [&] {
    std::string found;
    for (const char* table : {"/proc/net/tcp", "/proc/net/tcp6"}) {
      std::ifstream rows{table};
      for (std::string slot, own, peer, state, rest;
           std::getline(rows >> slot >> own >> peer >> state, rest);) {
        if (state == "0A" && std::stoi(own.substr(own.size() - 4), nullptr, 16) == port.at.port)
          found += own.substr(0, own.size() - 4);
      }
    }
    return found;
  };
  on_bare_processes(2, [&](int rank) {
    set_environment(variables_for(rank, 2, port) + "|MASTER_ADDR=0.0.0.0|LOCAL_WORLD_SIZE=2");
    if (rank == 1) {
      wait_for_key(port, "peer/0");
      CHECK(listeners() == "0100007F:");
    }
    const Comm world = start();
    CHECK(listeners().empty());
  });
}

TEST_CASE("shared memory is open to its user alone, and only until all have it", "[launch]") {
  const ReservedPort port;
  const auto memfd_modes = [](pid_t process) {
    std::string modes;
    std::error_code closed_since;
    for (const auto& file : std::filesystem::directory_iterator{text({"/proc/", process, "/fd"})}) {
      if (std::filesystem::read_symlink(file, closed_since).native().starts_with("/memfd:tutti"))
        modes += file.status().permissions() == std::filesystem::perms{0600} ? "private " : "open ";
    }
    return modes;
  };
  on_bare_processes(2, [&](int rank) {
    set_environment(variables_for(rank, 2, port));
    if (rank == 1) CHECK(memfd_modes(process_of(port, 0)) == "private ");
    const Comm world = start();
    CHECK(memfd_modes(::getpid()).empty());
  });
}

TEST_CASE("the rendezvous works at the store of torchrun's agent, whatever earlier attempts left there",
          "[launch]") {
  const ReservedPort port;
  const Descriptor listener = tutti::detail::listen_at(port.at);
  const auto attempt = [&](int size, int latest, const std::vector<int>& absent = {}) {
    const auto body = [&](int rank) {
      if (std::ranges::count(absent, rank) != 0) return;
      // Agents on different machines count restarts differently.
      set_environment(text({variables_for(rank, size, port),
                            "|TORCHELASTIC_USE_AGENT_STORE=True|TORCHELASTIC_RESTART_COUNT=", rank}));
      if (!absent.empty()) return check_throws<tutti::TimeoutError>([] { start({.timeout = 100ms}); });
      if (rank == latest) ::usleep(50'000);
      for (int world = 0; world < 2; ++world) join(rank, size, {.timeout = long_timeout});
    };
    on_bare_processes(size, body);
  };
  tutti::detail::RankProcesses agent;
  agent.start({}, [&] { return serve_as_agent(listener), 0; });
  for (const int latest : {0, 1}) {
    attempt(2, latest, {0});
    attempt(2, latest);
    attempt(3, latest);
    attempt(3, latest, {1});
    attempt(3, latest);

    // A rank 0 that was killed after it had begun a round.
    tutti::detail::StoreClient store{port.at, Deadline{long_timeout}};
    const auto round = store.increment("tutti//0/rounds/0");
    REQUIRE(round > 1);
    const std::string identity = tutti::detail::JobIdentity{.size = 2}.seal(tutti::detail::Key{""});
    if (latest == 0) store.set_if_absent(text({"tutti//", round, "/identity/0"}), identity);
    attempt(2, 0);
  }
}
