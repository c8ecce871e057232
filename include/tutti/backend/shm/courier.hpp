#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>

#include <tutti/backend/cpu/bytes.hpp>
#include <tutti/core/deadline.hpp>

namespace tutti::detail::shm {

/// Chooses how to fill slots whose data goes one way. The reader's cache still holds such a slot. If the two
/// cores share a cache, taking it back is quick; if not, it is up to three times as fast to go round by
/// memory. Nothing tells which is so, and a virtual machine's cores move, so both ways are timed as they are
/// used.
class Courier {
 public:
  /// Less takes too little time to measure.
  static constexpr std::size_t timed_from = std::size_t{16} << 10;

  /// Calls `fill`, which writes `bytes` bytes by the given way.
  template <std::invocable<cpu::Way> Fill>
  void deliver(std::size_t bytes, Fill fill) {
    if (bytes < timed_from) return fill(cpu::Way::cached);
    const cpu::Way way = choose();
    const Clock::time_point start = Clock::now();
    fill(way);
    learn(way, static_cast<float>((Clock::now() - start).count()) / static_cast<float>(bytes));
  }

  /// The cheaper way, and now and then the other, to see whether it has become so.
  cpu::Way choose() {
    constexpr std::uint32_t between_trials = 64;
    const bool trial = ++deliveries_ % between_trials == 0;
    constexpr float readers_share = 1.2F;  // what has gone round by memory is slower to read, too
    return (streamed_cost_ * readers_share < cached_cost_) != trial ? cpu::Way::streamed : cpu::Way::cached;
  }

  /// A cost rises in steps, since one delivery may be slow only because it was interrupted.
  void learn(cpu::Way way, float cost) {
    float& known = way == cpu::Way::cached ? cached_cost_ : streamed_cost_;
    known = known == 0 ? cost : std::min(cost, known * 1.25F);
  }

 private:
  float cached_cost_ = 0;
  float streamed_cost_ = 0;
  std::uint32_t deliveries_ = 0;
};

}  // namespace tutti::detail::shm
