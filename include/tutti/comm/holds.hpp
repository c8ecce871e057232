#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include <pthread.h>

#include <tutti/comm/backend.hpp>

namespace tutti::detail {

/// The calls on a block that the pool hands out without knowing the stream. A back end with streams keeps it,
/// to find two requests for the block that are in use at once.
struct StreamHistory {
  explicit StreamHistory(std::string_view pool_name) : name{pool_name} {}

  const std::string name;
  std::atomic<int> live_requests{0};         ///< those whose Scratch, or a copy of it, still exists
  std::atomic<bool> has_new_request{false};  ///< since the last call

  std::mutex mutex;  ///< guards the rest, which is about the last call
  StreamId stream{};
  std::shared_ptr<void> event;  ///< the back end's, recorded behind it
};

/// The lowest and the highest address of some regions. One thread at a time adds, and any may ask.
class AddressBounds {
 public:
  void add(const Region& region) {
    if (highest_ == 0 || region.first() < lowest_) lowest_ = region.first();
    if (region.last() > highest_) highest_ = region.last();
  }

  [[nodiscard]] TUTTI_FORCE_INLINE bool may_contain(const Region& region) const {
    return region.first() < highest_.load(std::memory_order_relaxed) &&
           region.first() >= lowest_.load(std::memory_order_relaxed);
  }

 private:
  std::atomic<std::uintptr_t> lowest_{0}, highest_{0};
};

/// Memory that a pool hands out again and again. A deferred call finds it by any address within it,
/// whatever span the user made of it, and holds it so that the pool does not hand it out meanwhile.
class [[gnu::visibility("default")]] Block : public std::enable_shared_from_this<Block> {
 public:
  Block(Allocation memory, std::size_t bytes, std::unique_ptr<StreamHistory> history)
      : memory_{std::move(memory)}, region_{memory_.get(), bytes}, history_{std::move(history)} {
    const std::lock_guard lock{registry().mutex};
    registry().by_end[region_.last()] = this;
    registry().in_use.store(true, std::memory_order_release);
    bounds.add(region_);
    if (history_) bounds_with_history.add(region_);
  }
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;
  ~Block() {
    const std::lock_guard lock{registry().mutex};
    registry().by_end.erase(region_.last());
    if (is_shared_) --shared_blocks;
  }

  [[nodiscard]] std::byte* data() const { return region_.data; }
  [[nodiscard]] std::size_t bytes() const { return region_.bytes; }
  [[nodiscard]] bool is_held() const { return holds_.load(std::memory_order_acquire) != 0; }

  /// How many holds have ended in the process. While it stays the same, a held block stays held.
  static std::uint64_t releases() { return ended_holds.load(std::memory_order_acquire); }

  /// Null if the block is one stream's.
  [[nodiscard]] StreamHistory* history() const { return history_.get(); }

  /// False if `region` is surely in no block, or in none with a history. They take no lock.
  TUTTI_FORCE_INLINE static bool may_contain(const Region& region) { return bounds.may_contain(region); }
  TUTTI_FORCE_INLINE static bool may_have_history(const Region& region) {
    return bounds_with_history.may_contain(region);
  }

  struct Release {
    std::shared_ptr<Block> owner;
    void operator()(Block* block) {
      block->holds_.fetch_sub(1, std::memory_order_release);
      ended_holds.fetch_add(1, std::memory_order_release);
      owner.reset();
    }
  };
  using Hold = std::unique_ptr<Block, Release>;

  /// The block that `region` lies in; null if it lies in none.
  static std::shared_ptr<Block> find(const Region& region) {
    Registry& blocks = registry();
    if (region.bytes == 0 || !blocks.in_use.load(std::memory_order_acquire)) return nullptr;
    const std::lock_guard lock{blocks.mutex};
    const auto found = blocks.by_end.upper_bound(region.first());
    if (found == blocks.by_end.end() || !found->second->region_.overlaps(region)) return nullptr;
    return found->second->weak_from_this().lock();
  }

  /// Notes that the pool has given it to a second thread, which it cannot tell from a second rank.
  void share() {
    claimer = &claim_shared;
    if (!is_shared_.exchange(true)) ++shared_blocks;
  }

  static bool any_is_shared() { return shared_blocks.load(std::memory_order_acquire) != 0; }

  /// For each call of `rank`, if `any_is_shared`. False if `region` lies in a shared block that another rank,
  /// which is still alive, has used on another thread.
  static bool claim(const Region& region, const std::shared_ptr<const void>& rank) {
    return claimer.load()(region, rank);
  }

  /// Holds the block that `region` lies in.
  static Hold hold(const Region& region) {
    std::shared_ptr<Block> owner = find(region);
    if (!owner) return nullptr;
    Block* const block = owner.get();
    block->holds_.fetch_add(1, std::memory_order_relaxed);
    return {block, Release{std::move(owner)}};
  }

 private:
  struct Registry {
    std::mutex mutex;
    std::map<std::uintptr_t, Block*> by_end;
    std::atomic<bool> in_use;
  };

  /// One in the process, across shared libraries too. It is never destroyed, as blocks may outlive `main`.
  static Registry& registry() {
    static Registry& blocks = *new Registry{};
    [[maybe_unused]] static const int registered = ::pthread_atfork(
        [] { blocks.mutex.lock(); }, [] { blocks.mutex.unlock(); }, [] { blocks.mutex.unlock(); });
    return blocks;
  }

  static bool claim_shared(const Region& region, const std::shared_ptr<const void>& rank) {
    const std::shared_ptr<Block> block = find(region);
    if (!block || !block->is_shared_) return true;
    const std::lock_guard lock{registry().mutex};
    const std::shared_ptr<const void> user = block->user_.lock();
    if (user && user != rank && ::pthread_equal(block->user_thread_, ::pthread_self()) == 0) return false;
    block->user_ = rank;
    block->user_thread_ = ::pthread_self();
    return true;
  }

  // A pointer, so that a program with no pool does not compile the function.
  static constinit inline std::atomic<decltype(&claim_shared)> claimer{nullptr};
  static constinit inline AddressBounds bounds, bounds_with_history;
  static constinit inline std::atomic<std::uint64_t> ended_holds{0};
  static constinit inline std::atomic<std::size_t> shared_blocks{0};

  Allocation memory_;
  Region region_;
  std::unique_ptr<StreamHistory> history_;
  std::atomic<int> holds_{0};
  std::atomic<bool> is_shared_{false};
  std::weak_ptr<const void> user_;  // guarded by the registry's mutex, as is the next
  pthread_t user_thread_{};
};

/// For whatever borrows a buffer beyond one call: an owner of the pooled block that `region` lies in, or null
/// for other memory. Unlike a hold, it lets the pool hand the block out again.
inline std::shared_ptr<void> keep_alive(const Region& region) { return Block::find(region); }

}  // namespace tutti::detail
