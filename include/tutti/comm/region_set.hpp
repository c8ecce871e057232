#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <vector>

#include <tutti/core/region.hpp>

namespace tutti::detail {

/// A set of addresses. Regions that come in rising order cost one comparison, and others a logarithm.
/// Once it has been cleared, it allocates only for many regions that come out of order.
class RegionSet {
 public:
  [[nodiscard]] bool touches(const Region& region) const {
    if (region.bytes == 0 || lies_beyond(region)) return false;
    if (std::partition_point(ranges_.begin(), ranges_.end(), EndsBefore{region.first()})->first <
        region.last())
      return true;
    const auto next = first_by_last_.upper_bound(region.first());
    return next != first_by_last_.end() && next->second < region.last();
  }

  void add(const Region& region) {
    if (region.bytes == 0) return;
    Range merged{region.first(), region.last()};
    if (lies_beyond(region)) return ranges_.push_back(merged);
    const auto first = std::partition_point(ranges_.begin(), ranges_.end(), EndsBefore{merged.first});
    if (ranges_.end() - first > most_moved && merged.last <= ranges_.back().last) return add_to_tree(merged);
    auto last = first;
    for (; last != ranges_.end() && last->first < merged.last; ++last) {
      merged = {std::min(merged.first, last->first), std::max(merged.last, last->last)};
    }
    ranges_.insert(ranges_.erase(first, last), merged);
  }

  void clear() {
    ranges_.clear();
    first_by_last_.clear();
  }

 private:
  /// An insertion that would move more of the vector's ranges goes to the tree.
  static constexpr std::ptrdiff_t most_moved = 512;

  struct Range {
    std::uintptr_t first, last;
  };
  struct EndsBefore {
    std::uintptr_t address;
    bool operator()(const Range& range) const { return range.last <= address; }
  };

  [[nodiscard]] bool lies_beyond(const Region& region) const {
    return ranges_.empty() || ranges_.back().last <= region.first();
  }

  [[gnu::cold]] void add_to_tree(Range merged) {
    auto next = first_by_last_.upper_bound(merged.first);
    for (; next != first_by_last_.end() && next->second < merged.last; next = first_by_last_.erase(next))
      merged = {std::min(merged.first, next->second), std::max(merged.last, next->first)};
    first_by_last_.emplace_hint(next, merged.last, merged.first);
  }

  // Each holds sorted disjoint ranges, and the set is their union. The highest address is in the vector.
  std::vector<Range> ranges_;
  std::map<std::uintptr_t, std::uintptr_t> first_by_last_;
};

}  // namespace tutti::detail
