#pragma once

#include <algorithm>
#include <chrono>
#include <string>

#include <tutti/core/text.hpp>

namespace tutti::detail {

using Clock = std::chrono::steady_clock;
using Milliseconds = std::chrono::milliseconds;

/// The moment at which a wait gives up.
class Deadline {
 public:
  /// A timeout of `milliseconds::max()` is cut to a length that the clock can add.
  explicit Deadline(Milliseconds timeout)
      : end_{Clock::now() + std::min<Milliseconds>(timeout, std::chrono::years{100})} {}

  [[nodiscard]] bool passed() const { return Clock::now() >= end_; }

  /// The time left, as poll(2) takes it.
  [[nodiscard]] int milliseconds_left() const {
    const auto left = std::chrono::ceil<Milliseconds>(end_ - Clock::now()).count();
    return static_cast<int>(std::clamp<Milliseconds::rep>(left, 0, 1'000'000'000));
  }

  /// This deadline, or an earlier one if `timeout` runs out first.
  [[nodiscard]] Deadline or_after(Milliseconds timeout) const {
    const Deadline other{timeout};
    return other.end_ < end_ ? other : *this;
  }

 private:
  Clock::time_point end_;
};

inline std::string to_text(Milliseconds time) {
  const bool whole = time.count() % 1000 == 0;
  return text({whole ? time.count() / 1000 : time.count(), whole ? " s" : " ms"});
}

}  // namespace tutti::detail
