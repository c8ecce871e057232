#include "address_space.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include "../double/memory.hpp"

namespace simulator {

PhysicalMemory::~PhysicalMemory() { close(file_); }

AddressSpace& AddressSpace::instance() { return doubled::immortal<AddressSpace>(); }

void AddressSpace::add(void* start, std::size_t bytes, std::shared_ptr<PhysicalMemory> physical) {
  const Range range{static_cast<std::byte*>(start), bytes, doubled::this_thread.device, std::move(physical)};
  const std::lock_guard lock{mutex_};
  ranges_[range.start] = range;
}

bool AddressSpace::remove(void* start, std::size_t bytes) {
  const std::lock_guard lock{mutex_};
  auto next = ranges_.find(static_cast<std::byte*>(start));
  if (next == ranges_.end()) return false;
  for (const std::byte* const end = next->first + bytes; next != ranges_.end() && next->first < end;) {
    map_inaccessible(next->second.start, next->second.bytes);
    next = ranges_.erase(next);
  }
  return true;
}

std::optional<Range> AddressSpace::find(const void* address) const {
  const auto* const byte = static_cast<const std::byte*>(address);
  const std::lock_guard lock{mutex_};
  const auto next = ranges_.upper_bound(byte);
  if (next == ranges_.begin()) return std::nullopt;
  const Range& range = std::prev(next)->second;
  return byte < range.start + range.bytes ? std::optional{range} : std::nullopt;
}

void* map_inaccessible(void* start, std::size_t bytes) {
  const int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (start != nullptr ? MAP_FIXED : 0);
  void* const mapped = mmap(start, bytes, PROT_NONE, flags, -1, 0);
  return mapped == MAP_FAILED ? nullptr : mapped;
}

std::optional<Range> program_memory_at(const void* address) {
  const std::lock_guard lock{doubled::process().mutex};
  const auto allocation = doubled::allocation_at(address);
  if (!allocation) return std::nullopt;
  const std::ptrdiff_t offset = doubled::locate(address, 0)->storage - allocation->storage.data();
  return Range{static_cast<std::byte*>(const_cast<void*>(address)) - offset, allocation->storage.size(),
               allocation->device};
}

std::optional<Range> any_memory_at(const void* address) {
  const std::optional<Range> range = AddressSpace::instance().find(address);
  return range ? range : program_memory_at(address);
}

}  // namespace simulator
