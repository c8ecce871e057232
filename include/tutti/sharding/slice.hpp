#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include <tutti/core/config.hpp>
#include <tutti/core/inline_vector.hpp>
#include <tutti/core/shape.hpp>

namespace tutti {

/// The indices [start, stop) of one dimension. `Slice{}` is the whole dimension.
struct Slice {
  /// As `stop`: up to the end, whatever the extent.
  static constexpr std::int64_t to_end = INT64_MAX;

  std::int64_t start = 0;      ///< the first index
  std::int64_t stop = to_end;  ///< one past the last

  /// How many indices it selects from a dimension of this extent.
  [[nodiscard]] constexpr std::int64_t length(std::int64_t extent) const {
    return (stop == to_end ? extent : stop) - start;
  }

  friend constexpr bool operator==(const Slice&, const Slice&) = default;
};

/// A slice for each dimension: a box within a tensor.
using Slices = detail::InlineVector<Slice, max_dimensions>;

/// One box of a shard, and the box of the whole tensor that it holds.
struct SlicesPair {
  Slices local_slices{};   ///< within the shard
  Slices global_slices{};  ///< within the whole tensor

  friend constexpr bool operator==(const SlicesPair&, const SlicesPair&) = default;
};

/// The most chunks in a split, and so the most pairs in a shard.
inline constexpr std::size_t max_chunks = 16;

/// All the boxes of a shard.
using SlicesPairs = detail::InlineVector<SlicesPair, max_chunks>;

/// Python's "start,stop,step" for each dimension, joined by "|".
TUTTI_INLINE std::string to_string(const Slices& slices);

/// The pairs as nanotron's checkpoints write them: "local#global", joined by ";".
TUTTI_INLINE std::string to_string(const SlicesPairs& pairs);

}  // namespace tutti

#if TUTTI_DEFINITIONS
#include <tutti/sharding/slice_impl.hpp>
#endif
