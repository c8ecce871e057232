#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include <tutti/comm/backend.hpp>

namespace tutti::detail {

/// One of this process's ranks on a back end. A world and all communicators that are made from it share one.
template <Backend B>
class [[gnu::visibility("default")]] LocalRank {
 public:
  explicit LocalRank(int device) : device_{device} { ++count_on(device_); }
  LocalRank(const LocalRank&) = delete;
  LocalRank& operator=(const LocalRank&) = delete;
  ~LocalRank() { --count_on(device_); }

  /// No other rank of the process has had it, in any world. It is not 0.
  [[nodiscard]] std::uint64_t id() const { return id_; }

  /// Whether several of the process's ranks use `device`.
  static bool several_on(int device) { return count_on(device) > 1; }

 private:
  static std::atomic<int>& count_on(int device) {
    constexpr std::size_t most_devices = 64;
    static constinit std::atomic<int> counts[most_devices]{};
    return counts[to_size(device) % most_devices];
  }

  static constinit inline std::atomic<std::uint64_t> last_id{0};

  int device_;
  std::uint64_t id_ = ++last_id;
};

}  // namespace tutti::detail
