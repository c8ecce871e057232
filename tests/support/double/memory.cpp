#include "memory.hpp"

#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>

#include "streams.hpp"

namespace doubled {
namespace {

constexpr std::size_t page = 4096;
constexpr std::size_t poison_block = std::size_t{64} << 10;

struct Memory {
  Mapping device_addresses = Mapping::inaccessible(std::size_t{256} << 30);
  std::uintptr_t cursor = start();
  std::map<std::uintptr_t, std::shared_ptr<Allocation>> allocations;
  std::map<int, std::size_t> used_by_device;

  std::uintptr_t start() const { return reinterpret_cast<std::uintptr_t>(device_addresses.data()); }
  std::uintptr_t end() const { return start() + device_addresses.size(); }
};

/// Whole pages, with a gap behind them that belongs to nobody.
std::size_t footprint(std::size_t bytes) { return (bytes / page + 2) * page; }

/// Moves on through the addresses rather than reusing them, so that a freed pointer stays invalid.
std::uintptr_t reserve_addresses(Memory& memory, std::size_t bytes) {
  for (const std::uintptr_t from : {memory.cursor, memory.start()}) {
    std::uintptr_t address = from;
    for (auto next = memory.allocations.lower_bound(from);
         next != memory.allocations.end() && next->first < std::min(address + footprint(bytes), memory.end());
         ++next) {
      address = next->first + footprint(next->second->storage.size());
    }
    if (address + footprint(bytes) > memory.end()) continue;
    memory.cursor = address + footprint(bytes);
    return address;
  }
  throw CudaError{cudaErrorMemoryAllocation};
}

void poison_unused(Allocation& allocation, std::size_t offset, std::size_t bytes) {
  for (std::size_t block = offset / poison_block; block * poison_block < offset + bytes; ++block) {
    if (allocation.poisoned[block]) continue;
    allocation.poisoned[block] = true;
    const std::size_t start = block * poison_block;
    std::memset(allocation.storage.data() + start, std::to_integer<int>(garbage),
                std::min(poison_block, allocation.storage.size() - start));
  }
}

struct Place {
  std::shared_ptr<Allocation> allocation;
  std::size_t offset = 0;
};

Place place_of(const void* pointer) {
  const auto& allocations = immortal<Memory>().allocations;
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  const auto next = allocations.upper_bound(address);
  if (next == allocations.begin()) return {};
  const auto& [start, allocation] = *std::prev(next);
  return address - start < allocation->storage.size() ? Place{allocation, address - start} : Place{};
}

void refuse_stray_device_pointer(const void* pointer) {
  const auto& memory = immortal<Memory>();
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  if (address >= memory.start() && address < memory.end()) {
    violation("a device pointer is outside every allocation: it was freed, or is out of bounds");
  }
}

}  // namespace

void* allocate(Allocator allocator, std::size_t bytes) {
  bind_context();
  refuse_if_unsafe_for_capture();
  if (bytes == 0) return nullptr;
  auto& memory = immortal<Memory>();
  std::size_t& used = memory.used_by_device[this_thread.device];
  require(bytes <= device_capacity - used, cudaErrorMemoryAllocation);

  const auto allocation = std::make_shared<Allocation>(allocator, this_thread.device, Mapping::zeroed(bytes),
                                                       std::vector<bool>(bytes / poison_block + 1));
  const bool pinned = allocator == Allocator::cuda_malloc_host;
  if (pinned) poison_unused(*allocation, 0, bytes);
  const std::uintptr_t address = pinned ? reinterpret_cast<std::uintptr_t>(allocation->storage.data())
                                        : reserve_addresses(memory, bytes);
  memory.allocations.emplace(address, allocation);
  used += bytes;
  ++process().counters.allocations;
  return reinterpret_cast<void*>(address);
}

void deallocate(Allocator allocator, void* pointer) {
  refuse_if_unsafe_for_capture();
  if (pointer == nullptr) return;
  const auto [allocation, offset] = place_of(pointer);
  if (!allocation) refuse_stray_device_pointer(pointer);
  require(allocation && offset == 0);
  if (allocation->allocator != allocator) violation("this memory came from another allocator");
  if (allocation->registrations > 0) violation("this memory is still registered with a communicator");

  synchronize(Stream::pending_on(allocation->device));
  if (allocation->freed.exchange(true)) violation("another thread has freed this memory");
  if (allocation->file >= 0) {
    if (flock(allocation->file, (allocator == Allocator::cuda_ipc ? LOCK_UN : LOCK_EX) | LOCK_NB) != 0)
      violation("another process has not closed its handle of this memory");
    close(allocation->file);
  }
  auto& memory = immortal<Memory>();
  memory.used_by_device[allocation->device] -= allocation->storage.size();
  memory.allocations.erase(reinterpret_cast<std::uintptr_t>(pointer));
}

std::shared_ptr<const Allocation> allocation_at(const void* pointer) { return place_of(pointer).allocation; }

std::size_t bytes_from(const void* pointer) {
  const auto [allocation, offset] = place_of(pointer);
  return allocation ? allocation->storage.size() - offset : 0;
}

std::optional<Region> locate(const void* pointer, std::size_t bytes) {
  const auto [allocation, offset] = place_of(pointer);
  if (!allocation) {
    refuse_stray_device_pointer(pointer);
    return Region{nullptr, static_cast<std::byte*>(const_cast<void*>(pointer)), bytes};
  }
  if (bytes > allocation->storage.size() - offset) return std::nullopt;
  poison_unused(*allocation, offset, bytes);
  return Region{allocation, allocation->storage.data() + offset, bytes};
}

std::size_t live_allocations() { return immortal<Memory>().allocations.size(); }

}  // namespace doubled
