#pragma once

#include <algorithm>
#include <atomic>
#include <mutex>
#include <vector>

#include <pthread.h>

#include <tutti/comm/region_set.hpp>

namespace tutti::detail {

/// The gradients that one GradientBuckets has been told are ready in its current step. Whether a gradient's
/// bucket has launched may differ between ranks, so waiting for launches would not give another reduction of
/// it the same input everywhere. Such a reduction asks here, by address, and is refused.
class [[gnu::visibility("default")]] ReadyGradients {
 public:
  ReadyGradients() = default;
  ReadyGradients(const ReadyGradients&) = delete;
  ReadyGradients& operator=(const ReadyGradients&) = delete;
  ~ReadyGradients() { clear(); }

  void add(const Region& gradient) {
    Registry& all = registry();
    const std::lock_guard lock{all.mutex};
    if (!is_listed_) all.sets.push_back(this);
    is_listed_ = true;
    all.in_use = true;
    regions_.add(gradient);
  }

  void clear() {
    if (!is_listed_) return;
    Registry& all = registry();
    const std::lock_guard lock{all.mutex};
    std::erase(all.sets, this);
    is_listed_ = false;
    all.in_use = !all.sets.empty();
    regions_.clear();
  }

  /// Whether the process has any.
  [[nodiscard]] static bool any() { return registry().in_use; }

  /// Whether any of the process shares an address with `region`.
  [[nodiscard]] static bool any_touches(const Region& region) {
    Registry& all = registry();
    const std::lock_guard lock{all.mutex};
    return std::any_of(all.sets.begin(), all.sets.end(),
                       [&](const ReadyGradients* set) { return set->regions_.touches(region); });
  }

 private:
  struct Registry {
    std::mutex mutex;  ///< guards the list, and the regions of its sets
    std::vector<const ReadyGradients*> sets;
    std::atomic<bool> in_use;
  };

  /// One in the process, across shared libraries too. It is never destroyed, as buckets may outlive `main`.
  static Registry& registry() {
    static Registry& all = *new Registry{};
    [[maybe_unused]] static const int registered =
        ::pthread_atfork([] { all.mutex.lock(); }, [] { all.mutex.unlock(); }, [] { all.mutex.unlock(); });
    return all;
  }

  RegionSet regions_;
  bool is_listed_ = false;
};

}  // namespace tutti::detail
