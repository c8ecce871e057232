#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>

#include <sched.h>

#include <tutti/os/cpu_quota.hpp>

namespace tutti::detail::shm {

/// The CPUs that several ranks can use: the union of their affinity masks, and the sum of their cgroups'
/// quotas. Zeroed memory is the empty set.
class SharedCpuSet {
 public:
  /// Each rank calls it once.
  void add_this_rank() {
    std::uint64_t own[words]{};
    ::sched_getaffinity(0, sizeof own, reinterpret_cast<cpu_set_t*>(own));
    for (std::size_t word = 0; word < words; ++word) bits_[word].fetch_or(own[word]);
    add_quota(own_cpu_quota());
  }

  /// A quota counts once, however many ranks share it. A rank without one counts as one CPU.
  void add_quota(const std::optional<CpuQuota>& quota) {
    if (quota) {
      const std::uint64_t bit = std::uint64_t{1} << quota->cgroup % 64;
      if ((cgroups_[quota->cgroup / 64 % words].fetch_or(bit) & bit) != 0) return;
    }
    quota_cpus_.fetch_add(quota ? quota->cpus : 1);
  }

  /// Fewer than the ranks unless each can run all the time.
  [[nodiscard]] int count() const {
    int cpus = 0;
    for (const auto& word : bits_) cpus += std::popcount(word.load());
    return std::min(cpus, quota_cpus_.load());
  }

  /// If so, a waiting rank must sleep: a yield finds an idle core, and uses up the quota as a spin does.
  [[nodiscard]] bool is_quota_below(int ranks) const { return quota_cpus_.load() < ranks; }

 private:
  static constexpr std::size_t words = 64;
  std::atomic<std::uint64_t> bits_[words];
  // A bit for each cgroup. Two that share one only make ranks sleep sooner.
  std::atomic<std::uint64_t> cgroups_[words];
  std::atomic<int> quota_cpus_;
};

}  // namespace tutti::detail::shm
