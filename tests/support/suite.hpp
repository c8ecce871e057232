#pragma once

// What the one suite needs to run on any back end. It is compiled once for each.

#include <algorithm>
#include <cstddef>
#include <functional>
#include <numeric>
#include <optional>
#include <span>
#include <vector>

#ifdef SUITE_ON_NCCL
#include <tutti/nccl.hpp>
#elif defined(SUITE_ON_MPI)
#include <tutti/mpi.hpp>
#else
#include <tutti/tutti.hpp>
#endif

#include "checks.hpp"

#if CATCH_VERSION_MAJOR >= 3
#include <catch2/generators/catch_generators_range.hpp>
#endif

/// Ends a test that does not apply, and says so in the report. Catch2 2 has no SKIP, so there it is a
/// warning.
#ifdef SKIP
#define SKIP_UNLESS(condition, reason) \
  if (!(condition)) SKIP(reason)
#else
#define SKIP_UNLESS(condition, reason) \
  if (!(condition)) return [] { WARN("SKIPPED: " reason); }()
#endif

/// The numbers of ranks of a test that holds for any. TUTTI_TEST_RANKS replaces them.
#define GENERATE_RANKS(...) GENERATE(from_range(support::ranks_to_test({__VA_ARGS__})))

namespace support {

/// TUTTI_TEST_RANKS, if it is set.
std::optional<int> requested_ranks();

std::vector<int> ranks_to_test(std::vector<int> usual);

/// `mesh`, with dp raised to fill TUTTI_TEST_RANKS if that is a multiple of its size.
tutti::Mesh mesh_to_test(tutti::Mesh mesh);

constexpr int ranks_of(const tutti::Mesh& mesh) { return mesh.ep * mesh.pp * mesh.dp * mesh.cp * mesh.tp; }

#ifdef SUITE_ON_NCCL
using Backend = tutti::Nccl;
#elif defined(SUITE_ON_MPI)
using Backend = tutti::Mpi;
#else
using Backend = tutti::Host;
#endif

#ifdef SUITE_ON_MPI
inline constexpr bool on_mpi = true;
#else
inline constexpr bool on_mpi = false;
#endif

/// Whether ranks can go on after one has died, and shrink. docs/mpi.md says that on Mpi they cannot.
inline constexpr bool survives_losses = !on_mpi;

using Comm = tutti::Communicator<Backend>;
template <tutti::Transferable T>
using Array = tutti::ArrayOn<T, Backend>;
inline constexpr bool on_host = Backend::memory == tutti::Memory::host;

/// `tutti::init`, with ranks sharing a GPU where there are too few, and on Mpi with an mpirun of their own.
Comm start(const tutti::Options& options = {});

/// The same, but `init` gets at least a minute, as NCCL needs seconds: a shorter timeout comes from a split.
Comm start_with_long_init(const tutti::Options& options);

/// Runs `body` on `ranks` processes, each with its communicator of the world from `start_with_long_init`.
void on_world(int ranks, const std::function<void(Comm&)>& body, const tutti::Options& options = {},
              const tutti::TestOptions& test = {}, tutti::Site site = tutti::Site::current());

/// How many ranks one process can have: the GPUs, or plenty on a CPU.
int count_devices();

/// Whether this NCCL and these GPUs can reduce 8-bit floats. Host and Mpi always can.
bool reduces_float8();

/// The sizes at which Host changes its algorithm. Its own tests see to it that these are the true ones.
constexpr std::size_t one_pass_bytes(int ranks) {
  return std::size_t{32'768} / static_cast<std::size_t>(ranks);
}
inline constexpr std::size_t envelope_bytes = 32;
inline constexpr std::size_t slot_bytes = 65'536;
inline constexpr std::size_t uncached_bytes = std::size_t{16} << 20;

/// Zero, one, and the counts at and just past each of those sizes, for a buffer and for a rank's part.
std::vector<std::size_t> counts_around_thresholds(int ranks, std::size_t element_bytes);

/// A stream that is ordered with no other.
class Stream {
 public:
  Stream();
  Stream(const Stream&) = delete;
  Stream& operator=(const Stream&) = delete;
  ~Stream();  // NOLINT(performance-trivially-destructible): only on Host

  [[nodiscard]] Backend::Stream get() const { return stream_; }
  /// Holds up what is enqueued next for a while, so that a missing wait shows.
  void delay() const;
  void synchronize() const;

 private:
  Backend::Stream stream_{};
};

template <tutti::Transferable T>
Array<T> upload(const Comm& comm, const std::vector<T>& values) {
  auto array = tutti::allocate<T>(comm, values.size());
  tutti::copy(comm, values, array);
  return array;
}

/// The elements, once the calls on the default stream have finished.
template <tutti::Buffer From>
std::vector<tutti::ElementOf<From>> download(const Comm& comm, From&& buffer) {
  std::vector<tutti::ElementOf<From>> values(buffer.size());
  tutti::copy(comm, buffer, values);
  return values;
}

/// The same without a communicator, for when it has failed. No call may be writing the buffer.
template <tutti::Transferable T>
std::vector<T> download_directly(std::span<T> buffer) {
  std::vector<T> values(buffer.size());
#ifdef SUITE_ON_NCCL
  REQUIRE(cudaMemcpy(values.data(), buffer.data(), buffer.size_bytes(), cudaMemcpyDefault) == cudaSuccess);
#else
  std::ranges::copy(buffer, values.begin());
#endif
  return values;
}

/// `first`, `first + 1` and so on.
template <tutti::Reducible T>
std::vector<T> counting(std::size_t count, T first) {
  std::vector<T> values(count);
  std::iota(values.begin(), values.end(), first);
  return values;
}

inline std::size_t ranks_of(const Comm& comm) { return static_cast<std::size_t>(comm.size()); }
inline std::size_t rank_of(const Comm& comm) { return static_cast<std::size_t>(comm.rank()); }

}  // namespace support
