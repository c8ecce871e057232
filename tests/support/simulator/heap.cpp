// Real NCCL's heap. A small block that it frees is poisoned and held back for a while, so a late read finds
// no usable pointer, and a late write is noticed. A large one becomes inaccessible.
#include <malloc.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <map>
#include <mutex>
#include <span>

#include "../double/process.hpp"
#include "address_space.hpp"
#include "control.hpp"
#include "functions.hpp"

namespace simulator {
namespace {

class Quarantine {
 public:
  void add(void* pointer) {
    const Block block{static_cast<unsigned char*>(pointer), malloc_usable_size(pointer)};
    if (block.empty()) return;
    std::memset(block.data(), poison, block.size());
    const std::lock_guard lock{mutex_};
    blocks_.push_back(block);
    for (bytes_ += block.size(); bytes_ > capacity; blocks_.pop_front()) {
      check(blocks_.front());
      bytes_ -= blocks_.front().size();
      std::free(blocks_.front().data());
    }
  }

  void check_all() {
    const std::lock_guard lock{mutex_};
    std::ranges::for_each(blocks_, check);
  }

 private:
  using Block = std::span<unsigned char>;

  static constexpr unsigned char poison = 0xa5;
  static constexpr std::size_t capacity = std::size_t{2} << 20;  // what a few communicators free

  static void check(Block block) {
    if (block.front() == poison && std::memcmp(block.data(), block.data() + 1, block.size() - 1) == 0) return;
    const auto changed = std::ranges::find_if(block, [](unsigned char byte) { return byte != poison; });
    std::fprintf(stderr, "simulator: byte %td of %zu was written after NCCL had freed them\n",
                 changed - block.begin(), block.size());
    std::abort();
  }

  std::mutex mutex_;
  std::deque<Block> blocks_;
  std::size_t bytes_ = 0;
};

/// NCCL allocates tens of megabytes for each communicator and touches little of them. In mappings of their
/// own, they are neither filled when they are allocated nor when they are freed.
class LargeBlocks {
 public:
  static constexpr std::size_t least_bytes = std::size_t{64} << 10;

  void* allocate(std::size_t bytes) {
    void* const start = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED) return nullptr;
    const std::lock_guard lock{mutex_};
    sizes_[start] = bytes;
    return start;
  }

  /// Zero for any other block.
  std::size_t size_of(void* start) {
    const std::lock_guard lock{mutex_};
    const auto block = sizes_.find(start);
    return block == sizes_.end() ? 0 : block->second;
  }

  void deallocate(void* start) {
    const std::lock_guard lock{mutex_};
    map_inaccessible(start, sizes_.extract(start).mapped());
  }

 private:
  std::mutex mutex_;
  std::map<void*, std::size_t> sizes_;
};

LargeBlocks& large_blocks() { return doubled::immortal<LargeBlocks>(); }

void* heap_allocate(std::size_t bytes) {
  return bytes < LargeBlocks::least_bytes ? std::malloc(bytes) : large_blocks().allocate(bytes);
}

void* heap_allocate_zeroed(std::size_t count, std::size_t size) {
  return count * size < LargeBlocks::least_bytes ? std::calloc(count, size) : heap_allocate(count * size);
}

void heap_free(void* start) {
  if (large_blocks().size_of(start) != 0) return large_blocks().deallocate(start);
  doubled::immortal<Quarantine>().add(start);
}

void* heap_reallocate(void* start, std::size_t bytes) {
  const std::size_t old_bytes = large_blocks().size_of(start);
  if (old_bytes == 0) return std::realloc(start, bytes);
  void* const moved = heap_allocate(bytes);
  if (moved == nullptr) return nullptr;
  std::memcpy(moved, start, std::min(bytes, old_bytes));
  heap_free(start);
  return moved;
}

void* heap_fill(void* start, int value, std::size_t bytes) {
  const bool clears_large_block =
      value == 0 && bytes >= LargeBlocks::least_bytes && large_blocks().size_of(start) == bytes;
  return clears_large_block && madvise(start, bytes, MADV_DONTNEED) == 0 ? start
                                                                         : std::memset(start, value, bytes);
}

}  // namespace

void check_freed_memory() { doubled::immortal<Quarantine>().check_all(); }

void add_heap_functions(Functions& imports) {
  using std::size_t;
  imports.add("malloc", [](size_t bytes) { return heap_allocate(bytes); });
  imports.add("calloc", [](size_t count, size_t size) { return heap_allocate_zeroed(count, size); });
  imports.add("realloc", [](void* start, size_t bytes) { return heap_reallocate(start, bytes); });
  imports.add("free", [](void* start) { heap_free(start); });
  imports.add("memset", [](void* start, int value, size_t bytes) { return heap_fill(start, value, bytes); });
}

}  // namespace simulator
