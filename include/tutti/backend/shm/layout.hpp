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
//   - the nodes of the combining tree, and two slots for what it combines;
//   - shared slots, two for each rank, which it writes and all peers read;
//   - two broadcast rings, of small and of large slots, which a broadcast's root writes;
//   - pair slots, one for each ordered pair, for the data of a collective that only one peer reads;
//   - point-to-point slots, those of each P2pRing, for the data of sends.
// A page lies on the NUMA node of the rank that first touches it, and no rank reads a slot before it is
// written.
namespace tutti::detail::shm {

inline constexpr int max_ranks = 256;
inline constexpr std::size_t max_shrink_attempts = 8;

/// A rank has fewer than this many rounds that it has posted and not collected.
inline constexpr std::uint64_t max_lead = 64;
/// A header lasts until all peers have collected it, and they may lag by as many rounds again.
inline constexpr std::uint64_t header_depth = 2 * max_lead;

/// How many ranks read each other's headers, and how many children a node of the combining tree has.
inline constexpr int fan_in = 8;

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
  MessageHeader swap_header;

  /// 1 + the CPU on which the rank last used up its spins.
  alignas(false_sharing_range) std::atomic<int> spun_on;

  alignas(false_sharing_range) std::atomic<bool> has_left;
  std::atomic<bool> has_lost_sender;  ///< a rank that has sent to this one has left
  std::atomic<bool> declines_shrink;
  WaitRecord wait;
  std::atomic<KeepOrDrop> survival[max_shrink_attempts];

  alignas(page_bytes) MessageHeader ring_headers[header_depth];
  BasicRecorder<max_lead> recorder;
};

/// The ring buffer of the sends from one rank to another.
struct P2pRing {
  static constexpr std::size_t depth = 4;          ///< in slots
  static constexpr std::size_t header_depth = 32;  ///< a chunk that fits in its header needs no slot
  MessageHeader headers[header_depth];
  alignas(false_sharing_range) std::atomic<std::uint64_t> consumed;  ///< chunks
  std::atomic<bool> has_declined;  ///< the last offer; stored before `consumed`

  /// The sender's share of the receiver's output; see peer_memory.hpp. Either rank may take an open one.
  enum class Share : std::uint32_t { closed, open, claimed, written };
  std::atomic<Share> share;
  std::byte offered_output[sizeof MessageHeader::payload];  ///< an Offer; stored before `share` opens
};

/// What concerns the whole communicator.
struct alignas(page_bytes) ControlBlock {
  /// While `failing`, one rank writes the failure's kind and message.
  enum Health : std::uint32_t { healthy, failing, failed };
  std::atomic<std::uint32_t> health;
  std::atomic<std::uint32_t> sleepers;

  /// The futex that each rank sleeps on: 0 if it is awake, else 1 + the rank whose post shall wake it.
  alignas(false_sharing_range) std::atomic<std::uint32_t> wake_on[max_ranks];

  /// The rounds in which a root has taken a slot of a broadcast ring.
  alignas(false_sharing_range) std::atomic<std::uint64_t> ring_claims[max_lead];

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
  static constexpr std::size_t small_slot_bytes = std::size_t{4} << 10;
  static constexpr std::size_t combined_slot_bytes = std::size_t{16} << 10;

  ShmLayout(std::byte* memory, int ranks)
      : memory_{memory},
        ranks_{to_size(ranks)},
        pair_slot_bytes_{std::clamp(std::bit_floor((std::size_t{8} << 20) / (ranks_ * ranks_)), page_bytes,
                                    max_slot_bytes)},
        nodes_per_round_{count_nodes(ranks)},
        p2p_rings_{sizeof(ControlBlock) + ranks_ * sizeof(RankSlot)},
        nodes_{(p2p_rings_ + ranks_ * ranks_ * sizeof(P2pRing) + page_bytes - 1) / page_bytes * page_bytes},
        combined_slots_{nodes_ + header_depth * nodes_per_round_ * sizeof(MessageHeader)},
        shared_slots_{combined_slots_ + (nodes_per_round_ == 0 ? 0 : 2 * combined_slot_bytes)},
        small_ring_{shared_slots_ + ranks_ * 2 * max_slot_bytes},
        large_ring_{small_ring_ + max_lead * small_slot_bytes},
        pair_slots_{large_ring_ + large_ring_depth * max_slot_bytes},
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

  /// Where a rank posts most rounds.
  [[nodiscard]] MessageHeader& ring_header(int rank, std::uint64_t round) const {
    return rank_slot(rank).ring_headers[round % header_depth];
  }
  /// Where two ranks that go in step post: they swap these each round, as they do their pair slots. Any
  /// number of ranks post round 1 here, so that no peer touches a rank's ring before it does.
  [[nodiscard]] MessageHeader& swap_header(int rank, std::uint64_t round) const {
    return rank_slot(round % 2 == 0 ? 1 - rank : rank).swap_header;
  }
  [[nodiscard]] bool has_posted(int rank, std::uint64_t round) const {
    return ring_header(rank, round).sequence.load(std::memory_order_acquire) >= round ||
           ((ranks_ == 2 || round == 1) &&
            swap_header(rank, round).sequence.load(std::memory_order_acquire) >= round);
  }

  /// A round's summary, and then the nodes of its combining tree, level by level from the ranks up.
  [[nodiscard]] MessageHeader* tree(std::uint64_t round) const {
    return reinterpret_cast<MessageHeader*>(memory_ + nodes_) + round % header_depth * nodes_per_round_;
  }
  [[nodiscard]] std::byte* combined_slot(std::uint64_t round) const {
    return memory_ + combined_slots_ + round % 2 * combined_slot_bytes;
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

  /// How many slots the broadcast ring has that carries chunks of this size.
  static constexpr std::uint64_t ring_depth(std::size_t bytes) {
    return bytes <= small_slot_bytes ? max_lead : large_ring_depth;
  }
  /// Where a broadcast's root writes in a round.
  [[nodiscard]] std::byte* ring_slot(std::uint64_t round, std::size_t bytes) const {
    return bytes <= small_slot_bytes ? memory_ + small_ring_ + round % max_lead * small_slot_bytes
                                     : memory_ + large_ring_ + round % large_ring_depth * max_slot_bytes;
  }

  /// Where a ring's chunk number `chunk` travels.
  [[nodiscard]] std::byte* p2p_slot(int from, int to, std::uint64_t chunk) const {
    return memory_ + p2p_slots_ +
           (pair(from, to) * P2pRing::depth + chunk % P2pRing::depth) * p2p_slot_bytes();
  }
  [[nodiscard]] std::size_t p2p_slot_bytes() const { return pair_slot_bytes_ / 2; }

 private:
  /// Enough that a slot has left its readers' private caches before it is written again.
  static constexpr std::uint64_t large_ring_depth = 16;

  static constexpr std::size_t count_nodes(int ranks) {
    if (ranks <= fan_in) return 0;
    int nodes = 1;  // the summary
    for (int width = ranks; width > 1; nodes += width) width = (width + fan_in - 1) / fan_in;
    return to_size(nodes);
  }

  [[nodiscard]] std::size_t pair(int from, int to) const { return to_size(from) * ranks_ + to_size(to); }

  std::byte* memory_;
  std::size_t ranks_;
  std::size_t pair_slot_bytes_;
  std::size_t nodes_per_round_;
  // Offsets.
  std::size_t p2p_rings_, nodes_, combined_slots_, shared_slots_, small_ring_, large_ring_, pair_slots_,
      p2p_slots_;
};

}  // namespace tutti::detail::shm
