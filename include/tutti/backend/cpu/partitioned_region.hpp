#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <span>

#include <tutti/backend/cpu/copy.hpp>
#include <tutti/core/ranks.hpp>
#include <tutti/core/region.hpp>

namespace tutti::detail::cpu {

/// A region that holds one part for each rank. A part that is cut along an inner dimension consists of one
/// contiguous run in each row; its bytes are numbered as if the runs were adjacent.
class PartitionedRegion {
 public:
  PartitionedRegion(const Region& region, std::size_t part_bytes)
      : region_{region},
        run_{region.rows == 1 ? part_bytes : part_bytes / region.rows},
        pitch_{region.rows == 1 ? 0 : region.bytes / region.rows} {}

  /// Visits the contiguous runs of `bytes` bytes of a part: each one's address, the bytes before it,
  /// and its length.
  template <std::invocable<std::byte*, std::size_t, std::size_t> Visitor>
  void for_each_run(int part, std::size_t offset, std::size_t bytes, Visitor visit) const {
    if (bytes == 0) return;  // the region may be absent
    std::byte* row = region_.data + to_size(part) * run_;
    if (offset >= run_) {
      row += offset / run_ * pitch_;
      offset %= run_;
    }
    for (std::size_t done = 0; done < bytes; row += pitch_, offset = 0) {
      const std::size_t length = std::min(run_ - offset, bytes - done);
      visit(row + offset, done, length);
      done += length;
    }
  }

  [[gnu::noinline]] void read(int part, std::size_t offset, std::size_t bytes, std::byte* to,
                              StorePolicy policy = StorePolicy::cached) const {
    for_each_run(part, offset, bytes, [=](const std::byte* run, std::size_t done, std::size_t length) {
      policy == StorePolicy::non_temporal ? copy_non_temporal(to + done, run, length)
                                          : copy_bytes(to + done, run, length);
    });
    if (policy == StorePolicy::non_temporal) store_fence();
  }

  void write(int part, std::size_t offset, std::size_t bytes, const std::byte* from) const {
    if (pitch_ == 0 && region_.bytes < min_non_temporal_bytes) [[likely]]
      return copy_bytes(region_.data + to_size(part) * run_ + offset, from, bytes);
    write_parts(offset, bytes, {&from, 1}, part);
  }

  /// Writes a whole part, of `bytes` bytes, from a part of `source`.
  void copy_part(int part, const PartitionedRegion& source, int source_part, std::size_t bytes) const {
    source.for_each_run(
        source_part, 0, bytes,
        [&](const std::byte* run, std::size_t done, std::size_t length) { write(part, done, length, run); });
  }

  /// Writes neighbouring parts from one source each. It goes row by row, so that the stores move forwards.
  [[gnu::noinline]] void write_parts(std::size_t offset, std::size_t bytes,
                                     std::span<const std::byte* const> sources, int first_part = 0) const {
    const bool non_temporal = region_.bytes >= min_non_temporal_bytes;
    for_each_run(first_part, offset, bytes, [&](std::byte* run, std::size_t done, std::size_t length) {
      for (std::size_t part = 0; part < sources.size(); ++part) {
        std::byte* to = run + part * run_;
        const std::byte* from = sources[part] + done;
        if (non_temporal) {
          copy_non_temporal(to, from, length);
        } else {
          pitch_ == 0 ? copy_bytes(to, from, length) : copy_prefetching(to, from, length, bytes - done);
        }
      }
    });
    if (non_temporal) store_fence();
  }

 private:
  Region region_;
  std::size_t run_;
  std::size_t pitch_;
};

}  // namespace tutti::detail::cpu
