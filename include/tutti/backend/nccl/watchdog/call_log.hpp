#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include <tutti/core/comm_info.hpp>
#include <tutti/core/signature.hpp>
#include <tutti/os/shared_memory.hpp>

// A rank logs each call before it launches it, and the log is compared with the other ranks' later.
//
// Collectives are numbered from 1. The log keeps a running hash of them, so one comparison covers all calls
// so far. Sends and receives ("transfers") are logged one by one, and compared between their two ranks. An
// all_to_all_v is made of transfers, but is numbered as a collective: a rank adds the hash of
// each send to a running balance and subtracts that of each receive, so the ranks' balances sum to zero.
//
// A call is confirmed once it is known to match on all of its ranks. Both kinds are kept in ring buffers,
// whose entries are reused only once they are confirmed.
namespace tutti::detail::nccl {

struct Digest {
  std::uint64_t hash = 0;
  std::uint64_t balance = 0;
};

/// Where a collective's buffers lie in memory that is registered with NCCL.
struct RegisteredOffsets {
  static constexpr std::uint32_t plain_buffer = UINT32_MAX;

  std::uint32_t
      regions[2]{};  ///< of the input and the output: a window's number, `plain_buffer`, or 0 for none
  std::uint64_t offsets[2]{};
};

/// It fills one cache line.
struct alignas(64) LoggedCollective {
  Signature signature;
  RegisteredOffsets placement;
  std::uint64_t launch;
  Site site;
};

struct LoggedTransfer {
  Signature signature;
  std::uint64_t position;  ///< among the transfers in this direction between its two ranks, from 1
  std::uint64_t epoch;     ///< the collectives, all_to_all_v calls apart, in its launch and before
  std::uint64_t launch;
  std::uint64_t alltoallv;  ///< the number of the all_to_all_v that it is a part of, or 0

  /// 0 for a send, 1 for a receive.
  [[nodiscard]] std::size_t direction() const { return signature.kind() == Kind::send ? 0 : 1; }
};

/// What one rank has logged of its transfers with another.
struct PairLog {
  struct Summary {
    std::uint64_t epoch = 0;
    std::uint64_t confirmed[2]{};  ///< the last confirmed position in each direction
    std::uint64_t
        last_of_alltoallv[2]{};  ///< the last position in each direction that an all_to_all_v has, or 0
    std::uint64_t has_left = 0;
  };

  Summary state;
  std::vector<LoggedTransfer> transfers;  ///< in order, and of whole launches
};

/// The part of a log that other ranks of the machine map and read.
class SharedLog {
 public:
  static constexpr std::uint64_t max_unconfirmed_collectives = 4096;
  static constexpr std::uint64_t max_unconfirmed_transfers = 32'768;

  using Word = std::atomic<std::uint64_t>;

  struct Counters {
    alignas(64) Word collectives;
    Word alltoallvs;
    Word transfers;
    alignas(64) Word confirmed;  ///< collectives
    Word retired;                ///< transfers whose entries may be reused
    Word has_left;
    alignas(64) Word has_failed;
    alignas(64) Word digests[max_unconfirmed_collectives][2];
  };

  SharedLog(SharedMemory memory, int ranks)
      : memory_{std::move(memory)},
        counters_{reinterpret_cast<Counters*>(memory_.data())},
        transfers_{reinterpret_cast<LoggedTransfer*>(counters_ + 1), capacity_for(ranks)},
        positions_{reinterpret_cast<Word*>(transfers_.data() + transfers_.size())} {}

  static std::size_t bytes_for(int ranks) {
    return sizeof(Counters) + capacity_for(ranks) * sizeof(LoggedTransfer) +
           2 * to_size(ranks) * sizeof(Word);
  }

  [[nodiscard]] SharedMemory& memory() { return memory_; }
  [[nodiscard]] Counters& counters() const { return *counters_; }
  [[nodiscard]] std::uint64_t collectives() const { return counters_->collectives.load(); }
  [[nodiscard]] std::uint64_t confirmed() const { return counters_->confirmed.load(); }
  [[nodiscard]] std::size_t transfer_capacity() const { return transfers_.size(); }

  /// The digest after collective `number`. It is valid if `confirmed`, read afterwards, is below `number`.
  [[nodiscard]] Digest digest(std::uint64_t number) const {
    const auto& words = counters_->digests[number % max_unconfirmed_collectives];
    return {words[0].load(), words[1].load()};
  }

  [[nodiscard]] LoggedTransfer& transfer(std::uint64_t index) const {
    return transfers_[index & (transfers_.size() - 1)];
  }

  [[nodiscard]] Word& confirmed_position(int peer, std::size_t direction) const {
    return positions_[2 * to_size(peer) + direction];
  }

  /// The transfers with `peer` that are a part of `alltoallv`, or with 0 of none.
  [[nodiscard]] PairLog pair_log(int peer, std::uint64_t alltoallv = 0) const {
    PairLog log;
    // In this order, so that each value covers at most what is read after it.
    log.state.has_left = counters_->has_left.load();
    const std::uint64_t numbered = collectives();
    log.state.epoch = numbered - std::min(numbered, counters_->alltoallvs.load());
    const std::uint64_t end = counters_->transfers.load();
    for (std::uint64_t index = counters_->retired.load(); index < end; ++index) {
      const LoggedTransfer entry = transfer(index);
      std::atomic_thread_fence(std::memory_order_acquire);  // a retired entry may have been overwritten
      if (index < counters_->retired.load() || entry.signature.root() != peer) continue;
      if (entry.alltoallv == alltoallv) {
        log.transfers.push_back(entry);
      } else if (alltoallv == 0) {
        log.state.last_of_alltoallv[entry.direction()] = entry.position;
      }
    }
    for (std::size_t direction = 0; direction < 2 && alltoallv == 0; ++direction)
      log.state.confirmed[direction] = confirmed_position(peer, direction).load();
    return log;
  }

 private:
  /// An all_to_all_v has two transfers for each rank.
  static std::size_t capacity_for(int ranks) {
    return std::max<std::size_t>(max_unconfirmed_transfers, std::bit_ceil(4 * to_size(ranks)));
  }

  SharedMemory memory_;
  Counters* counters_;
  std::span<LoggedTransfer> transfers_;
  Word* positions_;
};

/// This rank's log. One thread at a time appends, and only where there is room.
class CallLog : public SharedLog {
 public:
  explicit CallLog(const CommInfo& info)
      : SharedLog{SharedMemory::create(bytes_for(info.size)), info.size},
        rank_{info.rank},
        positions_(2 * to_size(info.size)) {}

  /// Whether the log will be at most 1/`share` full with that many more entries.
  [[nodiscard, gnu::always_inline]] bool has_room(std::size_t collectives, std::size_t transfers,
                                                  std::size_t share = 1) const {
    return (collectives == 0 ||
            (collectives_ + collectives - confirmed()) * share <= max_unconfirmed_collectives) &&
           (transfers == 0 ||
            (transfers_ + transfers - counters().retired.load()) * share <= transfer_capacity());
  }

  /// Others see what has been added after `publish`.
  [[gnu::always_inline]] void add_collective(const Signature& signature, const RegisteredOffsets& placement,
                                             std::uint64_t launch, const Site& site) {
    // The two inner steps are often constant, and never wait for the last call's hash.
    std::uint64_t hash = mix(digest_.hash, mix(mix(0, signature.call), signature.shape) ^ signature.bytes);
    if ((placement.regions[0] | placement.regions[1]) != 0) [[unlikely]] {
      const std::uint64_t regions = std::uint64_t{placement.regions[0]} << 32 | placement.regions[1];
      hash = mix(mix(mix(hash, regions), placement.offsets[0]), placement.offsets[1]);
    }
    digest_.hash = hash;
    const std::size_t slot = ++collectives_ % max_unconfirmed_collectives;
    details_[slot] = {signature, placement, launch, site};
    auto& words = counters().digests[slot];
    words[0].store(hash, std::memory_order_release);
    words[1].store(digest_.balance, std::memory_order_release);
  }

  /// A part of an all_to_all_v comes before its `add_alltoallv`.
  [[gnu::always_inline]] void add_transfer(const Signature& signature, std::uint64_t launch,
                                           const Site& site) {
    const bool sends = signature.kind() == Kind::send;
    const int peer = signature.root();
    const bool in_alltoallv = signature.origin_id() == origin_named<"all_to_all_v">().id;
    const std::uint64_t position = ++positions_[2 * to_size(peer) + (sends ? 0 : 1)];
    std::atomic_thread_fence(std::memory_order_release);
    sites_[transfers_ & (transfer_capacity() - 1)] = site;
    transfer(transfers_++) = {signature, position, collectives_ - alltoallvs_, launch,
                              in_alltoallv ? collectives_ + 1 : 0};
    if (!in_alltoallv) return;
    const std::uint64_t route = to_size(sends ? rank_ : peer) << 32 | to_size(sends ? peer : rank_);
    const std::uint64_t hash =
        mix(mix(mix(mix(0, route), position), signature.payload().call), signature.bytes);
    digest_.balance += sends ? hash : 0 - hash;
  }

  void add_alltoallv(const Signature& any_part, std::uint64_t launch, const Site& site) {
    ++alltoallvs_;
    Signature whole = any_part.payload();
    whole.bytes = 0;
    whole.shape = any_part.shape;
    add_collective(whole, {}, launch, site);
  }

  /// Must not come between the transfers of one launch.
  [[gnu::always_inline]] void publish() {
    Counters& shared = counters();
    shared.transfers.store(transfers_, std::memory_order_release);
    shared.alltoallvs.store(alltoallvs_, std::memory_order_release);
    publish_collectives();
  }

  /// The same where only `add_collective` has been called since the last time.
  [[gnu::always_inline]] void publish_collectives() {
    counters().collectives.store(collectives_, std::memory_order_release);
  }

  /// These two are for entries that are published and not yet confirmed.
  [[nodiscard]] const LoggedCollective& collective(std::uint64_t number) const {
    return details_[number % max_unconfirmed_collectives];
  }
  [[nodiscard]] const Site& site_of_transfer(std::uint64_t index) const {
    return sites_[index & (transfer_capacity() - 1)];
  }

 private:
  int rank_;
  Digest digest_;
  std::uint64_t collectives_ = 0;
  std::uint64_t alltoallvs_ = 0;
  std::uint64_t transfers_ = 0;
  std::vector<std::uint64_t> positions_;
  std::vector<LoggedCollective> details_{max_unconfirmed_collectives};
  std::vector<Site> sites_{transfer_capacity()};
};

}  // namespace tutti::detail::nccl
