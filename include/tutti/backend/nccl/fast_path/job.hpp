#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>

#include <tutti/core/dtype.hpp>

// Marks the kernel's code, which a host compiler can run too.
#ifdef __CUDACC__
#define TUTTI_IN_KERNEL __device__ __forceinline__
#else
#define TUTTI_IN_KERNEL inline
#endif

// What the host tells the kernel, and the memory that the ranks share. Block b of a rank talks only to block
// b of the others, through a lane of its own, so no block ever waits for another of its launch.
namespace tutti::detail::fast_path {

inline constexpr std::uint32_t max_ranks = 8;
inline constexpr std::uint32_t max_lanes = 32;
inline constexpr std::uint32_t max_tensors = 64;
inline constexpr std::uint32_t pack_bytes = 16;

/// What one load moves.
struct __attribute__((may_alias, aligned(pack_bytes))) Pack {
  std::uint32_t words[4];
};

/// A lane's counters, which start at zero. They advance on the device, so a replayed graph carries on.
struct alignas(128) Lane {
  std::uint64_t flags[2][max_ranks];  ///< by the call's parity and the rank that writes it
  std::uint64_t state;                ///< twice the finished calls, plus one while a block is in the lane
};

/// A rank's one allocation starts with this. Two slabs of packs for each lane follow.
struct Lanes {
  Lane lanes[max_lanes];
};

/// Why a block gave up.
enum class Trouble : std::uint64_t { none, absent, disagrees, overlapped };

/// Host memory, in which a rank's kernels and its host talk about failure.
struct Notices {
  std::uint64_t troubles[max_ranks];  ///< from the kernel: a Trouble with each rank
  std::uint64_t stop;                 ///< from the host: the communicator has failed
};

/// What stays the same from call to call.
struct Wiring {
  Lanes* memory[max_ranks];  ///< each rank's allocation, as this rank addresses it
  Notices* notices;
  std::uint64_t patience_ns;
  std::uint32_t rank;
  std::uint32_t ranks;
  std::uint32_t slab_packs;
};

enum class Algorithm : std::uint8_t { nccl, one_pass, two_passes, all_gather, reduce_scatter };

/// One tensor of a call, or one rank's part of it. Each starts a new pack, and its last is padded.
struct Tensor {
  const std::byte* in;
  std::byte* out;
  std::uint32_t bytes;
  std::uint32_t first_pack;
};

/// One call. All but the pointers is the same on all ranks.
struct Plan {
  Algorithm algorithm;
  DType dtype;
  bool averages;
  std::uint32_t blocks;
  std::uint32_t packs;
  std::uint32_t share;      ///< the packs of one block
  std::uint32_t row_bytes;  ///< of one rank's part, in a tensor that is joined or cut
  std::uint32_t digest;     ///< of all that the ranks must agree on
  std::uint32_t tensor_count;
  Tensor tensors[max_tensors];
};

struct Job {
  Wiring wiring;
  Plan plan;
};

/// One thread's view of its block, and the instructions that differ between a GPU and the host.
/// The atomic ones reach the whole system.
template <class B>
concept ThreadBlock = requires(const B& block, std::uint64_t* word, std::uint64_t value, float number) {
  { block.index() } -> std::same_as<std::uint32_t>;
  { block.thread() } -> std::same_as<std::uint32_t>;
  { block.threads() } -> std::same_as<std::uint32_t>;
  { block.all(true) } -> std::same_as<bool>;                   // a barrier, and a vote
  { block.from_first(value) } -> std::same_as<std::uint64_t>;  // a barrier, and thread 0's value; once only

  { block.load(word) } -> std::same_as<std::uint64_t>;
  { block.acquire(word) } -> std::same_as<std::uint64_t>;
  block.store(word, value);
  block.release(word, value);
  { block.fetch_or(word, value) } -> std::same_as<std::uint64_t>;
  { block.nanoseconds() } -> std::same_as<std::uint64_t>;
  block.pause();

  { block.from_float16(std::uint16_t{}) } -> std::same_as<float>;
  { block.to_float16(number) } -> std::same_as<std::uint16_t>;
};

}  // namespace tutti::detail::fast_path
