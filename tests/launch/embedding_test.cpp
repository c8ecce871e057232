// init_all, and init through the caller's store.
#include <future>

#include "file_store.hpp"
#include "fixtures.hpp"

#ifdef SUITE_ON_NCCL
#include "support/shared_gpu.hpp"
#endif

using namespace support;
using namespace std::chrono_literals;
using tutti::ArgumentError;

namespace {

template <class B>
concept StartsEmbedded =
    requires { tutti::init_all<B>(2); } || requires(FileStore store) { tutti::init<B>(store); };

}  // namespace

static_assert(StartsEmbedded<Backend> == !on_mpi);
static_assert(tutti::KeyValueStore<const FileStore&> && !tutti::KeyValueStore<tutti::Options>);

#ifndef SUITE_ON_MPI

namespace {

/// With one GPU, `init` gives it to all ranks.
void share_gpus() {
#ifdef SUITE_ON_NCCL
  share_gpus_if_few({});
#endif
}

/// Leaves behind what a rank 0 does that is killed while it waits.
struct BrokenStore : FileStore {
  [[noreturn]] static std::string get(const std::string& /*key*/) {
    throw std::runtime_error{"the store is down"};
  }
};

Comm start_through(const FileStore& store, const tutti::Options& options = {}) {
  return tutti::init<Backend>(store, options);
}

}  // namespace

TEST_CASE("init_all makes a private world, for a thread each or for one thread", "[launch]") {
  const int devices = count_devices();
  SKIP_UNLESS(devices >= 2, "it needs two GPUs");
  tutti::on_ranks(1, [&] {
    for (const char* name : {"RANK", "WORLD_SIZE", "MASTER_PORT", "TUTTI_JOB_ID", "TUTTI_TOKEN"})
      ::setenv(name, "", 1);
    check_throws<ArgumentError>([] { static_cast<void>(tutti::init_all<Backend>(0)); },
                                {"number of ranks is 0"});
    check_throws<ArgumentError>([&] { static_cast<void>(tutti::init_all<Backend>(devices + 1)); },
                                {std::to_string(devices + 1), std::to_string(devices)});
    check_throws<ArgumentError>([] { static_cast<void>(tutti::init_all<Backend>(2, {.port = 7})); },
                                {"port"});

    ::setenv("TUTTI_TIMEOUT", "60", 1);
    std::vector<tutti::Communicator<Backend>> ranks = tutti::init_all<Backend>(2);
    REQUIRE(ranks.size() == 2);
    CHECK((ranks[1].rank() == 1 && ranks[1].size() == 2 && ranks[1].timeout() == 60s));
    CHECK((ranks[0].device() == 0 && ranks[1].device() == (on_host ? 0 : 1)));
    const auto sum_in_child = [](const Comm& comm) {
      return tutti::all_reduce_value(comm.split(0), comm.rank() + 1);
    };
    auto other = std::async(std::launch::async, sum_in_child, std::cref(ranks[1]));
    CHECK(sum_in_child(ranks[0]) == 3);
    CHECK(other.get() == 3);

    Array<int> values[] = {upload(ranks[0], counting(4, 0)), upload(ranks[1], counting(4, 10))};
    {
      tutti::Group group{ranks[0]};
      for (const Comm& comm : ranks) tutti::all_reduce(group.with(comm), values[comm.rank()]);
    }
    for (const Comm& comm : ranks) CHECK(download(comm, values[comm.rank()]) == std::vector{10, 12, 14, 16});
  });
}

TEST_CASE("threads that are ranks get their own pooled memory, and sets of them stay apart", "[launch]") {
  SKIP_UNLESS(count_devices() >= 2, "it needs two GPUs");
  // Both processes ask for both ranks, under the same launcher and at the same time.
  tutti::on_ranks(2, [] {
    const int process = std::atoi(std::getenv("RANK"));
    using Sum = std::shared_future<int>;
    const auto sum_on = [process](const char* name, int rank, int value, const Sum& earlier) {
      const Comm comm = tutti::init<Backend>(
          {.timeout = 60s, .name = name, .rank = rank, .size = 2, .device = on_host ? 0 : rank});
      const auto logits = tutti::MemoryBuffer<Backend>::instance().get<int>(comm, "logits", 4);
      tutti::copy(comm, std::vector(4, 100 * process + value), logits);
      if (earlier.valid()) earlier.wait();  // both GPUs' streams need the two communicators in one order
      tutti::all_reduce(comm, logits);
      return download(comm, logits)[3];
    };
    const Sum first = std::async(std::launch::async, sum_on, "a", 0, 1, Sum{});
    const Sum second = std::async(std::launch::async, sum_on, "a", 1, 2, Sum{});
    const Sum sums[] = {first, std::async(std::launch::async, sum_on, "b", 1, 20, second), second,
                        std::async(std::launch::async, sum_on, "b", 0, 10, first)};
    for (std::size_t index = 0; index < 4; ++index)
      CHECK(sums[index].get() == 200 * process + (index % 2 == 0 ? 3 : 30));
  });
}

TEST_CASE("ranks meet through the caller's store, whatever earlier attempts left there", "[launch]") {
  const ScratchFolder scratch;
  tutti::on_ranks(2, [&] {
    const int rank = std::atoi(std::getenv("RANK"));
    ::setenv("MASTER_PORT", "7", 1);
    const FileStore store{scratch.path};
    share_gpus();
    auto world = tutti::init<Backend>(store, {.rank = rank, .size = 2});
    check_world(world, rank, 2);
    const auto start_broken = [&] {
      static_cast<void>(tutti::init<Backend>(BrokenStore{{scratch.path, true}}));
    };
    if (rank == 0) check_throws<tutti::BackendError>(start_broken, {"the store is down", "init"});
    tutti::barrier(world);
    if (rank == 0) ::usleep(100'000);  // so that the other joins the round that was left open
    Comm again = start_through({scratch.path, true});
    check_world(again, rank, 2);
  });
}

TEST_CASE("a missing rank, another key or a broken store fails init through a store", "[launch]") {
  const ScratchFolder scratch;
  const FileStore store{scratch.path, true};
  tutti::on_ranks(1, [&] {
    for (const int rank : {1, 0, 1}) {
      check_throws<tutti::TimeoutError>(
          [&] { start_through(store, {.timeout = 50ms, .rank = rank, .size = 2}); },
          {"through the store within 50 ms"});
    }
    check_throws<ArgumentError>([&] { start_through(store, {.port = 7}); },
                                {"take no Options::address or port"});
  });
  tutti::on_ranks(2, [&] {
    check_throws<ArgumentError>([&] { start_through(store, {.token = std::getenv("RANK")}); },
                                {"rank 1 has another key", "export TUTTI_TOKEN="});
  });
}

#endif
