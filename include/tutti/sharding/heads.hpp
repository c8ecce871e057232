#pragma once

#include <cstdint>

#include <tutti/sharding/boxes.hpp>

namespace tutti {

/// The heads of an attention layer. Each key/value head serves `query / key_value` neighbouring query heads.
struct Heads {
  std::int64_t query = 0;      ///< the number of query heads
  std::int64_t key_value = 0;  ///< the number of key/value heads, which divides that
  std::int64_t dim = 0;        ///< the size of one head

  friend constexpr bool operator==(const Heads&, const Heads&) = default;
};

namespace detail {

/// A rank's run of `count` things that are dealt in order, the first ranks getting one more.
constexpr Slice uneven_share(std::int64_t count, int rank, int size) {
  const auto start_of = [&](std::int64_t of) { return of * (count / size) + std::min(of, count % size); };
  return {start_of(rank), start_of(std::int64_t{rank} + 1)};
}

constexpr void expect_rank_of(const char* call, int rank, int size, const Site& site) {
  if (rank < 0 || rank >= size) refuse(call, site, {"there is no rank ", rank, " among ", size});
}

/// At compile time its name is the error.
[[noreturn]] inline void the_ranks_are_more_than_the_query_heads(int size, std::int64_t heads,
                                                                 const Site& site) {
  refuse("shard_heads", site, {size, " ranks are more than the ", heads, " query heads"});
}

}  // namespace detail

/// One rank's attention heads.
struct HeadShard {
  Heads all{};        ///< the layer's
  Slice query{};      ///< this rank's query heads
  Slice key_value{};  ///< the key/value heads that they use, which its neighbours may hold too

  /// Which of this rank's key/value heads one of its query heads uses. Both count from 0 on this rank.
  [[nodiscard]] constexpr std::int64_t key_value_of(std::int64_t query_head,
                                                    Site site = Site::current()) const {
    if (query_head < 0 || query_head >= query.stop - query.start) {
      detail::refuse("key_value_of", site,
                     {"this rank has ", query.stop - query.start, " query heads, so no number ", query_head});
    }
    return (query.start + query_head) / (all.query / all.key_value) - key_value.start;
  }

  /// This rank's part of a tensor that has all query heads along `dim`.
  [[nodiscard]] constexpr ShardedInfo query_shard(const Shape& shape, Dim dim = {},
                                                  Site site = Site::current()) const {
    return shard("query_shard", query, all.query, shape, dim, site);
  }

  /// This rank's part of a tensor that has all key/value heads along `dim`.
  [[nodiscard]] constexpr ShardedInfo key_value_shard(const Shape& shape, Dim dim = {},
                                                      Site site = Site::current()) const {
    return shard("key_value_shard", key_value, all.key_value, shape, dim, site);
  }

  friend constexpr bool operator==(const HeadShard&, const HeadShard&) = default;

 private:
  [[nodiscard]] constexpr ShardedInfo shard(const char* call, Slice own, std::int64_t count,
                                            const Shape& shape, Dim dim, const Site& site) const {
    if (!detail::has_dimension(shape, dim.index))
      detail::refuse(call, site, {to_string(shape), " has no dimension ", dim.index});
    const std::size_t axis = detail::axis_of(shape, dim.index);
    if (shape[axis] != count * all.dim) {
      detail::refuse(call, site,
                     {"dimension ", dim.index, " of ", to_string(shape), " is ", shape[axis], ", but ", count,
                      " heads of ", all.dim, " need ", count * all.dim});
    }
    Slices box = detail::full_box(shape);
    box[axis] = {own.start * all.dim, own.stop * all.dim};
    return detail::box_as_shard(box, shape);
  }
};

/// Deals the query heads in order, the first ranks getting one more where they do not divide. More ranks than
/// query heads is an ArgumentError, and at compile time does not compile.
constexpr HeadShard shard_heads(const Heads& heads, int rank, int size, Site site = Site::current()) {
  constexpr const char* call = "shard_heads";
  detail::expect_rank_of(call, rank, size, site);
  if (heads.query < 1 || heads.key_value < 1 || heads.dim < 1 || heads.query > INT64_MAX / heads.dim) {
    detail::refuse(call, site,
                   {"query is ", heads.query, ", key_value ", heads.key_value, " and dim ", heads.dim,
                    ", but each must be positive, and the heads' width below 2^63"});
  }
  if (heads.query % heads.key_value != 0) {
    detail::refuse(call, site,
                   {heads.query, " query heads do not divide among ", heads.key_value, " key/value heads"});
  }
  if (size > heads.query) detail::the_ranks_are_more_than_the_query_heads(size, heads.query, site);
  const Slice query = detail::uneven_share(heads.query, rank, size);
  const std::int64_t group = heads.query / heads.key_value;
  return {heads, query, {query.start / group, (query.stop - 1) / group + 1}};
}

}  // namespace tutti
