#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>

#include <tutti/backend/shm/cpu_set.hpp>
#include <tutti/core/comm_info.hpp>
#include <tutti/core/recorder.hpp>
#include <tutti/os/descriptor_passing.hpp>

// A communicator's shared memory holds, in this order:
//   - a ControlBlock, a RankSlot for each rank, and a P2pRing for each ordered pair of ranks;
//   - shared slots, two for each rank, which it writes and all peers read;
//   - the broadcast ring, which the root of a large broadcast writes;
//   - pair slots, one for each ordered pair, for the data of a collective that only one peer reads;
//   - point-to-point slots, those of each P2pRing, for the data of sends.
namespace tutti::detail::shm {

inline constexpr int max_ranks = 256;
inline constexpr std::size_t max_shrink_attempts = 8;

/// Processors fetch cache lines in pairs, so what different ranks write lies this far apart.
inline constexpr std::size_t false_sharing_range = 128;
/// They also prefetch ahead of a run of stores, up to the end of its page.
inline constexpr std::size_t page_bytes = 4096;

/// One cache line that announces a message, says which call it belongs to, and carries it if it is small.
struct alignas(false_sharing_range) MessageHeader {
  std::atomic<std::uint64_t> sequence;  ///< the round or the chunk, from 1; stored last, with release
  Signature signature;
  std::byte payload[32];
};

/// A choice that is made once, by whichever rank comes first.
enum class KeepOrDrop : std::uint32_t { undecided, keep, drop };

/// Sets a decision that is still open, and returns the one that stands.
inline KeepOrDrop decide(std::atomic<KeepOrDrop>& decision, KeepOrDrop proposed) {
  auto found = KeepOrDrop::undecided;
  return decision.compare_exchange_strong(found, proposed) ? proposed : found;
}

/// What a rank is waiting for, once it has waited long. Peers read it to report a timeout or a deadlock.
struct WaitRecord {
  std::atomic<int> peer_plus_one;          ///< 0 if the rank is not waiting
  std::atomic<std::uint64_t> transfer[2];  ///< its Signature's call and bytes; zeros in a collective
  std::atomic<std::uint64_t> began_at;     ///< a value of ControlBlock::long_waits, as is the next
  std::atomic<std::uint64_t> polled_at;    ///< the rank has polled in vain since then
};

/// All that one rank shows the others.
struct alignas(page_bytes) RankSlot {
  MessageHeader headers[2];  ///< of odd and even rounds; two ranks share rank 0's

  /// The futex that the rank sleeps on: 0 if it is awake, else 1 + the rank whose post shall wake it.
  alignas(false_sharing_range) std::atomic<std::uint32_t> wake_on;

  /// 1 + the CPU on which the rank last used up its spins.
  alignas(false_sharing_range) std::atomic<int> spun_on;

  alignas(false_sharing_range) std::atomic<bool> has_left;
  std::atomic<bool> has_lost_sender;  ///< a rank that has sent to this one has left
  std::atomic<bool> declines_shrink;
  WaitRecord wait;
  std::atomic<KeepOrDrop> survival[max_shrink_attempts];

  alignas(false_sharing_range) Recorder recorder;
};

/// The ring buffer of the sends from one rank to another.
struct P2pRing {
  static constexpr std::size_t depth = 4;
  MessageHeader headers[depth];
  alignas(false_sharing_range) std::atomic<std::uint64_t> consumed;  ///< chunks
};

/// What concerns the whole communicator.
struct alignas(page_bytes) ControlBlock {
  /// While `failing`, one rank writes the failure's kind and message.
  enum Health : std::uint32_t { healthy, failing, failed };
  std::atomic<std::uint32_t> health;
  std::atomic<std::uint32_t> sleepers;

  /// How many have begun; see DeadlockSearch.
  alignas(false_sharing_range) std::atomic<std::uint64_t> long_waits;
  std::atomic<std::uint64_t> probes;  ///< of ranks' sockets, which waiting ranks make in turn
  std::atomic<bool> has_leaver;

  alignas(false_sharing_range) ErrorKind failure_kind;
  char failure_message[8192];

  SharedCpuSet cpus;
  std::atomic<KeepOrDrop> creation;  ///< whether all ranks keep this communicator, or all give it up
  std::atomic<bool> checks_order;    ///< whether any rank asked for the order check

  /// The memory of the communicator that a shrink makes.
  struct ShrunkCommLocator {
    DescriptorLocator locator;
    std::atomic<bool> is_published;
  } shrunk_comms[max_shrink_attempts];
};

/// Finds the parts of a communicator's shared memory, which starts as zeros. Its size depends on the number
/// of ranks alone, and a page costs nothing until it is used.
class ShmLayout {
 public:
  static constexpr std::size_t max_slot_bytes = std::size_t{64} << 10;
  /// The smallest chunk of a broadcast that goes through the broadcast ring.
  static constexpr std::size_t min_ring_bytes = std::size_t{16} << 10;

  ShmLayout(std::byte* memory, int ranks)
      : memory_{memory},
        ranks_{to_size(ranks)},
        pair_slot_bytes_{std::clamp(std::bit_floor((std::size_t{8} << 20) / (ranks_ * ranks_)), page_bytes,
                                    max_slot_bytes)},
        p2p_rings_{sizeof(ControlBlock) + ranks_ * sizeof(RankSlot)},
        shared_slots_{(p2p_rings_ + ranks_ * ranks_ * sizeof(P2pRing) + page_bytes - 1) / page_bytes *
                      page_bytes},
        ring_slots_{shared_slots_ + ranks_ * 2 * max_slot_bytes},
        pair_slots_{ring_slots_ + ring_depth * max_slot_bytes},
        p2p_slots_{pair_slots_ + ranks_ * ranks_ * pair_slot_bytes_} {}

  static std::size_t bytes_for(int ranks) {
    const ShmLayout layout{nullptr, ranks};
    return layout.p2p_slots_ + layout.ranks_ * layout.ranks_ * P2pRing::depth * layout.p2p_slot_bytes();
  }

  [[nodiscard]] ControlBlock& control() const { return *reinterpret_cast<ControlBlock*>(memory_); }
  [[nodiscard]] RankSlot& rank_slot(int rank) const {
    return reinterpret_cast<RankSlot*>(memory_ + sizeof(ControlBlock))[rank];
  }
  [[nodiscard]] P2pRing& p2p_ring(int from, int to) const {
    return reinterpret_cast<P2pRing*>(memory_ + p2p_rings_)[pair(from, to)];
  }

  /// Where a rank posts a round. Two ranks swap their headers each round, as they do their pair slots.
  [[nodiscard]] MessageHeader& header(int rank, std::uint64_t round) const {
    return ranks_ == 2 ? rank_slot(0).headers[(to_size(rank) + round) % 2]
                       : rank_slot(rank).headers[round % 2];
  }

  /// Where one rank writes to another in a round. A pair's two slots swap directions each round, so a rank
  /// writes into the cache lines that it has just read.
  [[nodiscard]] std::byte* pair_slot(int from, int to, std::uint64_t round) const {
    return memory_ + pair_slots_ + (round % 2 == 0 ? pair(from, to) : pair(to, from)) * pair_slot_bytes_;
  }
  [[nodiscard]] std::size_t pair_slot_bytes() const { return pair_slot_bytes_; }

  /// Where one rank writes to all others in a round; it holds `max_slot_bytes`.
  [[nodiscard]] std::byte* shared_slot(int from, std::uint64_t round) const {
    if (ranks_ == 2) return pair_slot(from, 1 - from, round);
    return memory_ + shared_slots_ + (to_size(from) * 2 + round % 2) * max_slot_bytes;
  }

  /// Where a broadcast's root writes in a round; it holds `max_slot_bytes`. The ring is long, so that a slot
  /// has left its readers' private caches before it is written again.
  [[nodiscard]] std::byte* ring_slot(std::uint64_t round) const {
    return memory_ + ring_slots_ + round % ring_depth * max_slot_bytes;
  }

  /// Where a ring's chunk number `chunk` travels.
  [[nodiscard]] std::byte* p2p_slot(int from, int to, std::uint64_t chunk) const {
    return memory_ + p2p_slots_ +
           (pair(from, to) * P2pRing::depth + chunk % P2pRing::depth) * p2p_slot_bytes();
  }
  [[nodiscard]] std::size_t p2p_slot_bytes() const { return pair_slot_bytes_ / 2; }

 private:
  static constexpr std::size_t ring_depth = 16;

  [[nodiscard]] std::size_t pair(int from, int to) const { return to_size(from) * ranks_ + to_size(to); }

  std::byte* memory_;
  std::size_t ranks_;
  std::size_t pair_slot_bytes_;
  std::size_t p2p_rings_, shared_slots_, ring_slots_, pair_slots_, p2p_slots_;  // offsets
};

}  // namespace tutti::detail::shm
