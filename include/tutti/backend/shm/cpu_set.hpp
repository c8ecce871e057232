#pragma once

#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>

#include <sched.h>

namespace tutti::detail::shm {

/// The union of several processes' CPU affinity masks. Zeroed memory is the empty set.
class SharedCpuSet {
 public:
  void add_own_affinity() {
    std::uint64_t own[words]{};
    ::sched_getaffinity(0, sizeof own, reinterpret_cast<cpu_set_t*>(own));
    for (std::size_t word = 0; word < words; ++word) bits_[word].fetch_or(own[word]);
  }

  [[nodiscard]] int count() const {
    int cpus = 0;
    for (const auto& word : bits_) cpus += std::popcount(word.load());
    return cpus;
  }

 private:
  static constexpr std::size_t words = 64;
  std::atomic<std::uint64_t> bits_[words];
};

}  // namespace tutti::detail::shm
