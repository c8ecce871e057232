#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>

#include <tutti/backend/cpu/copy.hpp>
#include <tutti/core/deadline.hpp>

namespace tutti::detail::shm {

using cpu::StorePolicy;

/// Chooses the StorePolicy for slots whose data goes in one direction only, and which are therefore still in
/// the reader's cache. Non-temporal stores are up to 3 times as fast when the reader shares no cache with the
/// writer, and slower when it does. Nothing tells which is so, and a virtual machine's cores move, so both
/// policies are timed as they are used.
class StorePolicyTuner {
 public:
  /// Less takes too little time to measure.
  static constexpr std::size_t min_timed_bytes = std::size_t{16} << 10;

  /// Calls `fill`, which writes `bytes` bytes with the given policy.
  template <std::invocable<StorePolicy> Fill>
  void write(std::size_t bytes, Fill fill) {
    if (bytes < min_timed_bytes) return fill(StorePolicy::cached);
    const StorePolicy policy = choose();
    const Clock::time_point start = Clock::now();
    fill(policy);
    record(policy, static_cast<float>((Clock::now() - start).count()) / static_cast<float>(bytes));
  }

  /// The cheaper policy, and now and then the other, to measure it again.
  StorePolicy choose() {
    constexpr std::uint32_t trial_period = 64;
    const bool trial = ++writes_ % trial_period == 0;
    constexpr float read_penalty = 1.2F;  // data that is in no cache is slower to read, too
    return (non_temporal_cost_ * read_penalty < cached_cost_) != trial ? StorePolicy::non_temporal
                                                                       : StorePolicy::cached;
  }

  /// A cost rises in steps, since one write may be slow only because it was interrupted.
  void record(StorePolicy policy, float cost) {
    float& known = policy == StorePolicy::cached ? cached_cost_ : non_temporal_cost_;
    known = known == 0 ? cost : std::min(cost, known * 1.25F);
  }

 private:
  float cached_cost_ = 0;
  float non_temporal_cost_ = 0;
  std::uint32_t writes_ = 0;
};

}  // namespace tutti::detail::shm
