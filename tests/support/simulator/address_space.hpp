// The memory that real NCCL has allocated, which is all host memory, and how to tell the program's from it.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

namespace simulator {

/// What cuMemCreate makes: a file in memory, so that other processes can map it.
class PhysicalMemory : public std::enable_shared_from_this<PhysicalMemory> {
 public:
  PhysicalMemory(int file, const CUmemAllocationProp& properties) : file_{file}, properties_{properties} {}
  PhysicalMemory(const PhysicalMemory&) = delete;
  PhysicalMemory& operator=(const PhysicalMemory&) = delete;
  ~PhysicalMemory();

  [[nodiscard]] int file() const { return file_; }
  [[nodiscard]] const CUmemAllocationProp& properties() const { return properties_; }

 private:
  int file_;
  CUmemAllocationProp properties_;
};

struct Range {
  std::byte* start = nullptr;
  std::size_t bytes = 0;
  int device = 0;
  std::shared_ptr<PhysicalMemory> physical = nullptr;  ///< null unless cuMemMap mapped it
};

class AddressSpace {
 public:
  static AddressSpace& instance();

  /// Records memory as the current device's.
  void add(void* start, std::size_t bytes, std::shared_ptr<PhysicalMemory> physical = nullptr);

  /// Forgets the ranges that start within `bytes` of `start`, and makes any access to them fault. False
  /// unless one begins at `start`.
  bool remove(void* start, std::size_t bytes = 1);

  [[nodiscard]] std::optional<Range> find(const void* address) const;

 private:
  mutable std::mutex mutex_;
  std::map<const std::byte*, Range> ranges_;
};

/// Addresses that fault on any access. They replace what is at `start`, unless that is null. Null on failure.
void* map_inaccessible(void* start, std::size_t bytes);

/// The double's allocation that holds `address`, if any. Real NCCL must not touch it.
std::optional<Range> program_memory_at(const void* address);

/// Real NCCL's or the program's.
std::optional<Range> any_memory_at(const void* address);

}  // namespace simulator
