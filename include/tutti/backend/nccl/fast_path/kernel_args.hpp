#pragma once

#include <cstddef>
#include <cstdint>

#include <tutti/backend/nccl/kernels/thread_block.hpp>

// What the host passes to the kernel, and the layout of the memory that the ranks share.
//
// A pack is the 16 bytes that one load moves. A channel, as in NCCL, belongs to one thread block: block b of
// a rank talks only to block b of the others, so no block waits for another of its launch. In each rank's
// shared allocation a channel has its counters, and two staging buffers of packs, which calls use
// alternately.
namespace tutti::detail::fast_path {

using nccl::ThreadBlock;

inline constexpr std::uint32_t max_ranks = 8;
inline constexpr std::uint32_t max_channels = 32;
inline constexpr std::uint32_t max_tensors = 64;
inline constexpr std::uint32_t pack_bytes = 16;

struct __attribute__((may_alias, aligned(pack_bytes))) Pack {
  std::uint32_t words[4];
};

/// A channel's counters, which start at zero. They advance on the device, so a replayed graph carries on.
struct alignas(128) Channel {
  std::uint64_t flags[2][max_ranks];  ///< by the call's parity and the rank that writes it
  std::uint64_t state;  ///< twice the finished calls, plus one while a block has the channel locked
};

/// A rank's one allocation starts with this. The staging buffers follow.
struct BarrierFlagTable {
  Channel channels[max_channels];
};

/// Why a block did not finish its call.
enum class KernelError : std::uint64_t { none, timeout, mismatch, concurrent_launch };

/// Mapped host memory, through which a rank's kernels and its host report failures to each other.
struct KernelStatus {
  std::uint64_t errors[max_ranks];  ///< from the kernel: a KernelError for each rank
  std::uint64_t abort;              ///< from the host: the communicator has failed
};

/// The kernel's view of the communicator, which stays the same from call to call.
struct DeviceComm {
  BarrierFlagTable* memory[max_ranks];  ///< each rank's allocation, as this rank addresses it
  KernelStatus* status;
  std::uint64_t timeout_ns;
  std::uint32_t rank;
  std::uint32_t ranks;
  std::uint32_t staging_packs;
};

/// In a one-shot all-reduce, every rank sums all inputs. In a two-shot one, each sums a portion, and all then
/// gather the sums. `nccl` means that the kernel does not run the call.
enum class Algorithm : std::uint8_t { nccl, one_shot, two_shot, all_gather, reduce_scatter };

/// One tensor of a call, or one rank's part of it. Each starts a new pack, and its last is padded.
struct PackedTensor {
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
  std::uint32_t packs_per_block;
  std::uint32_t row_bytes;  ///< of an epilogue, or of one rank's part in an all-gather or a reduce-scatter
  std::uint32_t digest;     ///< of all that the ranks must agree on
  std::uint32_t tensor_count;
  PackedTensor tensors[max_tensors];
};

struct KernelArgs {
  DeviceComm comm;
  Plan plan;
};

}  // namespace tutti::detail::fast_path
