#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace tutti::detail::shm {

/// Chooses between a usual method and an alternative by their measured costs. It tries the usual one first,
/// and then the alternative.
class Tuner {
 public:
  /// Whether to use the alternative. It takes the cheaper, and now and then the other, to measure it again:
  /// often at first, since early uses pay for page faults.
  bool choose() {
    constexpr std::uint32_t trial_period = 64;
    ++uses_;
    const bool is_trial = uses_ % trial_period == 0 || (uses_ > 2 && std::has_single_bit(uses_));
    return prefers_alternative() != is_trial;
  }

  /// The preferred method's cost is a running mean, so that it rises where ranks often lose their cores, but
  /// little for one interruption. The other's is seldom measured, so it falls at once.
  void record(bool is_alternative, float cost) {
    const bool is_preferred = is_alternative == prefers_alternative();
    float& known = is_alternative ? alternative_cost_ : usual_cost_;
    known = known == 0 || (!is_preferred && cost < known) ? cost
                                                          : known + (std::min(cost, 2 * known) - known) / 4;
  }

 private:
  [[nodiscard]] bool prefers_alternative() const { return alternative_cost_ < usual_cost_; }

  float usual_cost_ = 0;
  float alternative_cost_ = 0;
  std::uint32_t uses_ = 0;
};

}  // namespace tutti::detail::shm
