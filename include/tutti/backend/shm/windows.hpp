#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include <tutti/backend/cpu/chunking.hpp>
#include <tutti/core/comm_info.hpp>
#include <tutti/core/region.hpp>
#include <tutti/os/copy_on_fork.hpp>
#include <tutti/os/shared_memory.hpp>

namespace tutti::detail::shm {

/// The memory of one window.
struct WindowMemory {
  WindowMemory(SharedMemory shared, std::size_t stride, int rank)
      : memory{std::move(shared)}, own{memory.data() + stride * to_size(rank)}, copy_on_fork{{own, stride}} {}

  SharedMemory memory;
  std::byte* own;  ///< this rank's buffer
  CopyOnFork copy_on_fork;
};

/// The whole pages among `bytes` bytes at this offset of a window, counted from that offset.
inline cpu::Chunk whole_pages(std::size_t offset, std::size_t bytes) {
  const std::size_t first = round_up_to_page(offset), last = (offset + bytes) & ~(page_size() - 1);
  return first < last ? cpu::Chunk{first - offset, last - first} : cpu::Chunk{};
}

/// A communicator's windows. A window is a symmetric allocation: the ranks' buffers lie `stride` bytes apart
/// in memory that all of them map.
class WindowTable {
 public:
  /// Where a region lies in a window.
  struct Location {
    std::uint64_t window = 0;  ///< its number, which is the same on all ranks; 0 if the region lies in none
    std::size_t offset = 0;
    std::size_t stride = 0;
    /// The part of the region whose pages hold no other part of the array.
    cpu::Chunk own_pages{};

    /// Equal on ranks that mean the same bytes of the same window.
    [[nodiscard]] std::uint64_t digest() const { return mix(window, offset); }
  };

  /// `own` starts a page, and `stride` is a number of whole pages.
  void add(const std::shared_ptr<WindowMemory>& memory, const Region& own, std::size_t stride) {
    std::erase_if(windows_, [](const Window& window) { return window.memory.expired(); });
    windows_.push_back({memory, own, stride, ++added_});
  }

  [[nodiscard]] bool empty() const { return windows_.empty(); }

  [[nodiscard]] Location find(const Region& region) const {
    for (const Window& window : windows_) {
      if (window.own.first() <= region.first() && region.last() <= window.own.last() &&
          !window.memory.expired()) {
        const std::size_t begin = region.first() - window.own.first();
        const bool is_last = region.last() == window.own.last();  // the rest of its page is unused
        cpu::Chunk pages = whole_pages(begin, is_last ? window.stride - begin : region.bytes);
        pages.bytes = std::min(pages.bytes, region.bytes - pages.offset);
        return {window.number, begin, window.stride, pages};
      }
    }
    return {};
  }

  /// A rank's buffer in a window, which stays mapped while the result lives. Null if this rank has freed it.
  [[nodiscard]] std::shared_ptr<std::byte> buffer_of(int rank, std::uint64_t number) const {
    const auto window = std::ranges::find(windows_, number, &Window::number);
    const std::shared_ptr<WindowMemory> mapped = window == windows_.end() ? nullptr : window->memory.lock();
    if (!mapped) return nullptr;
    return {mapped, mapped->memory.data() + window->stride * to_size(rank)};
  }

 private:
  struct Window {
    std::weak_ptr<WindowMemory> memory;
    Region own;
    std::size_t stride;
    std::uint64_t number;
  };

  std::vector<Window> windows_;
  std::uint64_t added_ = 0;
};

}  // namespace tutti::detail::shm
