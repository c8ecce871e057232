#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

namespace tutti::detail {

/// A store's keys and values, of a bounded total size.
class StoreTable {
 public:
  /// Shared with the clients to which it is being sent, which must not outlive the table.
  using Value = std::shared_ptr<const std::string>;

  /// The most that a store holds, in its table and for its clients together.
  static constexpr std::size_t max_stored_bytes = std::size_t{256} << 20;

  StoreTable() = default;
  StoreTable(const StoreTable&) = delete;
  StoreTable& operator=(const StoreTable&) = delete;

  /// False if the table is full.
  [[gnu::cold]] bool set(std::string_view key, std::string_view value) {
    const std::size_t cost = cost_of(key, value);
    if (stored_bytes_ + cost > max_stored_bytes) return false;
    erase(key);
    stored_bytes_ += cost;
    entries_.emplace(key, Value{new std::string{value}, [this, cost](const std::string* unused) {
                                  stored_bytes_ -= cost;
                                  delete unused;
                                }});
    return true;
  }

  /// Null if the key is absent.
  [[nodiscard]] Value share(std::string_view key) const {
    const auto found = entries_.find(key);
    return found == entries_.end() ? nullptr : found->second;
  }

  /// Empty if the key is absent.
  [[nodiscard]] std::string_view get(std::string_view key) const {
    const auto found = entries_.find(key);
    return found == entries_.end() ? std::string_view{} : *found->second;
  }

  /// False if the key was absent.
  [[gnu::cold]] bool erase(std::string_view key) {
    const auto found = entries_.find(key);
    if (found == entries_.end()) return false;
    entries_.erase(found);
    return true;
  }

  [[nodiscard]] std::size_t stored_bytes() const { return stored_bytes_; }
  [[nodiscard]] bool has(std::string_view key) const { return entries_.contains(key); }
  [[nodiscard]] bool empty() const { return entries_.empty(); }

 private:
  /// With the container's own share, so that empty entries count too.
  static std::size_t cost_of(std::string_view key, std::string_view value) {
    return 192 + key.size() + value.size();
  }

  std::size_t stored_bytes_ = 0;
  std::map<std::string, Value, std::less<>> entries_;
};

}  // namespace tutti::detail
