// Host under a container's namespaces and limits, and who gets its memory.
#include <array>
#include <deque>
#include <fstream>
#include <ranges>

#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <tutti/backend/shm/handover.hpp>

#include "faults/faults.hpp"

using namespace faults;
using namespace support;
using tutti::BackendError;
using tutti::PeerError;

namespace {

constexpr int time_namespace = 0x80;  // CLONE_NEWTIME, which older C libraries lack

/// Gives this process's children their own namespaces of all kinds but the network's, and no /proc.
bool isolate_children(int clock_offset) {
  if (::unshare(CLONE_NEWUSER | CLONE_NEWPID | CLONE_NEWIPC | CLONE_NEWNS | time_namespace) != 0)
    return false;
  std::ofstream offsets{"/proc/self/timens_offsets"};
  offsets << "monotonic " << clock_offset << " 0\nboottime " << clock_offset << " 0\n" << std::flush;
  return offsets.good() && ::mount("tmpfs", "/proc", "tmpfs", 0, nullptr) == 0;
}

bool succeeds_in_child(const std::function<bool()>& action) {
  const pid_t child = ::fork();
  if (child == 0) std::_Exit(action() ? 0 : 1);
  int status = -1;
  return ::waitpid(child, &status, 0) == child && status == 0;
}

/// Lowers one of this process's limits for a scope.
class LoweredLimit {
 public:
  LoweredLimit(decltype(RLIMIT_AS) resource, rlim_t value, bool applies = true) : resource_{resource} {
    ::getrlimit(resource, &before_);
    const rlimit lowered{applies ? value : before_.rlim_cur, before_.rlim_max};
    REQUIRE(::setrlimit(resource, &lowered) == 0);
  }
  LoweredLimit(const LoweredLimit&) = delete;
  ~LoweredLimit() { ::setrlimit(resource_, &before_); }

 private:
  decltype(RLIMIT_AS) resource_;
  rlimit before_{};
};

rlim_t address_space_in_use() {
  rlim_t pages = 0;
  std::ifstream{"/proc/self/statm"} >> pages;
  return pages * static_cast<rlim_t>(::getpagesize());
}

/// Runs `call` under a limit on one rank. That rank must get the `cause` itself, and the others must hear it.
void check_all_get_cause(bool is_limited, decltype(RLIMIT_AS) resource, rlim_t limit, const char* cause,
                         const char* in_call, const std::function<void()>& call) {
  const auto limited_call = [&] {
    const LoweredLimit lowered{resource, limit, is_limited};
    call();
  };
  is_limited ? check_throws<BackendError>(limited_call, {cause, in_call})
             : check_throws<PeerError>(limited_call, {"cannot go on", cause, in_call});
}

/// A store in memory that the ranks of a test share.
class SharedStore {
 public:
  void set(const std::string& key, const std::string& value) const {
    Entry& entry = table_->entries.at(table_->used++);
    REQUIRE(key.size() + value.size() <= sizeof entry.bytes);
    (key + value).copy(entry.bytes, sizeof entry.bytes);
    entry.value_bytes = value.size();
    entry.key_bytes = key.size();
  }

  [[nodiscard]] std::string get(const std::string& key) const {
    for (;; std::this_thread::sleep_for(1ms)) {
      for (const Entry& entry : table_->entries | std::views::reverse) {
        if (std::string_view{entry.bytes, entry.key_bytes} == key)
          return {entry.bytes + key.size(), entry.value_bytes};
      }
    }
  }

 private:
  struct Entry {
    std::atomic<std::size_t> key_bytes;
    std::size_t value_bytes;
    char bytes[4096];
  };
  struct Table {
    std::atomic<std::size_t> used;
    std::array<Entry, 32> entries;
  };

  Shared<Table> table_;
};

}  // namespace

TEST_CASE("Host works where each rank has its own user, PID, time and IPC namespaces, and no /proc",
          "[faults]") {
  SKIP_UNLESS(succeeds_in_child([] { return isolate_children(1); }), "this system allows no such namespaces");
  const Shared<std::atomic<int>> started;
  const Gate met;
  const auto program = [&] {
    ::prctl(PR_SET_DUMPABLE, 0);
    Comm world = start(with_long_timeout(false));
    if (world.rank() == 1) std::this_thread::sleep_for(300ms);  // long enough to be probed
    auto symmetric = tutti::allocate_symmetric<int>(world, 5000);
    std::ranges::fill(symmetric, world.rank());
    tutti::all_reduce(world, symmetric);
    CHECK(std::ranges::count(symmetric, 3) == 5000);

    const Comm ring = world.split(0);
    check_throws<tutti::MismatchError>([&] { tutti::recv(ring, symmetric, (ring.rank() + 1) % 3); },
                                       {"wait for each other"});
    met.meet(3);
    if (world.rank() == 0) std::_Exit(0);
    check_throws<PeerError>([&] { tutti::barrier(world); }, {"rank 0 of", "died"});
    world = world.shrink();
    check_works(world, {1, 2});
    return true;
  };
  tutti::on_ranks(3, [&] {
    const int clock_offset = 100'000 * started->fetch_add(1);
    REQUIRE(succeeds_in_child([&] { return isolate_children(clock_offset) && succeeds_in_child(program); }));
  });
}

TEST_CASE("ranks that meet through a store, but share no network namespace, are told so", "[faults]") {
  constexpr int own_network = CLONE_NEWUSER | CLONE_NEWNET;
  SKIP_UNLESS(succeeds_in_child([] { return ::unshare(own_network) == 0; }),
              "this system allows no such namespaces");
  const SharedStore store;
  tutti::on_ranks(2, [&] {
    REQUIRE(::unshare(own_network) == 0);
    const tutti::Options options{.timeout = 1h, .rank = tutti::detail::env_int("RANK", 0), .size = 2};
    check_throws<PeerError>([&] { static_cast<void>(tutti::init<tutti::Host>(store, options)); },
                            {"another network namespace"});
  });
}

TEST_CASE("a rank with no free descriptor learns of a death", "[faults]") {
  SKIP_UNLESS(!is_sanitized, "UBSan needs free descriptors to check a virtual call");
  const Gate met;
  const auto body = [&](Comm& world) {
    const auto wait_without_descriptors = [&] {
      const LoweredLimit none{RLIMIT_NOFILE, 0};
      met.meet(2);
      if (world.rank() == 1) std::raise(SIGKILL);
      tutti::barrier(world);
    };
    check_throws<PeerError>(wait_without_descriptors, {"rank 1 of", "died"});
  };
  on_world(2, body, with_long_timeout(), {.casualties = {1}});
}

TEST_CASE("all ranks get the cause at once if one cannot create or map the memory", "[faults]") {
  SKIP_UNLESS(!is_sanitized, "UBSan needs free descriptors to check a virtual call");
  constexpr int ranks = 6;
  const Gate told;
  tutti::on_ranks(ranks, [&] {
    const int rank = tutti::detail::env_int("RANK", 0).value();
    const auto init = [] { start(with_long_timeout()); };
    check_all_get_cause(rank == 0, RLIMIT_FSIZE, 1 << 19, "`ulimit -f`", "in init at", init);
    told.meet(ranks);
    const rlim_t too_little = address_space_in_use() + tutti::detail::shm::ShmLayout::bytes_for(ranks) / 2;
    check_all_get_cause(rank == 2, RLIMIT_AS, too_little, "cannot map", "in init at", init);
    told.meet(2 * ranks);

    Comm world = start(with_long_timeout());
    for (const int limited : {0, 3}) {
      const Comm parents[] = {world.split(0), world.split(0)};
      check_all_get_cause(rank == limited, RLIMIT_NOFILE, 0, "Too many open files", "in split",
                          [&] { static_cast<void>(parents[0].split(0)); });
      check_all_get_cause(rank == limited, RLIMIT_NOFILE, 0, "Too many open files", "in allocate_symmetric",
                          [&] { static_cast<void>(tutti::allocate_symmetric<int>(parents[1], 9)); });
    }
    told.meet(3 * ranks);

    const auto shrink = [&] {
      const LoweredLimit none{RLIMIT_NOFILE, 0, rank == 0 || rank == 3};
      world = world.shrink();
    };
    if (rank == 0 || rank == 3) return check_throws<BackendError>(shrink, {"in shrink"});
    shrink();
    check_works(world, {1, 2, 4, 5});
  });
}

TEST_CASE("a descriptor goes only to a client with the secret, and comes only from a server with the other") {
  using namespace tutti::detail;
  const SharedMemory memory = SharedMemory::create(1);
  *memory.data() = std::byte{7};
  const DescriptorServer server;
  const LocalSocket client;
  const auto fetch = [&](const DescriptorLocator& locator) {
    const DescriptorRequest request{client, locator};
    CHECK_FALSE(server.serve(memory.file()));
    REQUIRE(request.wait(Deadline{1min}));
    return request.take();
  };
  const auto [name, request_secret, reply_secret] = server.locator();
  CHECK_FALSE(fetch({name, request_secret + 2, reply_secret}));
  CHECK_FALSE(fetch({name, request_secret, reply_secret + 2}));
  CHECK(*SharedMemory{fetch(server.locator()), 1}.data() == std::byte{7});

  REQUIRE(send_to_server(client, {name, 0, 0}, "from a stranger"));
  REQUIRE(send_to_server(client, server.locator(), "from a rank"));
  CHECK(server.serve(memory.file()) == "from a rank");
}

TEST_CASE("waiting ranks share the search for a dead one, and one alone finds it too") {
  using namespace tutti::detail;
  constexpr int ranks = shm::max_ranks;
  const std::size_t bytes = shm::ShmLayout::bytes_for(ranks);
  const SharedMemory memory = SharedMemory::create(bytes);
  const auto living = std::make_shared<LocalSocket>();
  std::optional<LocalSocket> dying{std::in_place};
  shm::Members members{{.size = ranks, .world_ranks = counting(ranks, 0)},
                       std::vector(ranks, shm::Members::Address{living->name(), 0}),
                       living};
  members.addresses[200].socket = dying->name();
  std::deque<shm::ShmContext> waiters;
  for (; members.info.rank < 4; ++members.info.rank)
    waiters.emplace_back(members, SharedMemory{memory.file(), bytes});

  for (int period = 0; period < 5; ++period) {
    for (const shm::ShmContext& waiter : waiters) waiter.take_turn_looking_for_deaths();
  }
  CHECK(waiters[0].layout.control().probes == 5 * 64);
  CHECK_FALSE(waiters[0].has_failed());
  dying.reset();
  for (int period = 0; period < 4; ++period) waiters[3].take_turn_looking_for_deaths();
  REQUIRE(waiters[0].has_failed());
  check_mentions(waiters[0].failure().message, {"rank 200 of", "died"});
}

TEST_CASE("under a CPU quota that is below the ranks, they sleep in place of spinning") {
  using namespace tutti::detail;
  const auto policy_of_four_ranks = [](const std::optional<CpuQuota>& quota) {
    const auto cpus = std::make_unique<shm::SharedCpuSet>();
    for (int rank = 0; rank < 4; ++rank) cpus->add_quota(quota);
    return shm::WaitPolicy::of(*cpus, 4);
  };
  const shm::WaitPolicy unlimited = policy_of_four_ranks(std::nullopt);
  const shm::WaitPolicy throttled = policy_of_four_ranks(CpuQuota{.cpus = 3});
  CHECK(policy_of_four_ranks(CpuQuota{.cpus = 4}).busy_period == unlimited.busy_period);
  CHECK((!throttled.spins && throttled.busy_period * 10 < unlimited.busy_period));
}
