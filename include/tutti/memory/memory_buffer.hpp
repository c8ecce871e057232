#pragma once

#include <algorithm>
#include <concepts>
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
#include <tutti/core/stream_id.hpp>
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

/// What the pool holds for one name, dtype and device, and for one stream if `get` was given a target.
struct PoolEntry {
  std::string name;    ///< as given to `get`
  DType dtype;         ///< of its elements
  int device;          ///< 0 in host memory
  bool symmetric;      ///< whether `get_symmetric` made it
  std::size_t blocks;  ///< more than one if a request came while a call or a graph held a block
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

  /// Uninitialised memory on the target's device, for work on its stream. The same name, dtype, rank and
  /// stream give the same memory if the shape fits, unless a recorded or unwaited call still uses it. Each
  /// graph capture counts as a stream, and on `Host` and `Mpi` each thread.
  template <Transferable T = bfloat16, OrderedTarget To>
    requires std::same_as<BackendOf<To>, B>
  [[nodiscard]] Scratch<T, B::memory> get(const To& to, std::string_view name, const Shape& shape,
                                          Site site = Site::current()) {
    const auto route = detail::Access::route(to, site);
    auto& engine = state_of(route).engine();
    const int world_rank = engine.info().world_ranks[detail::to_size(route.rank())];
    return get_block<T>(
        {name, dtype_v<T>, engine.device(), {.rank = world_rank, .stream = engine.stream_id(route.stream())}},
        shape, site);
  }

  /// The same on the current device, with one block for all streams and threads. On `Nccl`, a call that uses
  /// it is an ArgumentError while another stream's call on an earlier request has not finished.
  template <Transferable T = bfloat16>
  [[nodiscard]] Scratch<T, B::memory> get(std::string_view name, const Shape& shape,
                                          Site site = Site::current()) {
    if (detail::bytes_for<T>(shape, site) == 0) return {nullptr, shape};
    return get_block<T>({name, dtype_v<T>, B::Engine::current_device(), {}}, shape, site);
  }

  /// Collective, with one shape on all ranks. The same from `allocate_symmetric`'s memory.
  template <Transferable T = bfloat16>
  [[nodiscard]] Scratch<T, B::memory> get_symmetric(const Communicator<B>& comm, std::string_view name,
                                                    const Shape& shape, Site site = Site::current()) {
    auto& state = detail::state_at(comm, site);
    const std::size_t bytes = detail::bytes_for<T>(shape, site);
    const Lookup key{name,
                     dtype_v<T>,
                     comm.device(),
                     {.communicator = detail::mix(state.info().id, detail::to_size(comm.rank()))}};
    const auto found = find(key, bytes);
    if (detail::agree_on(state, {bytes, found ? found->serial : 0}, site))
      return hand_out<T>(found->block, shape);
    if (bytes == 0) return {nullptr, shape};
    drop_unheld(key);
    drop_orphans();
    return hand_out<T>(add(key, detail::allocate_symmetric(state, bytes, site), bytes, state.next_salt(),
                           state.weak_from_this()),
                       shape);
  }

  /// What it holds, by name.
  [[nodiscard]] std::vector<PoolEntry> entries() const {
    const std::lock_guard lock{mutex_};
    std::vector<PoolEntry> report;
    for (const auto& [key, slots] : entries_) {
      const auto& [name, dtype, device, owner] = key;
      report.push_back({name, dtype, device, owner.communicator != 0, slots.size(), 0});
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

  /// Lets go of one name, of every dtype, device and stream.
  void release(std::string_view name) {
    const std::lock_guard lock{mutex_};
    std::erase_if(entries_, [&](const auto& entry) { return std::get<0>(entry.first) == name; });
  }

 private:
  /// Who may use an entry. The defaults stand for anyone.
  struct Owner {
    std::uint64_t communicator = 0;  // of symmetric memory
    int rank = -1;                   // in the world
    detail::StreamId stream{};

    auto operator<=>(const Owner&) const = default;
  };
  /// The name, dtype, device and owner.
  using Key = std::tuple<std::string, DType, int, Owner>;
  using Lookup = std::tuple<std::string_view, DType, int, Owner>;

  struct Slot {
    std::shared_ptr<detail::Block> block;
    std::uint64_t serial;  // tells symmetric blocks apart, alike on all ranks
    std::weak_ptr<void> communicator;
  };
  using Entries = std::map<Key, std::vector<Slot>, std::less<>>;

  MemoryBuffer() = default;

  template <Transferable T>
  Scratch<T, B::memory> get_block(const Lookup& key, const Shape& shape, const Site& site) {
    const std::size_t bytes = detail::bytes_for<T>(shape, site);
    if (bytes == 0) return {nullptr, shape};
    if (auto found = find(key, bytes)) return hand_out<T>(std::move(found->block), shape);
    // First, so that growing needs no room for both sizes. A graph goes on using the smaller block.
    if (std::get<Owner>(key).stream.capture == 0) drop_unheld(key);
    return hand_out<T>(
        add(key, detail::allocate_for<B>("MemoryBuffer::get", site, bytes, std::get<int>(key)), bytes),
        shape);
  }

  template <Transferable T>
  static Scratch<T, B::memory> hand_out(std::shared_ptr<detail::Block> block, const Shape& shape) {
    detail::StreamHistory* const history = block->history();
    if (history == nullptr) return {std::move(block), shape};
    history->has_new_request = true;
    ++history->live_requests;
    const std::shared_ptr<void> request{nullptr, [block](void*) { --block->history()->live_requests; }};
    return {{request, block.get()}, shape};
  }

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
    const bool is_for_any_stream = B::memory == Memory::device && std::get<Owner>(key).rank < 0;
    auto block = std::make_shared<detail::Block>(
        std::move(memory), bytes,
        is_for_any_stream ? std::make_unique<detail::StreamHistory>(std::get<0>(key)) : nullptr);
    const std::lock_guard lock{mutex_};
    entries_[Key{key}].push_back({block, serial, communicator});
    return block;
  }

  mutable std::mutex mutex_;
  Entries entries_;
};

}  // namespace tutti
