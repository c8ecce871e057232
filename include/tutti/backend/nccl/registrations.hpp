#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <list>
#include <mutex>
#include <span>
#include <tuple>
#include <utility>
#include <vector>

#include <tutti/backend/nccl/dtype.hpp>
#include <tutti/backend/nccl/watchdog/call_log.hpp>
#include <tutti/comm/backend.hpp>

namespace tutti::detail::nccl {

/// The memory that is registered with one `ncclComm_t`: buffers, and the windows of symmetric arrays.
/// Members that take the `ncclComm_t` need the CommHandle's lock; any thread may call the others.
class Registrations {
 public:
  struct Entry {
    Region region;
    std::uint32_t number;  ///< of a window, alike on all ranks; else RegisteredOffsets::plain_buffer
    Allocation memory{};   ///< of a window, which is not freed while NCCL has it
    // NCCL may write its handle after its call has returned.
    void* buffer = nullptr;
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 0)
    ncclWindow_t window = nullptr;
#endif
    bool released = false;  ///< its owner has gone
    std::uint64_t id = 0;
  };

  /// The entry stays in place until it has been deregistered.
  Entry& add(Region region, std::uint32_t number, Allocation memory) {
    const std::lock_guard lock{mutex_};
    return entries_.emplace_back(
        Entry{.region = region, .number = number, .memory = std::move(memory), .id = ++version_});
  }

  void release(std::uint64_t id) {
    release_if([id](const Entry& entry) { return entry.id == id; });
  }

  /// `kept` is sorted.
  void release_windows_but(std::span<const std::uint32_t> kept) {
    release_if([kept](const Entry& entry) {
      return entry.number != RegisteredOffsets::plain_buffer &&
             !std::ranges::binary_search(kept, entry.number);
    });
  }

  [[nodiscard]] bool empty() const {
    const std::lock_guard lock{mutex_};
    return entries_.empty();
  }

  /// Whether any memory has ever been registered. It takes no lock.
  [[nodiscard]] bool has_had_any() const { return version_.load(std::memory_order_relaxed) != 0; }

  [[nodiscard]] bool has_window(std::uint32_t number) const {
    const std::lock_guard lock{mutex_};
    return std::ranges::any_of(
        entries_, [number](const Entry& entry) { return entry.number == number && !entry.released; });
  }

  /// All but the windows in `kept`, which is sorted.
  void deregister_released([[maybe_unused]] ncclComm_t comm, std::span<const std::uint32_t> kept = {}) {
    std::unique_lock lock{mutex_};
    std::list<Entry> released;
    for (auto next = entries_.begin(); next != entries_.end();) {
      if (const auto entry = next++; entry->released && !std::ranges::binary_search(kept, entry->number))
        released.splice(released.end(), entries_, entry);
    }
    lock.unlock();
    for ([[maybe_unused]] const Entry& entry : released) {
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 27, 0)
      if (entry.window != nullptr) ncclCommWindowDeregister(comm, entry.window);
#endif
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 19, 0)
      if (entry.buffer != nullptr) ncclCommDeregister(comm, entry.buffer);
#endif
    }
  }

  /// NCCL has freed the communicator.
  void clear() {
    std::list<Entry> dropped;
    const std::lock_guard lock{mutex_};
    dropped.swap(entries_);
  }

  void deregister_all(ncclComm_t comm) {
    release_if([](const Entry&) { return true; });
    deregister_released(comm);
  }

  /// What all ranks of a collective must agree on. NCCL addresses a peer's registered memory by this rank's
  /// offsets, and chooses its algorithm by whether there is any. Only the thread in a call may ask.
  [[gnu::always_inline]] RegisteredOffsets placement_of(const Op& op) {
    return has_had_any() ? look_up(op.kind, op.in, op.out) : RegisteredOffsets{};
  }

 private:
  template <std::predicate<const Entry&> Chosen>
  void release_if(Chosen chosen) {
    const std::lock_guard lock{mutex_};
    for (Entry& entry : entries_) entry.released = entry.released || chosen(entry);
    ++version_;
  }

  RegisteredOffsets look_up(Kind kind, Region in, Region out) {
    if (sorted_version_ != version_) sort();
    RegisteredOffsets placement;
    const bool rooted = has_root(kind);
    if (kind != Kind::broadcast && kind != Kind::scatter)
      place(in, !rooted && kind != Kind::all_gather, placement, 0);
    if (kind != Kind::reduce && kind != Kind::gather)
      place(out, !rooted && kind != Kind::reduce_scatter, placement, 1);
    return placement;
  }

  /// A rank's own part of a buffer, and either buffer of a call with a root, may be at any offset.
  void place(const Region& buffer, bool with_offset, RegisteredOffsets& placement, std::size_t side) const {
    const auto after = std::ranges::upper_bound(sorted_, buffer.first(), {},
                                                [](const Entry& entry) { return entry.region.first(); });
    if (after == sorted_.begin() || !after[-1].region.overlaps(buffer)) return;
    placement.regions[side] = after[-1].number;
    if (with_offset) placement.offsets[side] = buffer.first() - after[-1].region.first();
  }

  /// A buffer that is registered within another entry does not count.
  void sort() {
    const std::lock_guard lock{mutex_};
    sorted_version_ = version_;
    sorted_.clear();
    for (const Entry& entry : entries_) {
      if (!entry.released) sorted_.push_back({entry.region, entry.number});
    }
    // Of entries that begin together the longest comes first, and of equal ones a window.
    std::ranges::sort(sorted_, {}, [](const Entry& entry) {
      return std::tuple{entry.region.first(), ~entry.region.last(), entry.number};
    });
    const auto within = [](const Entry& outer, const Entry& inner) {
      return inner.region.last() <= outer.region.last();
    };
    std::size_t kept = 0;
    for (const Entry& entry : sorted_) {
      if (kept == 0 || !within(sorted_[kept - 1], entry)) sorted_[kept++] = entry;
    }
    sorted_.resize(kept, Entry{{}, 0});
  }

  mutable std::mutex mutex_;
  std::list<Entry> entries_;
  std::atomic<std::uint64_t> version_{0};
  std::vector<Entry> sorted_;  // a copy for the thread in a call, which then needs no lock
  std::uint64_t sorted_version_ = 0;
};

}  // namespace tutti::detail::nccl
