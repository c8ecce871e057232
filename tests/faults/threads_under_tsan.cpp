// Host's protocol with threads as ranks, for ThreadSanitizer:
//
//   clang++ -std=c++20 -O1 -fsanitize=thread -Iinclude tests/faults/threads_under_tsan.cpp && ./a.out
#include <cstddef>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <map>
#include <mutex>
#include <span>
#include <thread>
#include <vector>

#include <sys/mman.h>
#include <sys/stat.h>

// The sanitizer knows memory by its address, so it sees races between ranks only if they share one mapping.
namespace {

struct Mapping {
  void* address = nullptr;
  int users = 0;
};

std::mutex mappings_mutex;
std::map<ino_t, Mapping> mappings;

void* map_once(void* hint, std::size_t bytes, int protection, int flags, int file, off_t offset) {
  struct stat facts{};
  if (fstat(file, &facts) != 0) return MAP_FAILED;
  const std::lock_guard lock{mappings_mutex};
  Mapping& mapping = mappings[facts.st_ino];
  if (mapping.users++ == 0) mapping.address = mmap(hint, bytes, protection, flags, file, offset);
  return mapping.address;
}

int unmap_last(void* address, std::size_t bytes) {
  const std::lock_guard lock{mappings_mutex};
  for (auto& [file, mapping] : mappings) {
    if (mapping.users == 0 || mapping.address != address) continue;
    if (--mapping.users == 0) return munmap(address, bytes);
  }
  return 0;
}

}  // namespace

#define mmap map_once
#define munmap unmap_last
#include <tutti/tutti.hpp>
#undef mmap
#undef munmap

namespace {

using Comm = tutti::Communicator<tutti::Host>;
using Values = std::vector<int>;

void expect(bool holds, const char* what) {
  if (holds) return;
  std::fprintf(stderr, "wrong: %s\n", what);
  std::_Exit(1);
}

/// Looks at the ends and the middle, which is enough to tell that the call ran, and is quick.
void expect_all(std::span<const int> values, int wanted, const char* what) {
  expect(values.front() == wanted && values[values.size() / 2] == wanted && values.back() == wanted, what);
}

int sum_of_ranks(const Comm& comm) { return comm.size() * (comm.size() - 1) / 2; }

/// Each call follows one whose ranks may have run ahead, so that buffers are reused as early as they can be.
void collectives(const Comm& comm, std::size_t count) {
  const int last = comm.size() - 1;
  const Values own(count, comm.rank());
  const Values parts(count * static_cast<std::size_t>(comm.size()), comm.rank());
  Values one(count);
  Values all(parts.size());
  const auto last_part = std::span{all}.last(count);

  tutti::all_reduce(comm, own, one);
  expect_all(one, sum_of_ranks(comm), "all_reduce");
  tutti::reduce(comm, own, one, last, tutti::max);
  if (comm.rank() == last) expect_all(one, last, "reduce");
  for (int root = 0; root <= last; ++root) {
    tutti::broadcast(comm, own, one, root);
    expect_all(one, root, "broadcast");
  }
  tutti::reduce_scatter(comm, parts, one);
  expect_all(one, sum_of_ranks(comm), "reduce_scatter");
  tutti::gather(comm, own, all, 0);
  if (comm.rank() == 0) expect_all(last_part, last, "gather");
  tutti::scatter(comm, parts, one, last);
  expect_all(one, last, "scatter");
  tutti::all_gather(comm, own, all);
  expect_all(last_part, last, "all_gather");
  tutti::all_to_all(comm, parts, all);
  expect_all(last_part, last, "all_to_all");
  tutti::barrier(comm);
}

void groups_and_transfers(const Comm& comm, const Comm& twin, std::size_t count) {
  const int next = (comm.rank() + 1) % comm.size();
  const int previous = (comm.rank() + comm.size() - 1) % comm.size();
  const Values own(count, comm.rank());
  Values received(count);
  std::vector<Values> small(3, Values(5, comm.rank()));
  {
    tutti::Group group{comm};
    tutti::send(group, own, next);
    tutti::recv(group, received, previous);
    tutti::all_reduce(group, small[0]);
    tutti::all_reduce(group, small[1]);
    tutti::all_reduce(group.with(twin), small[2]);
  }
  expect_all(received, previous, "a ring");
  for (const Values& values : small) expect_all(values, sum_of_ranks(comm), "a group");

  for (int message = 0; message < 6 && comm.rank() < 2; ++message)
    comm.rank() == 0 ? tutti::send(comm, own, 1) : tutti::recv(comm, received, 0);
  if (comm.rank() == 1) expect_all(received, 0, "recv");
}

void asynchronous(const Comm& comm, const Comm& twin, std::size_t count) {
  std::vector<Values> buffers(4, Values(count, comm.rank()));
  tutti::Work first = tutti::all_reduce(comm.async(), buffers[0]);
  tutti::Group group{twin.async()};
  tutti::all_reduce(group, buffers[1]);
  tutti::all_reduce(group.with(comm), buffers[2]);
  tutti::Work second = group.launch();
  tutti::all_reduce(comm, buffers[3]);
  while (!second.done()) std::this_thread::yield();
  first.wait();
  for (const Values& values : buffers) expect_all(values, sum_of_ranks(comm), "an asynchronous call");
}

void symmetric(const Comm& comm) {
  constexpr std::size_t count = 40'000;
  auto shared = tutti::allocate_symmetric<int>(comm, count);
  Values plain(count);
  for (int round = 0; round < 4; ++round) {
    // In the last round one rank's buffer is ordinary, so all must take the ordinary way.
    const std::span<int> buffer{round == 3 && comm.rank() == 0 ? plain.data() : shared.data(), count};
    std::ranges::fill(buffer, comm.rank() + round);
    tutti::all_reduce(comm, buffer);
    expect_all(buffer, sum_of_ranks(comm) + round * comm.size(), "symmetric memory");
  }
}

template <std::derived_from<tutti::Error> Expected>
void expect_failure(const std::function<void()>& action, const char* what) {
  try {
    action();
    expect(false, what);
  } catch (const Expected&) {  // NOLINT(bugprone-empty-catch): as it should
  }
}

void failures(const Comm& comm) {
  Values uneven(comm.rank() == 0 ? 8 : 9);
  expect_failure<tutti::MismatchError>([&] { tutti::all_reduce(comm, uneven); }, "a mismatch");
  const Comm all = comm.shrink();
  if (all.rank() == 0) return all.abort("enough");
  expect_failure<tutti::PeerError>([&] { tutti::barrier(all); }, "an abort");
  const Comm rest = all.shrink();
  expect(tutti::all_reduce_value(rest, 1) == comm.size() - 1, "a shrink");
}

void run_rank(int rank, int ranks) {
  const Comm world =
      tutti::init<tutti::Host>({.timeout = std::chrono::minutes{2}, .rank = rank, .size = ranks});
  const Comm twin = world.split(0);
  // In an envelope, in one pass, in two passes, and in several chunks.
  for (const std::size_t count : {2U, 500U, 9000U, 80'000U}) {
    for (int repeat = 0; repeat < (count < 1000 ? 20 : 2); ++repeat) {
      collectives(world, count);
      groups_and_transfers(world, twin, count);
      asynchronous(world, twin, count);
    }
  }
  symmetric(world);
  tutti::barrier(twin);
  failures(twin);
}

}  // namespace

int main() {
  for (const int ranks : {2, 3, 4}) {
    std::vector<std::jthread> threads;
    threads.reserve(static_cast<std::size_t>(ranks));
    for (int rank = 0; rank < ranks; ++rank) threads.emplace_back(run_rank, rank, ranks);
  }
  expect(!mappings.empty(), "the ranks did not share their mappings");
}
