#pragma once

#include <algorithm>
#include <cstddef>

#include <tutti/backend/cpu/cache.hpp>
#include <tutti/core/ranks.hpp>

// A transport's buffers have a fixed size, so a large call goes through them a chunk at a time.
namespace tutti::detail::cpu {

/// A range of a buffer's bytes.
struct Chunk {
  std::size_t offset = 0;
  std::size_t bytes = 0;
};

/// The chunks of `total` bytes, each of at most `limit`, for a range-based `for`. An empty buffer has one
/// empty chunk, because its call must still be compared with the peers'.
class Chunks {
 public:
  struct Sentinel {};

  Chunks(std::size_t total, std::size_t limit) : total_{total}, limit_{limit} {}

  [[nodiscard]] Chunks begin() const { return *this; }
  static Sentinel end() { return {}; }

  Chunk operator*() const { return {offset_, std::min(total_ - offset_, limit_)}; }
  void operator++() { offset_ += limit_; }
  bool operator==(Sentinel /*end*/) const { return offset_ != 0 && offset_ >= total_; }

 private:
  std::size_t total_;
  std::size_t limit_;
  std::size_t offset_ = 0;
};

/// A chunk divided among the ranks, in whole cache lines. The last ranks' segments may be short or empty.
class Segments {
 public:
  Segments(Chunk chunk, int ranks)
      : chunk_{chunk}, stride_{round_up_to_cache_line((chunk.bytes + to_size(ranks) - 1) / to_size(ranks))} {}

  /// The size of a full segment.
  [[nodiscard]] std::size_t stride() const { return stride_; }
  [[nodiscard]] std::size_t offset(int rank) const {
    return chunk_.offset + std::min(chunk_.bytes, to_size(rank) * stride_);
  }
  [[nodiscard]] std::size_t bytes(int rank) const { return offset(rank + 1) - offset(rank); }

 private:
  Chunk chunk_;
  std::size_t stride_;
};

}  // namespace tutti::detail::cpu
