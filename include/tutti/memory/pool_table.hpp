#pragma once

#include <atomic>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

#include <pthread.h>

#include <tutti/comm/holds.hpp>
#include <tutti/core/stream_id.hpp>

// A pool has an *entry* for each name, dtype, device and *owner*, which says who may ask for it. An entry has
// one block, and more while calls hold the earlier ones. Freeing waits for the device, so no block ends while
// the table is locked.
namespace tutti::detail {

/// The defaults stand for anyone.
struct PoolOwner {
  std::uint64_t communicator = 0;  ///< of symmetric memory
  std::uint64_t rank = 0;          ///< the id of a LocalRank
  StreamId stream{};

  auto operator<=>(const PoolOwner&) const = default;
};

using PoolKey = std::tuple<std::string_view, DType, int, PoolOwner>;

struct PoolSlot {
  std::shared_ptr<Block> block{};
  std::uint64_t serial = 0;  ///< tells symmetric blocks apart, alike on all ranks
  std::uint64_t thread = 0;  ///< the last to take it
};

/// The blocks of one back end's pool. It is safe across threads and forks.
template <Backend B>
class [[gnu::visibility("default")]] PoolTable {
 public:
  /// It is never destroyed.
  static PoolTable& instance() {
    static PoolTable& table = *new PoolTable;
    [[maybe_unused]] static const int registered = ::pthread_atfork(
        [] { table.mutex_.lock(); }, [] { table.mutex_.unlock(); }, [] { table.mutex_.unlock(); });
    return table;
  }

  /// A value for `StreamId::thread`. A thread may get that of one which has ended, and so reuse its blocks.
  static std::uint64_t thread_key() { return reinterpret_cast<std::uintptr_t>(&thread_serial()); }

  /// A block of at least `bytes` that no call holds, and that no other thread's Scratch shows if each thread
  /// has its own. The slot is empty if there is none.
  PoolSlot take(const PoolKey& key, std::size_t bytes) {
    const std::uint64_t thread = thread_serial();
    const PoolOwner& owner = std::get<PoolOwner>(key);
    const std::lock_guard lock{mutex_};
    const auto found = entries_.find(key);
    if (found == entries_.end()) return {};
    Entry& entry = found->second;
    entry.last_thread = thread;
    for (auto slot = entry.skip_held(); slot != entry.slots.end(); ++slot) {
      if (slot->block->bytes() < bytes || slot->block->is_held() ||
          (owner.stream.thread != 0 && slot->thread != thread && slot->block.use_count() != 1))
        continue;
      if (slot->thread != thread && owner == PoolOwner{}) slot->block->share();
      slot->thread = thread;
      return *slot;
    }
    return {};
  }

  /// Whether this thread was the last to ask for the entry.
  [[nodiscard]] bool asked_last(const PoolKey& key) const {
    const std::lock_guard lock{mutex_};
    const auto found = entries_.find(key);
    return found != entries_.end() && found->second.last_thread == thread_serial();
  }

  /// The entry goes once `lifetime` has expired, since nobody can ask for it then. Null means never.
  void add(const PoolKey& key, const std::shared_ptr<Block>& block, std::uint64_t serial,
           const std::shared_ptr<const void>& lifetime) {
    const std::lock_guard lock{mutex_};
    if (lifetime) lifetimes_.try_emplace(id_of(std::get<PoolOwner>(key)), lifetime);
    Entry& entry = entries_[Key{key}];
    entry.last_thread = thread_serial();
    entry.slots.push_back({block, serial, thread_serial()});
    bytes_ += block->bytes();
  }

  /// Drops the blocks of one entry that no call holds.
  void drop_unheld(const PoolKey& key) {
    std::vector<PoolSlot> dropped;
    const std::lock_guard lock{mutex_};
    const auto found = entries_.find(key);
    if (found == entries_.end()) return;
    Entry& entry = found->second;
    auto kept = entry.skip_held();
    dropped.assign(kept, entry.slots.end());
    for (const PoolSlot& slot : dropped) {
      if (slot.block->is_held()) {
        *kept++ = slot;
      } else {
        bytes_ -= slot.block->bytes();
      }
    }
    entry.slots.erase(kept, entry.slots.end());
    if (entry.slots.empty()) entries_.erase(found);
  }

  /// Drops the entries whose lifetimes have expired, but not those of a graph.
  void drop_orphans() {
    Entries dropped;
    const std::lock_guard lock{mutex_};
    if (std::erase_if(lifetimes_, [](const auto& known) { return known.second.expired(); }) == 0) return;
    for (auto next = entries_.begin(); next != entries_.end();) {
      const auto entry = next++;
      const PoolOwner& owner = std::get<PoolOwner>(entry->first);
      if (id_of(owner) != OwnerId{} && owner.stream.capture == 0 && !lifetimes_.contains(id_of(owner)))
        move_out(entry, dropped);
    }
  }

  void drop(std::string_view name) {
    Entries dropped;
    const std::lock_guard lock{mutex_};
    for (auto next = entries_.lower_bound(PoolKey{name, DType{}, 0, PoolOwner{}});
         next != entries_.end() && std::get<0>(next->first) == name;)
      move_out(next++, dropped);
  }

  void drop_all() {
    Entries dropped;
    const std::lock_guard lock{mutex_};
    dropped.swap(entries_);
    bytes_ = 0;
  }

  [[nodiscard]] std::size_t bytes() const {
    const std::lock_guard lock{mutex_};
    return bytes_;
  }

  /// In the order of the keys.
  template <std::invocable<const PoolKey&, const std::vector<PoolSlot>&> Visit>
  void for_each(Visit visit) const {
    const std::lock_guard lock{mutex_};
    for (const auto& [key, entry] : entries_) visit(key, entry.slots);
  }

 private:
  struct Entry {
    /// The first slot that no call holds. It looks at each slot once, until a hold ends.
    std::vector<PoolSlot>::iterator skip_held() {
      if (const std::uint64_t now = Block::releases(); std::exchange(releases, now) != now) held = 0;
      while (held < slots.size() && slots[held].block->is_held()) ++held;
      return slots.begin() + static_cast<std::ptrdiff_t>(held);
    }

    std::vector<PoolSlot> slots;
    std::size_t held = 0;
    std::uint64_t releases = 0;
    std::uint64_t last_thread = 0;
  };
  using Key = std::tuple<std::string, DType, int, PoolOwner>;
  using Entries = std::map<Key, Entry, std::less<>>;
  using OwnerId = std::pair<std::uint64_t, std::uint64_t>;

  PoolTable() = default;

  static OwnerId id_of(const PoolOwner& owner) { return {owner.communicator, owner.rank}; }

  /// No other thread has had it.
  static const std::uint64_t& thread_serial() {
    static constinit std::atomic<std::uint64_t> last{0};
    static constinit thread_local std::uint64_t serial = 0;
    if (serial == 0) serial = ++last;
    return serial;
  }

  void move_out(typename Entries::iterator entry, Entries& dropped) {
    for (const PoolSlot& slot : entry->second.slots) bytes_ -= slot.block->bytes();
    dropped.insert(entries_.extract(entry));
  }

  mutable std::mutex mutex_;
  Entries entries_;
  std::map<OwnerId, std::weak_ptr<const void>> lifetimes_;
  std::size_t bytes_ = 0;
};

}  // namespace tutti::detail
