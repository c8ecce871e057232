#include "suite.hpp"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <optional>
#include <thread>

#include <tutti/os/environment.hpp>

#ifdef SUITE_ON_NCCL
#include "shared_gpu.hpp"
#elif defined(SUITE_ON_MPI)
#include "mpirun.hpp"
#endif

namespace support {

#ifdef SUITE_ON_NCCL

Comm start(const tutti::Options& options) {
  // NCCL reads its variables once, so they must suit the whole job even if this communicator is smaller.
  if (options.size == 1) share_gpus_if_few({});
  return tutti::init<Backend>(share_gpus_if_few(options));
}

int count_devices() {
  const Shared<int> devices;
  tutti::on_ranks(1, [&] { REQUIRE(cudaGetDeviceCount(&*devices) == cudaSuccess); });
  return *devices;
}

bool reduces_float8() {
  const Shared<bool> has_old_gpu;
  tutti::on_ranks(1, [&] {  // ranks cannot be forked from a process that has used CUDA
    int devices = 0;
    REQUIRE(cudaGetDeviceCount(&devices) == cudaSuccess);
    for (int device = 0; device < devices; ++device) {
      int major = 0;
      REQUIRE(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device) == cudaSuccess);
      if (major < 9) *has_old_gpu = true;
    }
  });
  return !*has_old_gpu && NCCL_VERSION_CODE >= NCCL_VERSION(2, 24, 0);
}

Stream::Stream() { REQUIRE(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking) == cudaSuccess); }
Stream::~Stream() { cudaStreamDestroy(stream_); }
void Stream::synchronize() const { REQUIRE(cudaStreamSynchronize(stream_) == cudaSuccess); }

void Stream::delay() const {
  const auto sleep = [](void*) { std::this_thread::sleep_for(std::chrono::milliseconds{60}); };
  REQUIRE(cudaLaunchHostFunc(stream_, sleep, nullptr) == cudaSuccess);
}

#else

Comm start(const tutti::Options& options) {
#ifdef SUITE_ON_MPI
  join_mpirun();
#endif
  return tutti::init<Backend>(options);
}

int count_devices() { return 256; }
bool reduces_float8() { return true; }

Stream::Stream() = default;
Stream::~Stream() = default;
void Stream::synchronize() const {}
void Stream::delay() const {}

#endif

std::optional<int> requested_ranks() { return tutti::detail::env_int("TUTTI_TEST_RANKS", 1); }

std::vector<int> ranks_to_test(std::vector<int> usual) {
  if (const std::optional<int> ranks = requested_ranks()) usual = {*ranks};
  return usual;
}

tutti::Mesh mesh_to_test(tutti::Mesh mesh) {
  const int ranks = requested_ranks().value_or(1);
  if (ranks % ranks_of(mesh) == 0) mesh.dp *= ranks / ranks_of(mesh);
  return mesh;
}

std::vector<std::size_t> counts_around_thresholds(int ranks, std::size_t element_bytes) {
  const auto parts = static_cast<std::size_t>(ranks);
  std::vector<std::size_t> counts{0, 1};
  for (const std::size_t bytes :
       {envelope_bytes, envelope_bytes * parts, one_pass_bytes(ranks), slot_bytes, slot_bytes * parts}) {
    for (const std::size_t more : {std::size_t{0}, std::size_t{1}, parts})
      counts.push_back(bytes / element_bytes + more);
  }
  counts.push_back(5 * slot_bytes * parts / 2 / element_bytes + 7);
  std::ranges::sort(counts);
  counts.erase(std::unique(counts.begin(), counts.end()), counts.end());
  return counts;
}

Comm start_with_long_init(const tutti::Options& options) {
  tutti::Options for_init = options;
  for_init.timeout = std::chrono::minutes{1};
  if (!options.timeout || options.timeout >= for_init.timeout) return start(options);
  const Comm parent = start(for_init);
  return parent.split(0, 0, {.timeout = options.timeout, .name = parent.name()});
}

void on_world(int ranks, const std::function<void(Comm&)>& body, const tutti::Options& options,
              const tutti::TestOptions& test, tutti::Site site) {
  const auto with_world = [&] {
    Comm world = start_with_long_init(options);
    body(world);
  };
  tutti::on_ranks(ranks, with_world, test, site);
}

}  // namespace support
