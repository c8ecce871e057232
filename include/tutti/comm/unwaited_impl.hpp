#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <mutex>
#include <utility>

#include <pthread.h>

#include <tutti/comm/unwaited.hpp>

namespace tutti::detail {

struct [[gnu::visibility("default")]] UnwaitedLaunch::Table {
  /// One for all shared libraries. It is never destroyed, since a static Work may outlive `main`.
  static Table& instance() {
    static Table& table = *new Table;
    [[maybe_unused]] static const int registered =
        ::pthread_atfork([] { table.mutex.lock(); }, [] { table.mutex.unlock(); },
                         [] {
                           table.reads.clear();  // nothing runs the parent's launches here
                           table.writes.clear();
                           any_listed_region = false;
                           table.mutex.unlock();
                         });
    return table;
  }

  /// The next entry after `seen` that overlaps `region`, or null. It moves `seen` there.
  static const Entry* next_overlap(const Entries& entries, const Region& region, Key& seen) {
    for (auto next = entries.upper_bound(seen); region.bytes != 0 && next != entries.end();) {
      const auto& [key, entry] = *next;
      if (entry.region.overlaps(region)) {
        seen = key;
        return &entry;
      }
      const std::uintptr_t earliest =
          region.first() - std::min(UINTPTR_MAX >> (64 - key.bits), region.first());
      if (key.first >= region.last()) {
        next = entries.upper_bound({key.bits + 1});
      } else {
        next = key.first < earliest ? entries.upper_bound({key.bits, earliest}) : std::next(next);
      }
    }
    return nullptr;
  }

  /// Whether `other`, which overlaps `rows`, lies between two of them.
  static bool lies_in_gap(const Region& other, const Region& rows, std::size_t width, std::size_t pitch) {
    if (pitch == 0 || other.first() < rows.first()) return false;
    const std::size_t column = (other.first() - rows.first()) % pitch;
    return column >= width && column + other.bytes <= pitch;
  }

  void add(Entries& entries, const Region& region, const void* engine, UnwaitedLaunch& launch) {
    if (region.bytes == 0) return;
    const Key key{64 - std::countl_zero(std::uint64_t{region.bytes}), region.first(), ++last_serial};
    const Entry entry{region, engine, &launch, launch.used_listings_};
    if (entry.listing == launch.listings_.size()) launch.listings_.emplace_back();
    Listing& listing = launch.listings_[entry.listing];
    listing.entries = &entries;
    if (listing.spare) {
      listing.spare.key() = key;
      listing.spare.mapped() = entry;
      listing.place = entries.insert(std::move(listing.spare)).position;
    } else {
      listing.place = entries.emplace(key, entry).first;
    }
    ++launch.used_listings_;
    any_listed_region.store(true, std::memory_order_relaxed);
  }

  static void remove(Listing& listing) {
    if (!listing.spare) listing.spare = listing.entries->extract(listing.place);
  }

  std::mutex mutex;
  Entries reads;
  Entries writes;
  std::uint64_t last_serial = 0;
};

[[gnu::cold]] TUTTI_INLINE bool UnwaitedLaunch::Conflicts::search_table() {
  Table& table = Table::instance();
  const struct {
    const Entries& entries;
    const Region& region;
    std::size_t pitch;
  } searches[] = {{table.writes, call_.read, call_.read_pitch},
                  {table.writes, call_.written, call_.written_pitch},
                  {table.reads, call_.written, call_.written_pitch},
                  {table.writes, call_.also_written, 0},
                  {table.reads, call_.also_written, 0}};
  std::unique_lock lock{table.mutex};
  for (; search_ < std::size(searches); ++search_, seen_ = {}) {
    const auto& [entries, region, pitch] = searches[search_];
    while (const Entry* const entry = Table::next_overlap(entries, region, seen_)) {
      if (entry->engine == engine_ || entry->launch == launch_ ||
          Table::lies_in_gap(entry->region, region, call_.width, pitch))
        continue;
      entry->launch->references_.fetch_add(1, std::memory_order_relaxed);
      UnwaitedLaunch* const previous = std::exchange(launch_, entry->launch);
      lock.unlock();
      if (previous != nullptr) previous->release();
      return true;
    }
  }
  return false;
}

TUTTI_INLINE void UnwaitedLaunch::list(const Footprint& call, const void* engine) {
  Conflicts::searcher.store([](Conflicts& conflicts) { return conflicts.search_table(); },
                            std::memory_order_release);
  Table& table = Table::instance();
  const std::lock_guard lock{table.mutex};
  for (const Region& written : {call.written, call.also_written}) {
    // Whoever waits for this launch waits for those before it, so calls on one buffer do not pile up.
    for (Entries* const entries : {&table.reads, &table.writes}) {
      for (Key seen; const Entry* const entry = Table::next_overlap(*entries, written, seen);) {
        if (written.contains(entry->region) && entry->launch->capture_ == capture_)
          Table::remove(entry->launch->listings_[entry->listing]);
      }
    }
    table.add(table.writes, written, engine, *this);
  }
  if (!call.written.contains(call.read)) table.add(table.reads, call.read, engine, *this);
}

TUTTI_INLINE void UnwaitedLaunch::unlist() noexcept {
  Table& table = Table::instance();
  const std::lock_guard lock{table.mutex};
  for (; used_listings_ != 0; --used_listings_) Table::remove(listings_[used_listings_ - 1]);
  any_listed_region.store(!table.reads.empty() || !table.writes.empty(), std::memory_order_relaxed);
}

}  // namespace tutti::detail
