// init_all, and init through the caller's store.
#include <fstream>
#include <future>

#include "fixtures.hpp"

#ifdef SUITE_ON_NCCL
#include "support/shared_gpu.hpp"
#endif

using namespace support;
using namespace std::chrono_literals;
using tutti::ArgumentError;

namespace {

/// A file for each key.
struct FileStore {
  std::filesystem::path folder;
  bool replaces = false;

  void set(const std::string& key, const std::string& value) const {
    if (!replaces && std::filesystem::exists(folder / key)) throw std::logic_error{key + " is set already"};
    const auto draft = folder / (key + "~" + std::to_string(::getpid()));
    std::ofstream{draft} << value;
    std::filesystem::rename(draft, folder / key);
  }

  [[nodiscard]] std::string get(const std::string& key) const {
    std::string value;
    while (!(std::ifstream{folder / key} >> value)) ::usleep(1000);
    return value;
  }
};

template <class B>
concept StartsEmbedded =
    requires { tutti::init_all<B>(2); } || requires(FileStore store) { tutti::init<B>(store); };

}  // namespace

static_assert(StartsEmbedded<Backend> == !on_mpi);
static_assert(tutti::KeyValueStore<const FileStore&> && !tutti::KeyValueStore<tutti::Options>);

#ifndef SUITE_ON_MPI

namespace {

Comm start_through(const FileStore& store, tutti::Options options = {}) {
#ifdef SUITE_ON_NCCL
  options = share_gpus_if_few(options);
#endif
  options.name = "through the store";
  return tutti::init<Backend>(store, options);
}

/// How many ranks one process can have.
int count_devices() {
  const Shared<int> devices;
  *devices = 256;
#ifdef SUITE_ON_NCCL
  tutti::on_ranks(1, [&] { REQUIRE(cudaGetDeviceCount(&*devices) == cudaSuccess); });
#endif
  return *devices;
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

    std::vector<Comm> ranks = tutti::init_all<Backend>(2, {.name = "mine"});
    REQUIRE(ranks.size() == 2);
    CHECK((ranks[1].rank() == 1 && ranks[1].size() == 2 && ranks[1].name() == "mine"));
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

TEST_CASE("ranks meet through the caller's store, which may be used again", "[launch]") {
  const ScratchFolder scratch;
  tutti::on_ranks(2, [&] {
    const int rank = std::atoi(std::getenv("RANK"));
    ::setenv("MASTER_PORT", "7", 1);
    Comm world = start_through({scratch.path}, {.rank = rank, .size = 2});
    check_world(world, rank, 2);
    if (rank == 0) ::usleep(50'000);  // so that the other finds the first world's keys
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
    check_throws<tutti::BackendError>([&] { start_through({scratch.path}, {.rank = 0, .size = 2}); },
                                      {"is set already", "init"});
    check_throws<ArgumentError>([&] { start_through(store, {.port = 7}); },
                                {"take no Options::address or port"});
  });
  tutti::on_ranks(2, [&] {
    check_throws<ArgumentError>([&] { start_through(store, {.token = std::getenv("RANK")}); },
                                {"rank 1 has another key", "export TUTTI_TOKEN="});
  });
}

#endif
