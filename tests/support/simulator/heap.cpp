// The heap memory that real NCCL frees is poisoned and held back for a while. A late read then finds no
// usable pointer, and a late write is noticed.
#include <malloc.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <mutex>
#include <span>

#include "../double/process.hpp"
#include "control.hpp"
#include "functions.hpp"

namespace simulator {
namespace {

class Quarantine {
 public:
  void add(void* pointer) {
    const Block block{static_cast<unsigned char*>(pointer), malloc_usable_size(pointer)};
    if (block.empty() || block.size() > largest_block) return std::free(pointer);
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
  static constexpr std::size_t largest_block = std::size_t{6} << 20;  // more than a communicator takes
  static constexpr std::size_t capacity = std::size_t{24} << 20;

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

}  // namespace

void check_freed_memory() { doubled::immortal<Quarantine>().check_all(); }

void add_heap_functions(Functions& imports) {
  imports.add("free", [](void* pointer) { doubled::immortal<Quarantine>().add(pointer); });
}

}  // namespace simulator
