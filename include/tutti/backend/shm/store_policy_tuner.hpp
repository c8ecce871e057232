#pragma once

#include <concepts>
#include <cstddef>

#include <tutti/backend/cpu/copy.hpp>
#include <tutti/backend/shm/tuner.hpp>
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

  StorePolicy choose() { return tuner_.choose() ? StorePolicy::non_temporal : StorePolicy::cached; }

  void record(StorePolicy policy, float cost) {
    constexpr float read_penalty = 1.2F;  // data that is in no cache is slower to read, too
    const bool non_temporal = policy == StorePolicy::non_temporal;
    tuner_.record(non_temporal, non_temporal ? cost * read_penalty : cost);
  }

 private:
  Tuner tuner_;
};

}  // namespace tutti::detail::shm
