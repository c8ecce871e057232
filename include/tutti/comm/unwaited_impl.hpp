#pragma once

#include <algorithm>
#include <bit>
#include <concepts>
#include <cstdint>
#include <mutex>
#include <utility>
#include <vector>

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

  /// `visit` may remove the entry that it is given.
  template <std::invocable<Entry> Visit>
  static void for_each_overlap(Entries& entries, const Region& region, Visit visit) {
    for (auto next = entries.begin(); region.bytes != 0 && next != entries.end();) {
      const int bits = next->first.first;
      const std::uintptr_t longest = UINTPTR_MAX >> (64 - bits);
      next = entries.lower_bound({bits, region.first() - std::min(longest, region.first())});
      while (next != entries.end() && next->first < std::pair{bits, region.last()}) {
        const Entry entry = (next++)->second;
        if (entry.region.overlaps(region)) visit(entry);
      }
      next = entries.lower_bound({bits + 1, 0});
    }
  }

  static void add(Entries& entries, const Region& region, const void* engine, UnwaitedLaunch& launch) {
    if (region.bytes == 0) return;
    const Entries::key_type key{64 - std::countl_zero(std::uint64_t{region.bytes}), region.first()};
    const Entry entry{region, engine, &launch, launch.used_listings_};
    if (entry.listing == launch.listings_.size()) launch.listings_.emplace_back();
    Listing& listing = launch.listings_[entry.listing];
    listing.entries = &entries;
    if (listing.spare) {
      listing.spare.key() = key;
      listing.spare.mapped() = entry;
      listing.place = entries.insert(std::move(listing.spare));
    } else {
      listing.place = entries.emplace(key, entry);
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
};

[[gnu::cold]] TUTTI_INLINE auto UnwaitedLaunch::conflicts_with(const Footprint& call, const void* engine)
    -> std::vector<Conflict> {
  std::vector<Conflict> conflicts;
  Table& table = Table::instance();
  const std::lock_guard lock{table.mutex};
  const auto collect = [&](Entries& entries, const Region& region, bool reads_result) {
    Table::for_each_overlap(entries, region, [&](const Entry& entry) {
      if (entry.engine == engine || (!conflicts.empty() && conflicts.back().launch.get() == entry.launch))
        return;
      entry.launch->references_.fetch_add(1, std::memory_order_relaxed);
      conflicts.push_back({{entry.launch, {}}, reads_result});
    });
  };
  collect(table.writes, call.read, true);
  for (const Region& written : {call.written, call.also_written}) {
    collect(table.writes, written, false);
    collect(table.reads, written, false);
  }
  return conflicts;
}

TUTTI_INLINE void UnwaitedLaunch::list(const Footprint& call, const void* engine) {
  Table& table = Table::instance();
  const std::lock_guard lock{table.mutex};
  for (const Region& written : {call.written, call.also_written}) {
    // Whoever waits for this launch waits for those before it, so calls on one buffer do not pile up.
    for (Entries* const entries : {&table.reads, &table.writes}) {
      Table::for_each_overlap(*entries, written, [&](const Entry& entry) {
        if (written.contains(entry.region) && entry.launch->capture_ == capture_)
          Table::remove(entry.launch->listings_[entry.listing]);
      });
    }
    Table::add(table.writes, written, engine, *this);
  }
  if (!call.written.contains(call.read)) Table::add(table.reads, call.read, engine, *this);
}

TUTTI_INLINE void UnwaitedLaunch::unlist() noexcept {
  Table& table = Table::instance();
  const std::lock_guard lock{table.mutex};
  for (; used_listings_ != 0; --used_listings_) Table::remove(listings_[used_listings_ - 1]);
  any_listed_region.store(!table.reads.empty() || !table.writes.empty(), std::memory_order_relaxed);
}

}  // namespace tutti::detail
