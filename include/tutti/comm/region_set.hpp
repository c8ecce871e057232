#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include <tutti/core/region.hpp>

namespace tutti::detail {

/// A set of addresses, as sorted disjoint ranges. Regions that come in rising order cost one comparison.
class RegionSet {
 public:
  [[nodiscard]] bool touches(const Region& region) const {
    if (region.bytes == 0 || lies_beyond(region)) return false;
    return std::partition_point(ranges_.begin(), ranges_.end(), EndsBefore{region.first()})->first <
           region.last();
  }

  void add(const Region& region) {
    if (region.bytes == 0) return;
    Range merged{region.first(), region.last()};
    if (lies_beyond(region)) return ranges_.push_back(merged);
    const auto first = std::partition_point(ranges_.begin(), ranges_.end(), EndsBefore{merged.first});
    auto last = first;
    for (; last != ranges_.end() && last->first < merged.last; ++last) {
      merged = {std::min(merged.first, last->first), std::max(merged.last, last->last)};
    }
    ranges_.insert(ranges_.erase(first, last), merged);
  }

  void clear() { ranges_.clear(); }

 private:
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

  std::vector<Range> ranges_;
};

}  // namespace tutti::detail
