// tutti-run --bind-to, on made-up machines and on this one.
#include <fstream>
#include <memory>

#include <tutti/backend/shm/wait_policy.hpp>

#include "tutti-run/binding.hpp"

#include "process.hpp"

using namespace support;
using tutti::detail::text;
using tutti_run::Cpu;
using tutti_run::CpuIds;
using tutti_run::share_cpus;

namespace {

using Shares = std::vector<CpuIds>;

/// Two nodes of four cores with two CPUs each. Cores alternate between the nodes, and CPU 8 is 0's sibling.
std::vector<Cpu> two_sockets(const CpuIds& allowed = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}) {
  std::vector<Cpu> cpus;
  for (const int id : allowed) cpus.push_back({.node = id % 2, .cache = id % 2, .core = id % 8, .id = id});
  return cpus;
}

/// Runs tutti-run with this affinity mask. Each rank prints its own.
Process launch_on(const CpuIds& allowed, const std::string& options) {
  const std::string command =
      launcher_command(options + " awk '/^Cpus_allowed_list/ { print $2 }' /proc/self/status");
  return Process{[&] {
    tutti_run::set_affinity(allowed);
    return Process::exec_shell(command);
  }};
}

}  // namespace

TEST_CASE("bound ranks get whole nodes, else whole cores of a node, else CPUs of a core", "[launch]") {
  CHECK(share_cpus(two_sockets(), 1) == Shares{{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}});
  CHECK(share_cpus(two_sockets(), 2) == Shares{{0, 2, 4, 6, 8, 10, 12, 14}, {1, 3, 5, 7, 9, 11, 13, 15}});
  CHECK(share_cpus(two_sockets(), 3) == Shares{{0, 2, 8, 10}, {4, 6, 12, 14}, {1, 3, 5, 7, 9, 11, 13, 15}});
  CHECK(share_cpus(two_sockets(), 6) ==
        Shares{{0, 2, 8, 10}, {4, 12}, {6, 14}, {1, 3, 9, 11}, {5, 13}, {7, 15}});
  CHECK(share_cpus(two_sockets(), 8) ==
        Shares{{0, 8}, {2, 10}, {4, 12}, {6, 14}, {1, 9}, {3, 11}, {5, 13}, {7, 15}});
  CHECK(share_cpus(two_sockets(), 9) ==
        Shares{{0}, {8}, {2, 10}, {4, 12}, {6, 14}, {1, 9}, {3, 11}, {5, 13}, {7, 15}});
}

TEST_CASE("binding follows an uneven affinity mask", "[launch]") {
  // One core of node 0, and three of node 1, of which only the last has both its CPUs.
  const std::vector<Cpu> cpus = two_sockets({1, 2, 5, 11, 13});
  CHECK(share_cpus(cpus, 3) == Shares{{2}, {1, 11}, {5, 13}});
  CHECK(share_cpus(cpus, 4) == Shares{{2}, {1}, {11}, {5, 13}});
  CHECK(share_cpus(cpus, 5) == Shares{{2}, {1}, {11}, {5}, {13}});
  CHECK_THROWS_AS(share_cpus(cpus, 6), tutti::ArgumentError);
}

TEST_CASE("on any mask, each CPU goes to one rank, and each rank gets some", "[launch]") {
  for (unsigned mask = 1; mask < 1U << 16; mask += 251) {
    CpuIds allowed;
    for (int id = 0; id < 16; ++id) {
      if ((mask >> id & 1U) != 0) allowed.push_back(id);
    }
    for (std::size_t ranks = 1; ranks <= allowed.size(); ++ranks) {
      const Shares shares = share_cpus(two_sockets(allowed), ranks);
      CpuIds given;
      for (const CpuIds& share : shares) given.insert(given.end(), share.begin(), share.end());
      std::ranges::sort(given);
      if (shares.size() != ranks || given != allowed || std::ranges::count(shares, CpuIds{}) != 0)
        FAIL(ranks << " ranks on the mask " << mask);
    }
  }
}

TEST_CASE("the topology comes from the kernel's files, and is flat without them", "[launch]") {
  const ScratchFolder folder;
  const auto describe = [&](const char* name, const char* node, const char* cache, const char* siblings) {
    for (const char* part : {node, "cache/index3", "topology"})
      std::filesystem::create_directories(folder.path / name / part);
    std::ofstream{folder.path / name / "cache/index3/shared_cpu_list"} << cache << '\n';
    std::ofstream{folder.path / name / "topology/thread_siblings_list"} << siblings << '\n';
  };
  describe("cpu0", "node10", "0,12-13", "0");
  describe("cpu1", "node10", "1", "1");
  describe("cpu13", "node10", "0,12-13", "12-13");
  describe("cpu23", "node2", "20-23", "21,23");
  const std::vector<Cpu> cpus = tutti_run::locate_cpus({0, 1, 13, 23, 30}, folder.path);
  CHECK((cpus ==
         std::vector<Cpu>{{10, 0, 0, 0}, {10, 1, 1, 1}, {10, 0, 12, 13}, {2, 20, 21, 23}, {0, 0, 30, 30}}));
  CHECK(share_cpus(cpus, 5) == Shares{{30}, {23}, {0}, {13}, {1}});
}

TEST_CASE("tutti-run binds within its own affinity mask, and refuses more ranks than CPUs", "[launch]") {
  const int last = tutti_run::get_affinity().back();
  CHECK(launch_on({last}, "-n 1 --bind-to core").lines(1) == Lines{text({"[0] ", last})});

  Process crowded = launch_on({last}, "-n 2 --bind-to core");
  CHECK(crowded.status() == 2);
  CHECK(crowded.out().empty());
  check_mentions(crowded.err(), {"each of the 2 ranks", "only 1"});
  CHECK(launch_on({last}, "-n 2 --bind-to none").status() == 0);

  Process unknown = launch_on({last}, "-n 1 --bind-to socket");
  CHECK(unknown.status() == 2);
  check_mentions(unknown.err(), {"--bind-to is \"socket\", but must be core or none"});
}

TEST_CASE("two bound ranks get a CPU each, and Host's waits still spin", "[launch]") {
  SKIP_UNLESS(tutti::detail::usable_cpus() >= 2, "this process has only one CPU");
  const CpuIds all = tutti_run::get_affinity();
  const CpuIds two{all[0], all[1]};
  const Shares shares = share_cpus(tutti_run::locate_cpus(two), 2);
  CHECK(launch_on(two, "-n 2 --bind-to=core").lines(2) ==
        Lines{text({"[0] ", shares[0][0]}), text({"[1] ", shares[1][0]})});
  const std::string both = text({two[0], two[0] + 1 == two[1] ? "-" : ",", two[1]});
  CHECK(launch_on(two, "-n 2").lines(2) == Lines{"[0] " + both, "[1] " + both});

  const auto spins_on = [&](const Shares& masks) {
    const auto cpus = std::make_unique<tutti::detail::shm::SharedCpuSet>();
    for (const CpuIds& mask : masks) {
      tutti_run::set_affinity(mask);
      cpus->add_this_rank();
    }
    tutti_run::set_affinity(all);
    return tutti::detail::shm::WaitPolicy::of(*cpus, 2).spins;
  };
  CHECK(spins_on(shares));
  CHECK(!spins_on({shares[0], shares[0]}));
}
