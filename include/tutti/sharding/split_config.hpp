#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include <tutti/core/error.hpp>
#include <tutti/core/inline_vector.hpp>
#include <tutti/core/shape.hpp>
#include <tutti/sharding/slice.hpp>

namespace tutti {

/// What a split does with granules that do not divide among the ranks.
enum class Remainder : std::uint8_t {
  refuse,  ///< it is an error
  pad,     ///< every shard has the rounded-up size, and the last ones end in padding
  uneven,  ///< the first ranks get one granule more
};

/// How a tensor is cut among ranks. It can be a template argument.
struct SplitConfig {
  /// The dimension to cut. A negative one counts from the end.
  int split_dim = 0;
  /// The sizes of blocks along that dimension that are cut one by one, like a fused Q, K and V.
  detail::InlineVector<std::int64_t, max_chunks> contiguous_chunks{};
  /// How many indices must stay together, like the rows of one attention head.
  std::int64_t granule = 1;
  /// Whether a chunk with fewer granules than ranks, like key/value heads, is shared by neighbouring ranks.
  bool replicate = false;
  /// What to do with granules that do not divide among the ranks.
  Remainder remainder = Remainder::refuse;

  friend constexpr bool operator==(const SplitConfig&, const SplitConfig&) = default;
};

/// What one rank holds of a tensor. Local elements outside every pair are padding.
struct ShardedInfo {
  Shape local_shape{};         ///< of this rank's shard, with its padding
  Shape unsharded_shape{};     ///< of the whole tensor
  SlicesPairs slices_pairs{};  ///< where the pieces of the shard lie in the whole

  friend constexpr bool operator==(const ShardedInfo&, const ShardedInfo&) = default;
};

namespace detail {

/// Computes one rank's shard. Its refusals are not constexpr, so at compile time the compiler's error
/// is their name, and at run time they throw the numbers.
struct Splitter {
  const SplitConfig& config;
  const Shape& shape;
  int rank;
  int size;
  const char* call;
  Site site;

  /// One rank's share of a chunk.
  struct Share {
    std::int64_t start, length, padded_length;
  };

  [[nodiscard]] constexpr std::size_t checked_axis() const {
    if (rank < 0 || rank >= size) the_rank_is_not_below_the_size();
    if (!has_dimension(shape, config.split_dim)) the_shape_has_no_such_split_dim();
    if (config.granule < 1) the_granule_is_not_positive();
    element_count(shape, site);
    return axis_of(shape, config.split_dim);
  }

  [[nodiscard]] constexpr std::int64_t total_of_chunks() const {
    std::int64_t total = 0;
    for (const std::int64_t chunk : config.contiguous_chunks) {
      if (chunk < 0 || chunk > INT64_MAX - total) a_chunk_is_negative_or_too_large(chunk);
      total += chunk;
    }
    return total;
  }

  [[nodiscard]] constexpr Share share_of(std::int64_t chunk) const {
    const std::int64_t granule = config.granule;
    const std::int64_t granules = chunk / granule;
    const std::int64_t each = granules / size;
    const std::int64_t spare = granules % size;
    if (config.remainder == Remainder::pad && !replicates(granules)) {
      const std::int64_t padded = (each + (chunk == each * size * granule ? 0 : 1)) * granule;
      const std::int64_t start = std::min(rank * padded, chunk);
      return {start, std::min(padded, chunk - start), padded};
    }
    if (chunk % granule != 0) a_chunk_is_not_a_multiple_of_the_granule(chunk);
    if (replicates(granules)) return {rank / (size / granules) * granule, granule, granule};
    if (spare != 0 && config.remainder == Remainder::refuse) a_chunk_does_not_divide_among_the_ranks(chunk);
    const std::int64_t length = (each + (rank < spare ? 1 : 0)) * granule;
    return {(rank * each + std::min<std::int64_t>(rank, spare)) * granule, length, length};
  }

  [[nodiscard]] constexpr bool replicates(std::int64_t granules) const {
    return config.replicate && 0 < granules && granules < size && size % granules == 0;
  }

  /// Where one chunk has several granules for each of another's, as in grouped-query attention, a remainder
  /// would part them.
  constexpr void expect_groups_stay_together() const {
    const auto has_remainder = [&](std::int64_t chunk) {
      return chunk / config.granule % size != 0 && !replicates(chunk / config.granule);
    };
    for (const std::int64_t few : config.contiguous_chunks) {
      for (const std::int64_t many : config.contiguous_chunks) {
        const bool is_grouped = 1 < config.granule && 0 < few && few < many && many % few == 0;
        const bool all_have_few = few == config.granule && replicates(1);
        if (is_grouped && !all_have_few && (has_remainder(few) || has_remainder(many)))
          the_chunks_would_be_cut_at_different_heads_so_use_shard_heads(many, few);
      }
    }
  }

  /// This rank's shard of a tensor that is `extent` long in the split dimension.
  [[nodiscard]] constexpr ShardedInfo shard(std::size_t axis, std::int64_t extent) const {
    const bool chunked = !config.contiguous_chunks.empty();
    auto chunks = config.contiguous_chunks;
    if (!chunked) chunks.push_back(extent);
    expect_groups_stay_together();

    ShardedInfo info{.local_shape = shape, .unsharded_shape = shape};
    std::int64_t local = 0;
    std::int64_t global = 0;
    for (const std::int64_t chunk : chunks) {
      const Share share = share_of(chunk);
      SlicesPair pair;
      pair.local_slices.count = pair.global_slices.count = shape.size();
      if (chunked || share.length != share.padded_length)
        pair.local_slices[axis] = {local, local + share.length};
      pair.global_slices[axis] = {global + share.start, global + share.start + share.length};
      info.slices_pairs.push_back(pair);
      local += share.padded_length;
      global += chunk;
    }
    info.local_shape[axis] = local;
    info.unsharded_shape[axis] = global;
    return info;
  }

  [[noreturn]] void fail(TextParts reason) const {
    refuse(call, site,
           {"cannot split dimension ", config.split_dim, " of ", to_string(shape), " over ", size,
            " ranks: ", text(reason)});
  }
  [[noreturn]] void the_rank_is_not_below_the_size() const { fail({"there is no rank ", rank}); }
  [[noreturn]] void the_shape_has_no_such_split_dim() const {
    fail({"it has ", shape.size(), " dimensions"});
  }
  [[noreturn]] void the_granule_is_not_positive() const { fail({"the granule is ", config.granule}); }
  [[noreturn]] void a_chunk_is_negative_or_too_large(std::int64_t chunk) const {
    fail({"a chunk has size ", chunk});
  }
  [[noreturn]] void a_chunk_is_not_a_multiple_of_the_granule(std::int64_t chunk) const {
    fail({chunk, " is not a multiple of the granule ", config.granule});
  }
  [[noreturn]] void a_chunk_does_not_divide_among_the_ranks(std::int64_t chunk) const {
    fail({chunk,
          config.granule == 1
              ? ""
              : text({" is ", chunk / config.granule, " granules of ", config.granule, ", which"}),
          " does not divide by ", size, "; SplitConfig::remainder or ::replicate can allow that"});
  }
  [[noreturn]] void the_chunks_would_be_cut_at_different_heads_so_use_shard_heads(std::int64_t many,
                                                                                  std::int64_t few) const {
    fail({"chunks of ", many / config.granule, " and ", few / config.granule,
          " granules would be cut at different heads; for grouped-query attention, use shard_heads"});
  }
  [[noreturn]] void the_chunks_do_not_add_up_to_the_shape(std::int64_t expected, std::int64_t extent) const {
    fail({"contiguous_chunks need an extent of ", expected, ", not ", extent});
  }
  [[noreturn]] void the_local_shape_does_not_tell_the_whole_so_use_shard_of() const {
    fail({"a padded, uneven or replicated shard does not tell the whole's size; use shard_of"});
  }
};

}  // namespace detail

/// The shard of a tensor of `unsharded_shape` that `rank` of `size` holds.
/// A wrong split throws ArgumentError, and at compile time does not compile.
constexpr ShardedInfo shard_of(const SplitConfig& config, const Shape& unsharded_shape, int rank, int size,
                               Site site = Site::current()) {
  const detail::Splitter splitter{config, unsharded_shape, rank, size, "shard_of", site};
  const std::size_t axis = splitter.checked_axis();
  const std::int64_t extent = unsharded_shape[axis];
  if (!config.contiguous_chunks.empty() && splitter.total_of_chunks() != extent) {
    splitter.the_chunks_do_not_add_up_to_the_shape(splitter.total_of_chunks(), extent);
  }
  return splitter.shard(axis, extent);
}

/// The same from the shape of the shard that `rank` already holds.
constexpr ShardedInfo sharded_info(const SplitConfig& config, const Shape& local_shape, int rank, int size,
                                   Site site = Site::current()) {
  const detail::Splitter splitter{config, local_shape, rank, size, "sharded_info", site};
  const std::size_t axis = splitter.checked_axis();
  const std::int64_t extent = local_shape[axis];
  if (config.contiguous_chunks.empty()) {
    if (config.replicate || config.remainder != Remainder::refuse) {
      splitter.the_local_shape_does_not_tell_the_whole_so_use_shard_of();
    }
    return splitter.shard(axis, static_cast<std::int64_t>(element_count({extent, size}, site)));
  }
  const ShardedInfo info = splitter.shard(axis, splitter.total_of_chunks());
  if (info.local_shape[axis] != extent)
    splitter.the_chunks_do_not_add_up_to_the_shape(info.local_shape[axis], extent);
  return info;
}

}  // namespace tutti
