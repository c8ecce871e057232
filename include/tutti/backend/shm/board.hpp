#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>

#include <tutti/backend/shm/process.hpp>
#include <tutti/core/comm_info.hpp>
#include <tutti/core/recorder.hpp>
#include <tutti/os/shared_memory.hpp>

namespace tutti::detail::shm {

inline constexpr int max_ranks = 256;

/// Processors fetch cache lines in pairs, so what different ranks write lies this far apart.
inline constexpr std::size_t apart = 128;
/// They also fetch ahead of a run of stores, up to the end of its page.
inline constexpr std::size_t page = 4096;

/// One cache line that announces a message, says which call it belongs to, and carries it if it is small.
struct alignas(apart) Envelope {
  std::atomic<std::uint64_t> number;  ///< stored last, with release
  Signature signature;
  std::byte payload[32];
};

enum class Presence : std::uint32_t { here, left };
enum class Verdict : std::uint32_t { open, survives, dropped };

/// All that one rank shows the others.
struct alignas(page) Seat {
  Envelope envelopes[2];  ///< of odd and even rounds; two ranks share rank 0's

  alignas(apart) std::atomic<std::uint32_t> asleep;  ///< a futex: 0, or whose post shall wake the rank

  // For those who wonder why this rank does not come.
  alignas(apart) std::atomic<Presence> presence;
  std::atomic<bool> resigned;
  std::atomic<std::uint64_t> born;
  std::atomic<int> awaited;                        ///< 1 + the rank that it has long been waiting for; or 0
  std::atomic<std::uint64_t> awaited_transfer[2];  ///< its Signature's call and bytes; zeros in a collective
  std::atomic<Clock::rep> waiting_since;
  std::atomic<Clock::rep> still_waiting_at;

  static constexpr std::size_t shrink_attempts = 8;
  std::atomic<Verdict> verdicts[shrink_attempts];

  alignas(apart) Recorder recorder;
};

/// The slots of one direction of sends and receives.
struct Channel {
  static constexpr std::size_t depth = 4;
  Envelope envelopes[depth];
  alignas(apart) std::atomic<std::uint64_t> taken;
};

/// What concerns the whole communicator.
struct alignas(page) Notices {
  enum Stage : std::uint32_t { healthy, failing, failed };
  std::atomic<Stage> stage;
  std::atomic<std::uint32_t> sleepers;

  alignas(apart) ErrorKind kind;
  char message[8192];

  Cores cores;
  std::atomic<Verdict> founding;  ///< whether all ranks keep this communicator, or all give it up
  std::atomic<bool> checks;       ///< whether any rank asked for the check

  /// The memory of the communicator that a shrink makes.
  struct Successor {
    SharedMemoryLocator locator;
    std::atomic<bool> offered;
  } successors[Seat::shrink_attempts];
};

/// The layout of a communicator's shared memory, which starts as zeros. Its size depends on the number of
/// ranks alone, and a page costs nothing until it is used.
class Board {
 public:
  static constexpr std::size_t largest_slot = std::size_t{64} << 10;
  /// The smallest piece of a broadcast that goes on the belt.
  static constexpr std::size_t belt_from = std::size_t{16} << 10;

  Board(std::byte* memory, int ranks)
      : memory_{memory},
        ranks_{to_size(ranks)},
        slot_bytes_{
            std::clamp(std::bit_floor((std::size_t{8} << 20) / (ranks_ * ranks_)), page, largest_slot)},
        channels_{sizeof(Notices) + ranks_ * sizeof(Seat)},
        bulletins_{(channels_ + ranks_ * ranks_ * sizeof(Channel) + page - 1) / page * page},
        belt_{bulletins_ + ranks_ * 2 * largest_slot},
        slots_{belt_ + belt_slots * largest_slot},
        parcels_{slots_ + ranks_ * ranks_ * slot_bytes_} {}

  static std::size_t bytes_for(int ranks) {
    const Board board{nullptr, ranks};
    return board.parcels_ + board.ranks_ * board.ranks_ * Channel::depth * board.parcel_bytes();
  }

  [[nodiscard]] Notices& notices() const { return *reinterpret_cast<Notices*>(memory_); }
  [[nodiscard]] Seat& seat(int rank) const {
    return reinterpret_cast<Seat*>(memory_ + sizeof(Notices))[rank];
  }
  [[nodiscard]] Channel& channel(int from, int to) const {
    return reinterpret_cast<Channel*>(memory_ + channels_)[pair(from, to)];
  }

  /// Where a rank posts a round. Two ranks swap their envelopes each round, as they do their slots.
  [[nodiscard]] Envelope& envelope(int rank, std::uint64_t round) const {
    return ranks_ == 2 ? seat(0).envelopes[(to_size(rank) + round) % 2] : seat(rank).envelopes[round % 2];
  }

  /// Where one rank writes to another in a round. A pair's two slots swap directions each round, so a rank
  /// writes into the cache lines that it has just read.
  [[nodiscard]] std::byte* slot(int from, int to, std::uint64_t round) const {
    return memory_ + slots_ + (round % 2 == 0 ? pair(from, to) : pair(to, from)) * slot_bytes_;
  }
  [[nodiscard]] std::size_t slot_bytes() const { return slot_bytes_; }

  /// Where one rank writes to all others in a round; it holds `largest_slot` bytes.
  [[nodiscard]] std::byte* bulletin(int from, std::uint64_t round) const {
    if (ranks_ == 2) return slot(from, 1 - from, round);
    return memory_ + bulletins_ + (to_size(from) * 2 + round % 2) * largest_slot;
  }

  /// Where a broadcast's root writes in a round; it holds `largest_slot` bytes. The belt is long, so that a
  /// slot has left its readers' own caches when it comes round again.
  [[nodiscard]] std::byte* belt(std::uint64_t round) const {
    return memory_ + belt_ + round % belt_slots * largest_slot;
  }

  /// Where piece `number` of a channel travels.
  [[nodiscard]] std::byte* parcel(int from, int to, std::uint64_t number) const {
    return memory_ + parcels_ + (pair(from, to) * Channel::depth + number % Channel::depth) * parcel_bytes();
  }
  [[nodiscard]] std::size_t parcel_bytes() const { return slot_bytes_ / 2; }

 private:
  static constexpr std::size_t belt_slots = 16;

  [[nodiscard]] std::size_t pair(int from, int to) const { return to_size(from) * ranks_ + to_size(to); }

  std::byte* memory_;
  std::size_t ranks_;
  std::size_t slot_bytes_;
  std::size_t channels_, bulletins_, belt_, slots_, parcels_;  // offsets
};

}  // namespace tutti::detail::shm
