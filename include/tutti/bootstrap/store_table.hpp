#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <string_view>

namespace tutti::detail {

/// A store's keys and values, of a bounded total size.
class StoreTable {
 public:
  static constexpr std::size_t max_stored_bytes = std::size_t{256} << 20;

  /// False if the table is full.
  [[gnu::cold]] bool set(std::string_view key, std::string_view value) {
    if (stored_bytes_ + cost_of(key, value) > max_stored_bytes) return false;
    erase(key);
    entries_.emplace(key, value);
    stored_bytes_ += cost_of(key, value);
    return true;
  }

  /// Empty if the key is absent.
  [[nodiscard]] std::string_view get(std::string_view key) const {
    const auto found = entries_.find(key);
    return found == entries_.end() ? std::string_view{} : found->second;
  }

  /// False if the key was absent.
  [[gnu::cold]] bool erase(std::string_view key) {
    const auto found = entries_.find(key);
    if (found == entries_.end()) return false;
    stored_bytes_ -= cost_of(key, found->second);
    entries_.erase(found);
    return true;
  }

  [[nodiscard]] bool has(std::string_view key) const { return entries_.contains(key); }
  [[nodiscard]] bool empty() const { return entries_.empty(); }

 private:
  /// With the container's own share, so that empty entries count too.
  static std::size_t cost_of(std::string_view key, std::string_view value) {
    return 128 + key.size() + value.size();
  }

  std::map<std::string, std::string, std::less<>> entries_;
  std::size_t stored_bytes_ = 0;
};

}  // namespace tutti::detail
