// The memory that a communicator's ranks share, and the ways they wait on it.
#pragma once

#include <cstring>
#include <span>

#include "abort_flag.hpp"
#include "call.hpp"
#include "descriptor.hpp"

namespace doubled {

/// A number in shared memory that only grows, and that other processes can sleep on.
class alignas(64) Counter {
 public:
  std::uint32_t load() { return std::atomic_ref{value_}.load(); }
  std::uint32_t increment() { return ++std::atomic_ref{value_}; }
  void wake_sleepers();

  /// Sleeps while the number is `seen`, but may return early.
  void sleep(std::uint32_t seen, const AbortFlag& abort);

 private:
  std::uint32_t value_;
};

/// Rounds in which every rank publishes a slot of bytes, and can then read everyone's.
/// Each rank has two slots, so it can write the next while slower ranks read the last.
class Exchange {
 public:
  static constexpr std::size_t capacity = std::size_t{256} << 10;
  static std::size_t footprint(std::size_t size) { return sizeof(Header) + 2 * size * sizeof(Slot); }

  Exchange(std::byte* memory, std::size_t rank, std::size_t size, const AbortFlag& abort);

  /// This rank's slot for the next round.
  std::byte* next_slot() const { return slot(rounds_ + 1, rank_).bytes; }

  /// Waits for all ranks to publish, and returns whether their signatures are equal. Hangs if their kinds
  /// differ.
  [[nodiscard]] bool publish(const Signature& signature);

  /// The same, but any difference hangs.
  void barrier(const Signature& signature) {
    if (!publish(signature)) abort_.hang();
  }

  /// Has `publish` throw on the ranks that wait in this rank's round, if it is unfinished. Later rounds hang.
  void abandon_round();

  /// What `rank` published in the last round.
  const std::byte* published_by(std::size_t rank) const { return slot(rounds_, rank).bytes; }

  /// One round that gives every rank's `value`, in rank order.
  template <class Value>
    requires std::is_trivially_copyable_v<Value>
  std::vector<Value> all_gather(Kind purpose, const Value& value) {
    std::memcpy(next_slot(), &value, sizeof value);
    barrier({purpose});
    std::vector<Value> values(size_);
    for (std::size_t rank = 0; rank < size_; ++rank)
      std::memcpy(&values[rank], published_by(rank), sizeof value);
    return values;
  }

 private:
  struct Header {
    Counter arrivals;
    std::atomic<std::size_t> abandoned_round;  ///< or zero
  };

  struct Slot {
    Signature signature;
    alignas(64) std::byte bytes[capacity];
  };

  Slot& slot(std::size_t round, std::size_t rank) const { return slots_[round % 2 * size_ + rank]; }

  Header* header_;
  Slot* slots_;
  std::size_t rank_;
  std::size_t size_;
  std::size_t rounds_ = 0;
  const AbortFlag& abort_;
};

/// A ring buffer that carries messages from one rank to one other, in chunks.
struct Fifo {
  static constexpr std::size_t steps = 8;
  static constexpr std::size_t chunk_bytes = std::size_t{32} << 10;

  Counter posted;
  Counter taken;
  std::size_t message_bytes[steps];  ///< of the whole message that each chunk is from
  std::byte chunks[steps][chunk_bytes];

  std::size_t size() { return posted.load() - taken.load(); }
};

/// The messages with one tag that one rank's host sends another's. Each direction connects once, so two is
/// the most.
struct HandshakeQueue {
  Counter posted;
  std::uint32_t taken;
  unsigned messages[2];
};

/// All that goes from one rank to one other.
struct Channel {
  HandshakeQueue handshakes[2][2];  ///< by phase, then by the direction of the data
  Fifo fifo;
};

/// What all ranks can read of one.
struct RankState {
  Counter doorbell;  ///< incremented whenever a Fifo to or from the rank changes
  std::size_t host;
  std::uint64_t process;
  int device;
  std::atomic<bool> closed;  ///< it has begun to destroy or abort
};

/// One rank's view of the shared memory.
class Fabric {
 public:
  static std::size_t footprint(std::size_t size);

  Fabric(const Descriptor& shared, std::size_t rank, std::size_t size, const AbortFlag& abort);

  RankState& state(std::size_t owner) const;
  Channel& channel(std::size_t from, std::size_t to) const;

  bool shares_host(std::size_t peer) const { return state(peer).host == state(rank).host; }

  /// False once `peer` has freed its communicator, or its process has ended.
  bool exists(std::size_t peer) const;

  const Descriptor file;  ///< holds a lock on the byte at `rank`
  const Mapping memory;
  const std::size_t rank;
  const std::size_t size;
  const AbortFlag& abort;
  Exchange hosts;    ///< for init, split, connection and registration
  Exchange kernels;  ///< for collectives
};

}  // namespace doubled
