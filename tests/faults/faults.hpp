#pragma once

// What the tests of failures share.

#include <atomic>
#include <chrono>
#include <csignal>
#include <fstream>
#include <functional>
#include <optional>
#include <sstream>
#include <string>
#include <thread>

#include <dirent.h>
#include <fcntl.h>
#include <sys/stat.h>

#include "support/suite.hpp"

namespace faults {

using namespace std::chrono_literals;

#ifdef __clang__
constexpr bool is_sanitized = __has_feature(undefined_behavior_sanitizer);
#else
constexpr bool is_sanitized = false;
#endif

/// The timeout is far past the test's deadline, so any error at all is one that did not wait for it.
inline tutti::Options with_long_timeout(std::optional<bool> check = {}) {
  return {.timeout = 1h, .check = check};
}

/// The timeout of tests that wait for one to pass: `TUTTI_TEST_TIMEOUT` seconds, or 2.
inline std::chrono::seconds short_timeout() {
  return std::chrono::seconds{tutti::detail::env_int("TUTTI_TEST_TIMEOUT", 1).value_or(2)};
}

/// How a TimeoutError quotes it.
inline std::string within_short_timeout() {
  return "within " + std::to_string(short_timeout().count()) + " s";
}

/// For `on_world`, `start_with_long_init` or a split; too short for `init`.
inline tutti::Options with_short_timeout(std::optional<bool> check = {}) {
  return {.timeout = short_timeout(), .check = check};
}

/// A rank then answers a peer's first send while NCCL connects its first collective.
inline bool is_non_blocking_nccl() {
  return !support::on_host && tutti::detail::env_int("NCCL_COMM_BLOCKING", 0) == 0;
}

/// Polls for something that must come about soon.
inline bool eventually(const std::function<bool()>& condition) {
  for (const tutti::detail::Deadline deadline{60s + 4 * short_timeout()}; !deadline.passed();
       std::this_thread::sleep_for(2ms)) {
    if (condition()) return true;
  }
  return false;
}

/// Orders the ranks without the library. A rank can fail as soon as its own call returns, and then a
/// slower rank may throw from that same call, so a barrier would not do.
class Gate {
 public:
  void arrive() const { arrivals_->fetch_add(1); }
  void await(int arrivals) const {
    if (!eventually([&] { return arrivals_->load() >= arrivals; })) FAIL("nobody came to the gate");
  }
  void meet(int arrivals) const {
    arrive();
    await(arrivals);
  }

 private:
  support::Shared<std::atomic<int>> arrivals_;
};

/// Gives each of a series of scenarios a new communicator, named "tp", which it may fail.
class FreshCommunicators {
 public:
  FreshCommunicators(support::Comm& world, const Gate& gate) : world_{world}, gate_{gate} {}

  /// Collective. No rank returns while another is still in a call on the world.
  [[nodiscard]] support::Comm next() {
    support::Comm comm = world_.split(0, 0, {.name = "tp"});
    tutti::barrier(world_);
    meet();
    return comm;
  }

  /// Collective, after a failure. On Nccl it may have spread to the device's other communicators.
  void recover() {
    if (support::on_host) return;
    meet();
    world_ = world_.shrink();
  }

 private:
  void meet() { gate_.meet(arrivals_ += world_.size()); }

  support::Comm& world_;
  const Gate& gate_;
  int arrivals_ = 0;
};

/// Runs slow scenarios at the same time, since they mostly sleep. With TUTTI_TEST_RANKS, which may be large,
/// they run in turn.
inline void concurrently(const std::vector<std::function<void()>>& scenarios) {
  if (support::requested_ranks()) {
    for (const auto& scenario : scenarios) scenario();
    return;
  }
  const support::Shared<std::atomic<std::size_t>> next;
  tutti::on_ranks(static_cast<int>(scenarios.size()), [&] { scenarios[next->fetch_add(1)](); },
                  {.deadline = 3min + 4 * short_timeout()});
}

/// The names in a folder, each after a space.
inline std::string listing(const char* folder) {
  std::string names;
  DIR* open = opendir(folder);
  if (open == nullptr) return names;
  while (const dirent* entry = readdir(open)) names.append(" ").append(entry->d_name);
  closedir(open);
  return names;
}

/// NCCL's abort leaks the connections that its bootstrap has accepted and not yet read. Unlike tutti's
/// sockets, they are not closed on exec.
inline bool is_socket_of_nccl(int descriptor) {
  struct stat status{};
  return !support::on_host && descriptor > STDERR_FILENO && fstat(descriptor, &status) == 0 &&
         S_ISSOCK(status.st_mode) && (fcntl(descriptor, F_GETFD) & FD_CLOEXEC) == 0;
}

/// What this process holds of the system's.
struct ResourceCounts {
  std::ptrdiff_t descriptors = 0;
  std::ptrdiff_t shared_mappings = 0;

  ResourceCounts() {
    std::istringstream names{listing("/proc/self/fd")};
    for (std::string name; names >> name;)
      descriptors += name[0] == '.' || is_socket_of_nccl(std::stoi(name)) ? 0 : 1;
    std::ifstream maps{"/proc/self/maps"};
    for (std::string line; std::getline(maps, line);)
      shared_mappings += line.find("memfd:tutti") != std::string::npos ? 1 : 0;
  }
  friend bool operator==(const ResourceCounts&, const ResourceCounts&) = default;
};

/// Destroys a communicator, and waits for the threads that this starts: Nccl destroys in the background.
inline void destroy_and_wait(support::Comm comm) {
  const std::string earlier = listing("/proc/self/task") + " ";
  static_cast<void>(support::Comm{std::move(comm)});
  REQUIRE(eventually([&] {
    std::istringstream threads{listing("/proc/self/task")};
    for (std::string thread; threads >> thread;) {
      if (earlier.find(" " + thread + " ") == std::string::npos) return false;
    }
    return true;
  }));
}

/// The counts once the back end has opened what it keeps for the life of a process.
inline ResourceCounts baseline_resources() {
  if (!support::on_host) destroy_and_wait(support::start({.rank = 0, .size = 1}));
  if (support::on_mpi) static_cast<void>(support::start(with_long_timeout()));
  return {};
}

/// How errors quote a line of the caller's file.
inline std::string at_line(int line, tutti::Site site = tutti::Site::current()) {
  return tutti::detail::text({" at ", tutti::detail::file_of(site), ":", line});
}

/// What the error says of a ring in which each rank waits for the next in `call`. Of a long one, Mpi's
/// messages carry only a part, which may begin anywhere.
inline std::string ring_edge(int from, int ranks, std::string_view call) {
  using tutti::detail::text;
  if (support::on_mpi && ranks > 16 && tutti::detail::env_string("TUTTI_SHM_DISABLE"))
    return text({"in a cycle of ", ranks, " ranks"});
  return text({"rank ", from, " waits for rank ", (from + 1) % ranks, ": ", call});
}

/// Checks that a communicator works, and has these world ranks.
inline void check_works(support::Comm& comm, const std::vector<int>& world_ranks) {
  REQUIRE(comm.global_ranks() == world_ranks);
  const auto own = support::upload(comm, std::vector<int>{comm.global_rank(comm.rank())});
  auto all = tutti::allocate<int>(comm, world_ranks.size());
  tutti::all_gather(comm, own, all);
  REQUIRE(support::download(comm, all) == world_ranks);
}

}  // namespace faults
