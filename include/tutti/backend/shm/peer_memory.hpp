#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <memory>

#include <sys/prctl.h>
#include <sys/uio.h>

#include <tutti/backend/cpu/partitioned_region.hpp>
#include <tutti/backend/shm/members.hpp>
#include <tutti/backend/shm/tuner.hpp>
#include <tutti/backend/shm/windows.hpp>
#include <tutti/core/deadline.hpp>
#include <tutti/core/kind.hpp>

// A receiver can read a sender's input where it lies, in place of a copy that is staged in a slot. The sender
// makes an offer, which says where that is, and waits until it has been read. An input in a window is read
// through the receiver's own mapping, and any other by cross-memory attach (CMA), Linux's `process_vm_readv`.
//
// Where the sender would only wait, the receiver offers an output that lies in a window, and the sender
// writes a share of it. A sender may be held up for any time, and then write. So a receiver whose call throws
// first stops sharing those pages.
namespace tutti::detail::shm {

struct Offer {
  enum Access : std::uint8_t { none, window, cma };

  Access access = none;
  bool accepts_cma = false;   ///< in a collective, where the rank may receive too
  bool root_writes = false;   ///< a broadcast's root has no output to fill, so it writes to the receivers'
  std::uint64_t owner = 0;    ///< the window's number, or the address of the sender's identity
  std::uint64_t address = 0;  ///< in the sender's buffer of the window, or in its process
  std::uint64_t rows = 1;     ///< as in Region
};

/// The sender's share of an offered output of `bytes`: the whole pages at its end that make `ranks` ranks
/// copy equally much.
inline cpu::Chunk senders_share(const Offer& output, std::size_t bytes, int ranks) {
  if (output.access != Offer::window || output.rows != 1) return {};
  const std::size_t rest = bytes - bytes / to_size(ranks);
  const cpu::Chunk pages = whole_pages(output.address + rest, bytes - rest);
  return {rest + pages.offset, pages.bytes};
}

/// Copies a chunk between two contiguous buffers of `bytes`.
inline void copy_chunk(std::byte* to, const std::byte* from, std::size_t bytes, cpu::Chunk chunk) {
  cpu::PartitionedRegion{{to, bytes}, bytes}.write(0, chunk.offset, chunk.bytes, from + chunk.offset);
}

/// Copies all but that chunk.
inline void copy_around(std::byte* to, const std::byte* from, std::size_t bytes, cpu::Chunk chunk) {
  const std::size_t end = chunk.offset + chunk.bytes;
  copy_chunk(to, from, bytes, {0, chunk.offset});
  copy_chunk(to, from, bytes, {end, bytes - end});
}

/// Makes offers, and reads the peers'.
class PeerMemory {
 public:
  /// For smaller moves, a round of offers costs more than CMA can save.
  static constexpr std::size_t min_cma_bytes = std::size_t{512} << 10;
  /// For smaller parts, the system call costs more than a copy.
  static constexpr std::size_t min_cma_part_bytes = std::size_t{64} << 10;

  /// The size of a move, by which CMA is judged: what one rank reads from, or offers to, all its peers.
  static std::size_t cma_bytes(Kind kind, std::size_t part_bytes, int ranks) {
    if (reduces(kind) || part_bytes < min_cma_part_bytes) return 0;
    return traits_of(kind).splits_in || traits_of(kind).joins_out ? part_bytes * to_size(ranks - 1)
                                                                  : part_bytes;
  }

  explicit PeerMemory(const Members& members)
      : members_{members}, identity_{members.own_socket ? members.own_socket->name() : 0} {}

  WindowTable windows;

  /// `bytes` is the move's `cma_bytes`, here and below.
  [[nodiscard]] Offer offer(const Region& input, std::size_t bytes) const {
    if (const auto found = windows.find(input); found.window != 0)
      return {.access = Offer::window, .owner = found.window, .address = found.offset, .rows = input.rows};
    if (bytes < min_cma_bytes || input.rows != 1) return {};
    return {.access = Offer::cma,
            .owner = reinterpret_cast<std::uintptr_t>(&identity_),
            .address = input.first()};
  }

  /// The buffer that a peer offers in a window. Null if this rank has freed the window.
  [[nodiscard]] std::shared_ptr<std::byte> map(int peer, const Offer& offer) const {
    const std::shared_ptr<std::byte> buffer = windows.buffer_of(peer, offer.owner);
    if (!buffer) return nullptr;
    return {buffer, buffer.get() + offer.address};
  }

  /// One of the equal parts of a buffer.
  struct Part {
    int index = 0;
    int count = 1;
  };

  /// Copies a part of a peer's input to a part of `out`. If it cannot, that part holds garbage. A peer whose
  /// call has thrown may have changed its input, so the caller must then check that the communicator has not
  /// failed.
  [[gnu::noinline]] bool read(int peer, const Offer& offer, Part from, const Region& out, Part to) {
    const std::size_t bytes = out.bytes / to_size(to.count);
    if (offer.access == Offer::cma) {
      is_cma_refused_ = is_cma_refused_ || !read_by_cma(peer, offer, to_size(from.index) * bytes,
                                                        {out.data + to_size(to.index) * bytes, bytes});
      return !is_cma_refused_;
    }
    const std::shared_ptr<std::byte> input = map(peer, offer);
    if (!input) return false;
    cpu::PartitionedRegion{out, bytes}.copy_part(
        to.index, {{input.get(), bytes * to_size(from.count), offer.rows}, bytes}, from.index, bytes);
    return true;
  }

  /// Times one move that CMA could make. Whether that beats staging depends on the caches that the cores
  /// share.
  class Trial {
   public:
    Trial() = default;
    Trial(Tuner& tuner, std::size_t bytes) : tuner_{&tuner}, bytes_{bytes}, uses_cma_{tuner.choose()} {}

    [[nodiscard]] bool uses_cma() const { return uses_cma_; }
    void start() { start_ = Clock::now(); }
    void finish(bool used_cma) const {
      if (tuner_ != nullptr)
        tuner_->record(used_cma,
                       static_cast<float>((Clock::now() - start_).count()) / static_cast<float>(bytes_));
    }

   private:
    Tuner* tuner_ = nullptr;
    std::size_t bytes_ = 0;
    bool uses_cma_ = false;
    Clock::time_point start_{};
  };

  /// Not after the system has refused a read, nor under a seccomp filter, which might end the process.
  [[nodiscard]] bool may_use_cma(const Region& out, std::size_t bytes) const {
    return bytes >= min_cma_bytes && out.rows == 1 && !is_cma_refused_ && ::prctl(PR_GET_SECCOMP) <= 0;
  }

  Trial begin_trial(Kind kind, const Region& out, std::size_t bytes) {
    if (!may_use_cma(out, bytes)) return {};
    auto& by_size = tuners_[static_cast<std::size_t>(kind)];
    const auto doublings = static_cast<std::size_t>(std::bit_width(bytes / min_cma_bytes)) - 1;
    return {by_size[std::min(doublings, by_size.size() - 1)], bytes};
  }

 private:
  /// A peer's process id may name another process in this rank's PID namespace, or after the peer's death. So
  /// the last read is of the peer's identity. As a second buffer of the same read, that would slow each
  /// page's copy.
  [[nodiscard]] bool read_by_cma(int peer, const Offer& offer, std::size_t offset, const Region& out) const {
    constexpr std::size_t most_bytes = std::size_t{1} << 30;  // the kernel stops short of 2 GiB
    const Members::Address& expected = members_.addresses[to_size(peer)];
    const auto read_bytes = [&](void* to, std::uint64_t from, std::size_t bytes) {
      const iovec local{to, bytes}, remote{std::bit_cast<void*>(from), bytes};
      return ::process_vm_readv(expected.process, &local, 1, &remote, 1, 0) == static_cast<ssize_t>(bytes);
    };
    for (const cpu::Chunk chunk : cpu::Chunks{out.bytes, most_bytes}) {
      if (!read_bytes(out.data + chunk.offset, offer.address + offset + chunk.offset, chunk.bytes))
        return false;
    }
    std::uint64_t identity = 0;
    return read_bytes(&identity, offer.owner, sizeof identity) && identity == expected.socket;
  }

  const Members& members_;
  std::uint64_t identity_;  // the random name of the rank's socket
  bool is_cma_refused_ = false;
  std::array<std::array<Tuner, 8>, std::size(kind_table)> tuners_{};
};

}  // namespace tutti::detail::shm
