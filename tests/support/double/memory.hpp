// Device memory. Its addresses lie in a range that faults on any access; the bytes live elsewhere.
#pragma once

#include <optional>

#include "mapping.hpp"

namespace doubled {

inline constexpr std::size_t device_capacity = std::size_t{80} << 30;

/// What unwritten and corrupted memory holds: huge, or at least conspicuous, in every element type.
inline constexpr std::byte garbage{0x7b};

enum class Allocator { cuda_malloc, cuda_malloc_host, nccl_mem_alloc, cuda_ipc };

struct Allocation {
  Allocator allocator;
  int device;
  Mapping storage;
  std::vector<bool> poisoned;  ///< for each block, since a large allocation is filled as it is used
  int registrations = 0;
  std::atomic<bool> freed = false;
  int file = -1;  ///< holds the bytes once processes share them; those that opened a handle lock it
};

/// Bytes that a call names, in any kind of memory.
struct Region {
  std::shared_ptr<Allocation> allocation;  ///< null for pageable host memory
  std::byte* storage = nullptr;
  std::size_t size = 0;

  bool pageable() const { return !allocation; }
  bool on_device() const { return allocation && allocation->allocator != Allocator::cuda_malloc_host; }

  /// The part at `index` of `parts` equal ones.
  Region part(std::size_t index, std::size_t parts) const {
    return {allocation, storage + index * (size / parts), size / parts};
  }

  /// Where the bytes really are. Work asks when it runs, which catches memory freed since the call.
  std::byte* data() const {
    if (allocation && allocation->freed) violation("its memory has been freed");
    return storage;
  }
};

/// Allocates on the current device. The contents are garbage.
void* allocate(Allocator allocator, std::size_t bytes);

/// Synchronises the allocation's device, then frees it.
void deallocate(Allocator allocator, void* pointer);

/// The live allocation that holds `pointer`, if any.
std::shared_ptr<const Allocation> allocation_at(const void* pointer);

/// How many bytes that allocation has from `pointer` on, or 0.
std::size_t bytes_from(const void* pointer);

/// The `bytes` at `pointer`, or nothing if they run past the end of its allocation.
/// A device address outside every live allocation is a violation.
std::optional<Region> locate(const void* pointer, std::size_t bytes);

std::size_t live_allocations();

}  // namespace doubled
