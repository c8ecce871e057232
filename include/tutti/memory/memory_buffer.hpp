#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include <tutti/comm/holds.hpp>
#include <tutti/memory/array.hpp>

namespace tutti {

/// A shaped view of pooled memory, which it keeps alive. Its copies show the same elements.
template <Transferable T, Memory memory>
class Scratch : public View<T, memory> {
 public:
  Scratch() = default;
  Scratch(std::shared_ptr<detail::Block> block, const Shape& shape)
      : View<T, memory>{block ? reinterpret_cast<T*>(block->data()) : nullptr, shape},
        block_{std::move(block)} {}

 private:
  std::shared_ptr<detail::Block> block_;
};

// A temporary one will do for a deferred call, because the call holds the block.
template <Transferable T, Memory memory>
struct buffer_traits<Scratch<T, memory>> : detail::OwnBufferTraits<memory, true> {};

/// What the pool holds for one name, dtype and device.
struct PoolEntry {
  std::string name;    ///< as given to `get`
  DType dtype;         ///< of its elements
  int device;          ///< 0 in host memory
  bool symmetric;      ///< whether `get_symmetric` made it
  std::size_t blocks;  ///< more than one if a request came while a call held a block
  std::size_t bytes;   ///< of all its blocks
};

/// The process's pool of scratch memory on a back end. It is safe across threads, and is never destroyed.
template <Backend B>
class [[gnu::visibility("default")]] MemoryBuffer {
 public:
  MemoryBuffer(const MemoryBuffer&) = delete;
  MemoryBuffer& operator=(const MemoryBuffer&) = delete;

  /// The one pool, across shared libraries too.
  static MemoryBuffer& instance() {
    static MemoryBuffer& pool = *new MemoryBuffer;
    return pool;
  }

  /// Uninitialised memory on the current device. The same name and dtype give the same memory if the shape
  /// fits, unless a recorded or unwaited call still uses it.
  template <Transferable T = bfloat16>
  [[nodiscard]] Scratch<T, B::memory> get(std::string_view name, const Shape& shape,
                                          Site site = Site::current()) {
    const std::size_t bytes = detail::bytes_for<T>(shape, site);
    if (bytes == 0) return {nullptr, shape};
    const Lookup key{name, dtype_v<T>, B::Engine::current_device(), 0};
    if (auto found = find(key, bytes)) return {std::move(found->block), shape};
    drop_unheld(key);  // first, so that growing needs no room for both sizes
    return {add(key, detail::allocate_for<B>("MemoryBuffer::get", site, bytes, std::get<2>(key)), bytes),
            shape};
  }

  /// Collective, with one shape on all ranks. The same from `allocate_symmetric`'s memory.
  template <Transferable T = bfloat16>
  [[nodiscard]] Scratch<T, B::memory> get_symmetric(const Communicator<B>& comm, std::string_view name,
                                                    const Shape& shape, Site site = Site::current()) {
    auto& state = detail::state_at(comm, site);
    const std::size_t bytes = detail::bytes_for<T>(shape, site);
    const Lookup key{name, dtype_v<T>, comm.device(),
                     detail::mix(state.team().id, detail::to_size(comm.rank()))};
    const auto found = find(key, bytes);
    if (detail::agree_on(state, {bytes, found ? found->serial : 0}, site)) return {found->block, shape};
    if (bytes == 0) return {nullptr, shape};
    drop_unheld(key);
    drop_orphans();
    return {add(key, detail::allocate_symmetric(state, bytes, site), bytes, state.next_salt(),
                state.weak_from_this()),
            shape};
  }

  /// What it holds, by name.
  [[nodiscard]] std::vector<PoolEntry> entries() const {
    const std::lock_guard lock{mutex_};
    std::vector<PoolEntry> report;
    for (const auto& [key, slots] : entries_) {
      const auto& [name, dtype, device, team] = key;
      report.push_back({name, dtype, device, team != 0, slots.size(), 0});
      for (const Slot& slot : slots) report.back().bytes += slot.block->bytes();
    }
    return report;
  }

  /// The bytes that it holds.
  [[nodiscard]] std::size_t bytes() const {
    std::size_t total = 0;
    for (const PoolEntry& entry : entries()) total += entry.bytes;
    return total;
  }

  /// Lets go of everything. A block is freed once no Scratch and no call uses it.
  void release() {
    Entries dropped;
    const std::lock_guard lock{mutex_};
    dropped.swap(entries_);
  }

  /// Lets go of one name, of every dtype and device.
  void release(std::string_view name) {
    const std::lock_guard lock{mutex_};
    std::erase_if(entries_, [&](const auto& entry) { return std::get<0>(entry.first) == name; });
  }

 private:
  /// The name, dtype and device, and for symmetric memory the communicator.
  using Key = std::tuple<std::string, DType, int, std::uint64_t>;
  using Lookup = std::tuple<std::string_view, DType, int, std::uint64_t>;

  struct Slot {
    std::shared_ptr<detail::Block> block;
    std::uint64_t serial;  // tells symmetric blocks apart, alike on all ranks
    std::weak_ptr<void> communicator;
  };
  using Entries = std::map<Key, std::vector<Slot>, std::less<>>;

  MemoryBuffer() = default;

  std::optional<Slot> find(const Lookup& key, std::size_t bytes) const {
    const std::lock_guard lock{mutex_};
    const auto entry = entries_.find(key);
    if (entry == entries_.end()) return std::nullopt;
    for (const Slot& slot : entry->second) {
      if (slot.block->bytes() >= bytes && !slot.block->is_held()) return slot;
    }
    return std::nullopt;
  }

  void drop_unheld(const Lookup& key) {
    std::vector<Slot> dropped;  // freed after the lock is released, as freeing waits for the device
    const std::lock_guard lock{mutex_};
    const auto entry = entries_.find(key);
    if (entry == entries_.end()) return;
    dropped = entry->second;
    std::erase_if(entry->second, [](const Slot& slot) { return !slot.block->is_held(); });
    if (entry->second.empty()) entries_.erase(entry);
  }

  /// Symmetric blocks whose communicator has gone can never be asked for again.
  void drop_orphans() {
    Entries dropped;
    const std::lock_guard lock{mutex_};
    for (auto entry = entries_.begin(); entry != entries_.end();) {
      const Slot& slot = entry->second.front();
      const auto current = entry++;
      if (slot.serial != 0 && slot.communicator.expired()) dropped.insert(entries_.extract(current));
    }
  }

  std::shared_ptr<detail::Block> add(const Lookup& key, detail::Allocation memory, std::size_t bytes,
                                     std::uint64_t serial = 0, const std::weak_ptr<void>& communicator = {}) {
    auto block = std::make_shared<detail::Block>(std::move(memory), bytes);
    const std::lock_guard lock{mutex_};
    entries_[Key{key}].push_back({block, serial, communicator});
    return block;
  }

  mutable std::mutex mutex_;
  Entries entries_;
};

}  // namespace tutti
