#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <string>

#include <tutti/core/text.hpp>

namespace tutti::detail {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::milliseconds;

/// The clock of all timeouts. It stands still while the process does, as when a scheduler suspends a job, so
/// that ranks which are resumed together do not blame each other. Neither SIGSTOP nor a frozen cgroup tells a
/// process so. Instead every wait reads this clock at least once in each `period`, and the gap between two of
/// the process's readings counts for at most twice that. It is therefore no measure of time outside waits.
class WaitClock {
 public:
  using TimePoint = std::chrono::time_point<WaitClock, Clock::duration>;

  static constexpr Milliseconds period{100};

  static TimePoint now() { return advance(2 * period); }

  /// For a wait that has been in a blocking call, where it could not read the clock: the gap counts in full.
  static void count_gap() { advance(Milliseconds::max()); }

 private:
  /// The last reading is one word: the milliseconds that have counted, above the low bits of `Clock`'s.
  static constexpr int low_bits = 24;
  static constexpr std::uint64_t low_mask = (std::uint64_t{1} << low_bits) - 1;

  /// One for all shared libraries.
  [[gnu::visibility("default")]] static std::atomic<std::uint64_t>& last_reading() {
    static std::atomic<std::uint64_t> reading{0};
    return reading;
  }

  static TimePoint advance(Milliseconds longest_gap) {
    for (std::uint64_t last = last_reading().load();;) {
      const Clock::duration real = Clock::now().time_since_epoch();
      const auto low = static_cast<std::uint64_t>(real / Milliseconds{1}) & low_mask;
      const std::uint64_t gap = (low - last) & low_mask;
      const auto counted =
          (last >> low_bits) + std::min(gap, static_cast<std::uint64_t>(longest_gap.count()));
      if (gap == 0 || last_reading().compare_exchange_weak(last, counted << low_bits | low))
        return TimePoint{Milliseconds{static_cast<Milliseconds::rep>(counted)} + real % Milliseconds{1}};
    }
  }
};

/// The moment at which a wait gives up, on the WaitClock.
class Deadline {
 public:
  /// A timeout of `milliseconds::max()` is cut to a length that the clock can add.
  explicit Deadline(Milliseconds timeout)
      : end_{WaitClock::now() + std::min<Milliseconds>(timeout, std::chrono::years{100})} {}

  [[nodiscard]] bool passed() const { return WaitClock::now() >= end_; }

  /// How long to sleep in poll(2) before asking again: the time left, or the clock's period if that is less.
  [[nodiscard]] int milliseconds_left() const {
    const auto left = std::chrono::ceil<Milliseconds>(end_ - WaitClock::now()).count();
    return static_cast<int>(std::clamp<Milliseconds::rep>(left, 0, WaitClock::period.count()));
  }

  /// This deadline, or an earlier one if `timeout` runs out first.
  [[nodiscard]] Deadline or_after(Milliseconds timeout) const {
    const Deadline other{timeout};
    return other.end_ < end_ ? other : *this;
  }

 private:
  WaitClock::TimePoint end_;
};

inline std::string to_text(Milliseconds time) {
  const bool whole = time.count() % 1000 == 0;
  return text({whole ? time.count() / 1000 : time.count(), whole ? " s" : " ms"});
}

}  // namespace tutti::detail
