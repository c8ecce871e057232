#pragma once

#include <algorithm>
#include <chrono>

#include <unistd.h>

#include <tutti/core/deadline.hpp>

namespace tutti::detail {

/// Sleeps between the polls of something slow: briefly at first, then up to `longest` at a time.
class Backoff {
 public:
  explicit Backoff(std::chrono::microseconds longest = Milliseconds{20}) : longest_{longest} {}

  void pause() {
    ::usleep(static_cast<useconds_t>(next_.count()));
    next_ = std::min(next_ * 3 / 2, longest_);
  }

 private:
  std::chrono::microseconds next_{50};
  std::chrono::microseconds longest_;
};

}  // namespace tutti::detail
