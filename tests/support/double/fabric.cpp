#include "fabric.hpp"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace doubled {
namespace {

// The memory holds two exchanges, then a state for each rank, then a channel for each pair.
std::size_t states_offset(std::size_t size) { return 2 * Exchange::footprint(size); }
std::size_t channels_offset(std::size_t size) { return states_offset(size) + size * sizeof(RankState); }

/// Runs an fcntl `command` for a write lock on one byte, and returns the type of lock that it reports.
int lock_byte(const Descriptor& file, int command, std::size_t position) {
  struct flock lock{};
  lock.l_type = F_WRLCK;
  lock.l_whence = SEEK_SET;
  lock.l_start = static_cast<off_t>(position);
  lock.l_len = 1;
  checked(fcntl(file.get(), command, &lock));
  return lock.l_type;
}

/// A lock belongs to an open file description, and all ranks were given the same one.
Descriptor reopen(const Descriptor& file) {
  return Descriptor{open(("/proc/self/fd/" + std::to_string(file.get())).c_str(), O_RDWR | O_CLOEXEC)};
}

}  // namespace

void Counter::wake_sleepers() { syscall(SYS_futex, &value_, FUTEX_WAKE, INT_MAX); }

void Counter::sleep(std::uint32_t seen, const AbortFlag& abort) {
  abort.check();
  const timespec limit{.tv_sec = 0, .tv_nsec = std::chrono::nanoseconds{AbortFlag::interval}.count()};
  syscall(SYS_futex, &value_, FUTEX_WAIT, seen, &limit);
}

Exchange::Exchange(std::byte* memory, std::size_t rank, std::size_t size, const AbortFlag& abort)
    : header_{reinterpret_cast<Header*>(memory)},
      slots_{reinterpret_cast<Slot*>(memory + sizeof(Header))},
      rank_{rank},
      size_{size},
      abort_{abort} {}

bool Exchange::publish(const Signature& signature) {
  abort_.check();
  if (const std::size_t abandoned = header_->abandoned_round; abandoned != 0 && abandoned <= rounds_)
    abort_.hang();
  slot(++rounds_, rank_).signature = signature;
  const std::size_t everyone = rounds_ * size_;
  std::uint32_t arrived = header_->arrivals.increment();
  if (arrived == everyone) header_->arrivals.wake_sleepers();
  for (; arrived < everyone; arrived = header_->arrivals.load()) {
    if (header_->abandoned_round == rounds_) throw NcclError{ncclRemoteError, "a peer's kernel was aborted"};
    header_->arrivals.sleep(arrived, abort_);
  }
  bool equal = true;
  for (std::size_t rank = 0; rank < size_; ++rank) {
    const Signature& other = slot(rounds_, rank).signature;
    if (other.kind != signature.kind) abort_.hang();
    equal = equal && other == signature;
  }
  return equal;
}

void Exchange::abandon_round() {
  std::size_t none = 0;
  if (header_->arrivals.load() < rounds_ * size_)
    header_->abandoned_round.compare_exchange_strong(none, rounds_);
}

std::size_t Fabric::footprint(std::size_t size) {
  return channels_offset(size) + size * size * sizeof(Channel);
}

Fabric::Fabric(const Descriptor& shared, std::size_t rank, std::size_t size, const AbortFlag& abort)
    : file{reopen(shared)},
      memory{Mapping::shared(file.get(), footprint(size))},
      rank{rank},
      size{size},
      abort{abort},
      hosts{memory.data(), rank, size, abort},
      kernels{memory.data() + Exchange::footprint(size), rank, size, abort} {
  lock_byte(file, F_OFD_SETLK, rank);
}

RankState& Fabric::state(std::size_t owner) const {
  return reinterpret_cast<RankState*>(memory.data() + states_offset(size))[owner];
}

Channel& Fabric::channel(std::size_t from, std::size_t to) const {
  return reinterpret_cast<Channel*>(memory.data() + channels_offset(size))[from * size + to];
}

bool Fabric::exists(std::size_t peer) const { return lock_byte(file, F_OFD_GETLK, peer) != F_UNLCK; }

}  // namespace doubled
