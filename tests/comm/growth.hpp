#pragma once

#include <algorithm>
#include <cstddef>
#include <ctime>
#include <functional>

namespace support {

/// How many times as much CPU time `work` takes for ten times the count: 10 if linear, 100 if quadratic.
inline double growth_of(std::size_t count, const std::function<void(std::size_t)>& work) {
  const auto seconds = [&](std::size_t size) {
    const std::clock_t start = std::clock();
    work(size);
    return static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC;
  };
  const double for_few = std::max(seconds(count / 10), 0.01);  // some systems count in ticks
  return seconds(count) / for_few;
}

inline constexpr double nearly_linear = 35;

}  // namespace support
