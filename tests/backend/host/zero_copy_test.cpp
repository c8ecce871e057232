// Calls on Host that read a peer's input where it lies.
#include <algorithm>
#include <numeric>

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <tutti/backend/shm/peer_memory.hpp>

#include "faults/faults.hpp"

using namespace faults;
using namespace support;
namespace shm = tutti::detail::shm;

namespace {

/// Elements of one rank's part: enough for CMA, in `rows` rows, and no whole number of pages.
constexpr std::size_t rows = 3;
constexpr std::size_t part = shm::PeerMemory::min_cma_bytes / sizeof(int) + 7;
static_assert(part % rows == 0);

int element(std::size_t rank, std::size_t index) { return static_cast<int>(rank * 10'000'000 + index); }

/// Runs every call from `in` to `out`, which have a part for each rank, and compares with plain loops.
void check_all_calls(const Comm& world, std::span<int> in, std::span<int> out, bool along_rows) {
  const auto ranks = static_cast<std::size_t>(world.size());
  const auto own = static_cast<std::size_t>(world.rank());
  const int root = world.size() - 1;
  const bool is_root = world.rank() == root;
  const std::size_t height = along_rows ? rows : 1;
  const std::size_t run = part / height;
  const auto whole = [&](std::span<int> values) { return tutti::view(values, {height, run * ranks}); };
  const auto one_part = [&](std::span<int> values) { return tutti::view(values.first(part), {height, run}); };
  const auto in_whole = [&](std::size_t rank, std::size_t index) {
    return (index / run * ranks + rank) * run + index % run;
  };
  const auto sum = [&](std::size_t index) { return element(ranks * (ranks - 1) / 2, ranks * index); };
  const auto joined = [&](std::size_t index) {
    return element(index / run % ranks, index / run / ranks * run + index % run);
  };
  const auto check_out = [&](const char* call, std::size_t count,
                             const std::function<int(std::size_t)>& expected) {
    std::size_t right = 0;
    while (right < count && out[right] == expected(right)) ++right;
    INFO(call);
    CHECK(right == count);
    std::ranges::fill(out, -1);
  };
  constexpr tutti::Dim columns{1};
  std::iota(in.begin(), in.end(), element(own, 0));

  tutti::broadcast(world, in, out, root);
  check_out("broadcast", out.size(), [&](std::size_t index) { return element(ranks - 1, index); });
  tutti::all_gather(world, one_part(in), whole(out), columns);
  check_out("all_gather", out.size(), joined);
  tutti::gather(world, one_part(in), whole(out), root, columns);
  check_out("gather", is_root ? out.size() : 0, joined);
  tutti::scatter(world, whole(in), one_part(out), root, columns);
  check_out("scatter", part, [&](std::size_t index) { return element(ranks - 1, in_whole(own, index)); });
  tutti::all_to_all(world, whole(in), tutti::view(out, {height * ranks, run}), columns, tutti::Dim{0});
  check_out("all_to_all", out.size(),
            [&](std::size_t index) { return element(index / part, in_whole(own, index % part)); });
  tutti::reduce_scatter(world, whole(in), one_part(out), columns);
  check_out("reduce_scatter", part, [&](std::size_t index) { return sum(in_whole(own, index)); });
  tutti::reduce(world, in, out, root);
  check_out("reduce", is_root ? out.size() : 0, sum);
  {
    tutti::Group group{world};
    tutti::send(group, in, (world.rank() + 1) % world.size());
    tutti::recv(group, out, (world.rank() + root) % world.size());
  }
  check_out("send", out.size(), [&](std::size_t index) { return element((own + ranks - 1) % ranks, index); });

  const auto from_input = [&] { std::ranges::copy(in, out.begin()); };
  const std::span<int> own_part = out.subspan(own * part, part);
  from_input();
  tutti::broadcast(world, out, root);
  check_out("broadcast in place", out.size(), [&](std::size_t index) { return element(ranks - 1, index); });
  from_input();
  tutti::all_gather(world, own_part, out);
  check_out("all_gather in place", out.size(),
            [&](std::size_t index) { return element(index / part, index); });
  from_input();
  tutti::all_to_all(world, out);
  check_out("all_to_all in place", out.size(),
            [&](std::size_t index) { return element(index / part, own * part + index % part); });
  from_input();
  tutti::reduce(world, out, root);
  check_out("reduce in place", out.size(),
            [&](std::size_t index) { return is_root ? sum(index) : element(own, index); });
  from_input();
  tutti::reduce_scatter(world, out, own_part);
  check_out("reduce_scatter in place", out.size(),
            [&](std::size_t index) { return index / part == own ? sum(index) : element(own, index); });
}

/// A tuner stages its first call, and tries CMA in its second.
void check_all_calls_twice(const Comm& world) {
  std::vector<int> in(part * static_cast<std::size_t>(world.size())), out(in.size());
  for (int pass = 0; pass < 2; ++pass) check_all_calls(world, in, out, false);
}

/// Makes `process_vm_readv` end the process, as a service's filter may.
bool forbid_cma() {
  sock_filter program[] = {{BPF_LD | BPF_W | BPF_ABS, 0, 0, offsetof(seccomp_data, nr)},
                           {BPF_JMP | BPF_JEQ | BPF_K, 0, 1, SYS_process_vm_readv},
                           {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_KILL_PROCESS},
                           {BPF_RET | BPF_K, 0, 0, SECCOMP_RET_ALLOW}};
  const sock_fprog filter{std::size(program), program};
  return ::prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         ::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0;
}

/// "S" if it sleeps, and "T" if it is stopped.
std::string state_of(pid_t process) {
  std::string id, name, state;
  std::ifstream{tutti::detail::text({"/proc/", process, "/stat"})} >> id >> name >> state;
  return state;
}

}  // namespace

TEST_CASE(
    "every call is right on symmetric buffers, at offsets that differ, and if one rank's are ordinary") {
  const int ranks = GENERATE(2, 3);
  on_world(ranks, [](Comm& world) {
    const std::size_t count = part * static_cast<std::size_t>(world.size());
    auto inputs = tutti::allocate_symmetric<int>(world, count + 2);
    auto outputs = tutti::allocate_symmetric<int>(world, count);
    std::vector<int> ordinary(count);
    const std::span<int> in{inputs.data() + world.rank(), count};
    const std::span<int> out{outputs.data(), count};
    for (const bool along_rows : {false, true}) {
      check_all_calls(world, in, out, along_rows);
      check_all_calls(world, world.rank() == 0 ? ordinary : in, out, along_rows);
    }
    if (world.rank() == 0)
      static_cast<void>(decltype(inputs){std::move(inputs)});  // it cannot read that window now
    check_all_calls(world, world.rank() == 0 ? ordinary : in, out, false);
  });
}

TEST_CASE("a broadcast in place writes only its outputs, wherever each lies") {
  const int ranks = GENERATE(2, 4);
  on_world(ranks, [](Comm& world) {
    constexpr std::size_t margin = 1500;
    const auto check_in = [&](std::span<int> memory) {
      const std::size_t offset = 1 + 333 * static_cast<std::size_t>(world.rank());
      std::vector<int> expected(memory.size(), -1);
      std::iota(&expected[offset], &expected[offset + part], 0);
      std::ranges::fill(memory, -1);
      if (world.rank() == 0) std::ranges::copy(expected, memory.begin());
      tutti::broadcast(world, memory.subspan(offset, part), 0);
      CHECK(std::ranges::equal(memory, expected));
    };
    auto first = tutti::allocate_symmetric<int>(world, part + margin);
    auto second = tutti::allocate_symmetric<int>(world, part + margin);
    std::vector<int> ordinary(part + margin);
    check_in(first);
    check_in(world.rank() == 1 ? std::span<int>{ordinary} : first);
    const std::span<int> in_either = world.rank() == 1 ? second : first;
    check_in(in_either);
    if (world.rank() == 0)
      static_cast<void>(decltype(second){std::move(second)});  // it cannot write there now
    check_in(in_either);
  });
}

TEST_CASE("once a symmetric broadcast has thrown, a late root does not write to its array", "[faults]") {
  const Gate gate;
  const auto body = [&](Comm& world) {
    const auto root = static_cast<pid_t>(tutti::all_reduce_value(world, world.rank() * ::getpid()));
    auto array = tutti::allocate_symmetric<int>(world, part);
    std::ranges::fill(array, world.rank());
    if (world.rank() == 1) {
      gate.arrive();
      check_throws<tutti::PeerError>([&] { tutti::broadcast(world, array, 1); }, {"out of patience"});
      return gate.meet(3);
    }
    gate.await(1);
    REQUIRE(eventually([&] { return state_of(root) == "S"; }));  // in the call
    ::kill(root, SIGSTOP);
    REQUIRE(eventually([&] { return state_of(root) == "T"; }));
    const std::jthread supervisor{[&] {
      eventually([&] { return std::atomic_ref{array[0]}.load() == 1; });
      world.abort("out of patience");
    }};
    check_throws<tutti::PeerError>([&] { tutti::broadcast(world, array, 1); });
    CHECK((array[0] == 1 && array[part - 5000] == 0));  // the root's share is missing
    std::ranges::fill(array, 7);
    ::kill(root, SIGCONT);
    gate.meet(3);
    CHECK(static_cast<std::size_t>(std::ranges::count(array, 7)) == array.size());
  };
  on_world(2, body, with_long_timeout(false));
}

TEST_CASE("every call is right on ordinary buffers, also if a seccomp filter forbids one rank CMA") {
  const int filtered = GENERATE(-1, 0, 1);
  on_world(3, [&](Comm& world) {
    if (world.rank() == filtered) REQUIRE(forbid_cma());
    check_all_calls_twice(world);
  });
}

TEST_CASE("ranks stage a call again if the system refuses a read") {
  on_world(3, [&](Comm& world) {
    if (world.rank() == 2) REQUIRE(::prctl(PR_SET_DUMPABLE, 0) == 0);
    if (world.rank() == 1 && ::geteuid() == 0) REQUIRE(::seteuid(65'534) == 0);  // root may read any process
    check_all_calls_twice(world);
  });
}

TEST_CASE("CMA takes nothing from a process that only has the peer's id") {
  using namespace tutti::detail;
  const auto socket = std::make_shared<LocalSocket>();
  const shm::Members members{
      {.size = 2}, {{socket->name(), ::getpid()}, {socket->name() + 1, ::getpid()}}, socket};
  const std::vector<int> in = counting(part, 0);
  std::vector<int> out(part);
  shm::PeerMemory memory{members};
  const shm::Offer offer = memory.offer(region_of(in), part * sizeof(int));
  SKIP_UNLESS(memory.read(0, offer, {}, region_of(out), {}), "this system allows no CMA");
  CHECK(std::ranges::equal(in, out));
  CHECK_FALSE(memory.read(1, offer, {}, region_of(out), {}));
  CHECK_FALSE(memory.may_use_cma(region_of(out), part * sizeof(int)));
}

TEST_CASE("a symmetric input is read while its rank is stopped", "[faults]") {
  using Call = std::function<void(const Comm&, std::span<int>, std::span<int>)>;
  const Call calls[] = {
      [](const Comm& comm, std::span<int> in, std::span<int> out) { tutti::broadcast(comm, in, out, 1); },
      [](const Comm& comm, std::span<int> in, std::span<int> out) { tutti::all_to_all(comm, in, out); },
      [](const Comm& comm, std::span<int> in, std::span<int> out) {
        tutti::reduce_scatter(comm, in, out.last(out.size() / 2));
      },
      [](const Comm& comm, std::span<int> in, std::span<int> out) {
        comm.rank() == 1 ? tutti::send(comm, in, 0) : tutti::recv(comm, out, 1);
      },
  };
  const Gate ready;
  const auto body = [&](Comm& world) {
    int arrivals = 0;
    const auto sender = static_cast<pid_t>(tutti::all_reduce_value(world, world.rank() * ::getpid()));
    auto in = tutti::allocate_symmetric<int>(world, 6 * part);  // more than any slots hold
    auto out = tutti::allocate_symmetric<int>(world, in.size());
    std::ranges::fill(in, world.rank());
    for (const Call& call : calls) {
      std::ranges::fill(out, 0);
      ++arrivals;
      if (world.rank() == 1) {
        ready.arrive();
        call(world, in, out);
        continue;
      }
      ready.await(arrivals);
      REQUIRE(eventually([&] { return state_of(sender) == "S"; }));  // in the call
      ::kill(sender, SIGSTOP);
      const std::jthread receiver{[&] { call(world, in, out); }};
      CHECK(eventually([&] { return std::atomic_ref{out[out.size() - 1]}.load() == 1; }));
      ::kill(sender, SIGCONT);
    }
  };
  on_world(2, body, with_long_timeout(false));
}
