// The simulator itself, through NCCL's own API.
#include <nccl.h>
#include <netinet/in.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <future>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include <tutti/catch2.hpp>

#include "support/simulator/control.hpp"
#include "support/simulator/functions.hpp"

namespace {

#define SUCCEEDS(call) REQUIRE(static_cast<int>(call) == 0)

constexpr int ranks = 3;
constexpr std::size_t count = 1024;

/// One rank's stream and buffer, which holds `count` times its rank plus one.
class Device {
 public:
  explicit Device(int rank) : rank_{rank} {
    void* memory = nullptr;
    const std::vector values(count, static_cast<float>(rank + 1));
    cudaSetDevice(rank);
    cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking);
    ncclMemAlloc(&memory, count * sizeof(float));
    data = static_cast<float*>(memory);
    cudaMemcpyAsync(data, values.data(), count * sizeof(float), cudaMemcpyDefault, stream);
  }

  [[nodiscard]] ncclResult_t all_reduce(ncclComm_t comm, ncclRedOp_t op = ncclSum) const {
    return ncclAllReduce(data, data, count, ncclFloat, op, comm, stream);
  }

  [[nodiscard]] float last() const {
    float value = 0;
    cudaSetDevice(rank_);
    cudaMemcpyAsync(&value, data + count - 1, sizeof value, cudaMemcpyDefault, stream);
    return value;
  }

  cudaStream_t stream = nullptr;
  float* data = nullptr;

 private:
  int rank_;
};

ncclResult_t await(ncclComm_t comm) {
  ncclResult_t state = ncclInProgress;
  while (ncclCommGetAsyncError(comm, &state) == ncclSuccess && state == ncclInProgress) usleep(200);
  return state;
}

bool accepted(ncclResult_t result) { return result == ncclSuccess || result == ncclInProgress; }

ncclUniqueId new_id() {
  ncclUniqueId id{};
  SUCCEEDS(ncclGetUniqueId(&id));
  return id;
}

/// Runs `body(rank)` on a thread for each rank, and returns the results.
template <std::invocable<int> Body>
auto on_threads(Body body) {
  std::vector<std::future<decltype(body(0))>> threads;
  for (int rank = 0; rank < ranks; ++rank) threads.push_back(std::async(std::launch::async, body, rank));
  std::vector<decltype(body(0))> results;
  for (auto& thread : threads) results.push_back(thread.get());
  return results;
}

/// CUDA does not survive a fork, so the tests' own process must not use it.
void in_a_fork(const std::function<void()>& body) { tutti::on_ranks(1, body); }

void provoke_a_warning() { CHECK(ncclGroupEnd() == ncclInvalidUsage); }

std::string beside_this_program(const char* name) {
  return std::filesystem::read_symlink("/proc/self/exe").replace_filename(name);
}

struct Ending {
  int status;
  std::string output;
};

/// Runs one of this program's hidden tests with another library for NCCL.
Ending run_with_library(const std::string& library) {
  const std::string command =
      "TUTTI_SIMULATOR_NCCL='" + library + "' /proc/" + std::to_string(getpid()) + "/exe '[.version]' 2>&1";
  FILE* const pipe = popen(command.c_str(), "r");
  std::string output;
  for (int byte = 0; (byte = std::fgetc(pipe)) != EOF;) output += static_cast<char>(byte);
  return {WEXITSTATUS(pclose(pipe)), output};
}

}  // namespace

TEST_CASE("NCCL's listeners are on loopback, where no connection for another's port reaches them") {
  in_a_fork([] {
    const auto listen = [] {
      sockaddr_in address{};
      std::memcpy(&address, new_id().internal + sizeof(std::uint64_t),
                  sizeof address);  // after a magic number
      REQUIRE(address.sin_family == AF_INET);
      return ntohl(address.sin_addr.s_addr);
    };
    const std::set hosts{listen(), listen(), listen()};
    CHECK(hosts.size() > 1);
    for (const in_addr_t host : hosts) CHECK((host >> 24 == IN_LOOPBACKNET && host != INADDR_LOOPBACK));
  });
}

TEST_CASE("one thread drives the communicators of ncclCommInitAll") {
  in_a_fork([] {
    std::array<ncclComm_t, ranks> comms{};
    SUCCEEDS(ncclCommInitAll(comms.data(), ranks, nullptr));
    const std::array devices{Device{0}, Device{1}, Device{2}};
    std::array<ncclWindow_t, ranks> windows{};
    std::array<ncclRedOp_t, ranks> halved{};
    const auto for_each_rank = [&](auto call) {
      SUCCEEDS(ncclGroupStart());
      for (std::size_t rank = 0; rank < ranks; ++rank) SUCCEEDS(call(rank));
      SUCCEEDS(ncclGroupEnd());
    };
    for_each_rank([&](std::size_t rank) {
      return ncclCommWindowRegister(comms[rank], devices[rank].data, count * sizeof(float), &windows[rank],
                                    NCCL_WIN_COLL_SYMMETRIC);
    });
    for_each_rank([&](std::size_t rank) {
      float half = 0.5;
      return ncclRedOpCreatePreMulSum(&halved[rank], &half, ncclFloat, ncclScalarHostImmediate, comms[rank]);
    });
    for_each_rank([&](std::size_t rank) { return devices[rank].all_reduce(comms[rank], halved[rank]); });
    for (std::size_t rank = 0; rank < ranks; ++rank) {
      CHECK(devices[rank].last() == 3);
      CHECK(windows[rank] != nullptr);
      SUCCEEDS(ncclRedOpDestroy(halved[rank], comms[rank]));
      SUCCEEDS(ncclCommWindowDeregister(comms[rank], windows[rank]));
      SUCCEEDS(ncclMemFree(devices[rank].data));
    }
    for_each_rank([&](std::size_t rank) { return ncclCommFinalize(comms[rank]); });
    for (ncclComm_t comm : comms) SUCCEEDS(ncclCommDestroy(comm));
  });
}

TEST_CASE("ranks that are threads split, register and reduce, blocking or not") {
  const int blocking = GENERATE(1, 0);
  in_a_fork([&] {
    const ncclUniqueId id = new_id();
    const std::vector<float> sums = on_threads([&](int rank) {
      const Device device{rank};
      ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
      config.blocking = blocking;
      ncclComm_t world = nullptr;
      ncclComm_t part = nullptr;
      void* registration = nullptr;
      const auto finishes = [](ncclResult_t result, const ncclComm_t& comm) {
        return accepted(result) && await(comm) == ncclSuccess;
      };
      const bool launched = finishes(ncclCommInitRankConfig(&world, ranks, id, rank, &config), world) &&
                            finishes(ncclCommSplit(world, rank % 2, 0, &part, nullptr), world) &&
                            finishes(ncclCommRegister(part, device.data, 4096, &registration), part) &&
                            finishes(device.all_reduce(part), part);
      const float sum = device.last();
      const bool ended = ncclCommDeregister(part, registration) == ncclSuccess &&
                         ncclCommDestroy(part) == ncclSuccess && ncclCommDestroy(world) == ncclSuccess;
      return launched && ended ? sum : -1;
    });
    CHECK(sums == std::vector<float>{4, 2, 4});
  });
}

TEST_CASE("real NCCL holds a communicator for as long as a graph has its work") {
  static std::atomic<int> retained = 0;
  in_a_fork([] {
    simulator::observe_cuda_calls([](simulator::CudaCall call) {
      retained += std::string_view{call.name} == "cudaGraphRetainUserObject";
    });
    const ncclUniqueId id = new_id();
    const std::vector<float> sums = on_threads([&](int rank) {
      const Device device{rank};
      ncclComm_t comm = nullptr;
      cudaGraph_t graph = nullptr;
      cudaGraphExec_t executable = nullptr;
      ncclCommInitRank(&comm, ranks, id, rank);
      cudaStreamBeginCapture(device.stream, cudaStreamCaptureModeThreadLocal);
      if (device.all_reduce(comm) != ncclSuccess) return -1.0F;
      cudaStreamEndCapture(device.stream, &graph);
      cudaGraphInstantiate(&executable, graph);
      for (int replay = 0; replay < 2; ++replay) cudaGraphLaunch(executable, device.stream);
      const float sum = device.last();
      cudaGraphExecDestroy(executable);
      cudaGraphDestroy(graph);
      return ncclCommDestroy(comm) == ncclSuccess ? sum : -1;
    });
    CHECK(sums == std::vector<float>(ranks, 18));
    CHECK(retained == ranks);
  });
}

TEST_CASE("another thread can abort an init whose peer never comes", "[faults]") {
  in_a_fork([] {
    const ncclUniqueId id = new_id();
    ncclComm_t comm = nullptr;
    auto init =
        std::async(std::launch::async, [&] { return ncclCommInitRankConfig(&comm, 2, id, 0, nullptr); });
    while (__atomic_load_n(&comm, __ATOMIC_ACQUIRE) == nullptr || simulator::idle_polls() < 50) usleep(200);
    SUCCEEDS(ncclGroupStart());
    SUCCEEDS(ncclCommAbort(comm));
    CHECK(!accepted(init.get()));
    SUCCEEDS(ncclGroupEnd());
  });
}

TEST_CASE("a write to a communicator that NCCL has freed is noticed") {
  const bool writes = GENERATE(false, true);
  const std::string failure = tutti::detail::TestRanks{1, {}}.run([&] {
    ncclComm_t comm = nullptr;
    SUCCEEDS(ncclCommInitRank(&comm, 1, new_id(), 0));
    SUCCEEDS(ncclCommDestroy(comm));
    if (writes) reinterpret_cast<char*>(comm)[100] = 1;
    simulator::check_freed_memory();
  });
  CAPTURE(failure);
  CHECK((writes ? failure.find("signal 11") != failure.npos : failure.empty()));
}

TEST_CASE("so is a write to a small block that NCCL has freed") {
  const bool writes = GENERATE(false, true);
  const std::string failure = tutti::detail::TestRanks{1, {}}.run([&] {
    simulator::Functions heap;
    simulator::add_heap_functions(heap);
    void* const block = reinterpret_cast<void* (*)(std::size_t)>(heap.find("malloc"))(200);
    reinterpret_cast<void (*)(void*)>(heap.find("free"))(block);
    if (writes) static_cast<char*>(block)[100] = 1;
    simulator::check_freed_memory();
  });
  CAPTURE(failure);
  CHECK((writes ? failure.find("signal 6") != failure.npos : failure.empty()));
}

TEST_CASE("a warning from NCCL fails the rank of a healthy test") {
  const std::string failure = tutti::detail::TestRanks{1, {}}.run(provoke_a_warning);
  CAPTURE(failure);
  CHECK(failure.find("NCCL warned in a test") != failure.npos);
  CHECK(failure.find("not in a group call") != failure.npos);
}

TEST_CASE("a warning from NCCL passes in a test of faults", "[faults]") { in_a_fork(provoke_a_warning); }

TEST_CASE("a rank asks for NCCL's version", "[.version]") {
  in_a_fork([] {
    int version = 0;
    ncclGetVersion(&version);
  });
}

TEST_CASE("a library that cannot be simulated is a skip with the reason") {
  const auto [library, reason] = GENERATE(table<std::string, std::string>({
      {"/nowhere/libnccl.so.2", "NCCL cannot be loaded"},
      {beside_this_program("libstripped.so"), "is stripped"},
      {beside_this_program("libunknown_call.so"), "calls cudaInventedLater, which the simulated GPU lacks"},
  }));
  const Ending ending = run_with_library(library);
  CAPTURE(ending.output);
  CHECK(ending.status == 77);
  CHECK(ending.output.find(reason) != std::string::npos);
}
