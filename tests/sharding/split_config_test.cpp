#include <numeric>
#include <random>
#include <vector>

#include <tutti/core/view.hpp>
#include <tutti/sharding/shard_copy.hpp>

#include "support/checks.hpp"
#include "support/table.hpp"

using namespace support;
using tutti::ArgumentError;
using tutti::Remainder;
using tutti::Shape;
using tutti::Slice;
using tutti::SplitConfig;

namespace {

constexpr tutti::SplitConfig qkv{.split_dim = 0, .contiguous_chunks = {4096, 1024, 1024}};
constexpr auto info = tutti::sharded_info(qkv, tutti::Shape{3072, 4096}, /*rank*/ 1, /*size*/ 2);
static_assert(info.unsharded_shape == tutti::Shape{6144, 4096});
static_assert(info.slices_pairs[1].global_slices[0] == tutti::Slice{4608, 5120});

template <SplitConfig config>
constexpr Shape local_shape = tutti::shard_of(config, {6144, 4096}, 0, 8).local_shape;
static_assert(local_shape<qkv> == Shape{768, 4096});
static_assert(local_shape<SplitConfig{.split_dim = -1}> == Shape{6144U, std::size_t{512}});

/// Each rank's slice of a vector of `extent` elements.
std::vector<Slice> slices_of(const SplitConfig& config, int extent, int ranks) {
  std::vector<Slice> slices;
  for (int rank = 0; rank < ranks; ++rank)
    slices.push_back(tutti::shard_of(config, {extent}, rank, ranks).slices_pairs[0].global_slices[0]);
  return slices;
}

}  // namespace

TEST_CASE("slice pairs equal every row of the reference") {
  const std::vector<Row> rows = read_table("split_config.tsv");
  REQUIRE(rows.size() == 152);
  for (const Row& row : rows) {
    SplitConfig config{.split_dim = std::stoi(row.at("split_dim"))};
    for (const std::int64_t chunk : numbers(row.at("contiguous_chunks")))
      config.contiguous_chunks.push_back(chunk);
    const Shape local{numbers(row.at("local_shape"))};
    const Shape whole{numbers(row.at("unsharded_shape"))};
    const int rank = std::stoi(row.at("rank"));
    const int size = std::stoi(row.at("size"));

    const tutti::ShardedInfo shard = tutti::sharded_info(config, local, rank, size);
    CHECK(shard.unsharded_shape == whole);
    CHECK(tutti::to_string(shard.slices_pairs) == row.at("slices_pairs"));
    config.split_dim -= static_cast<int>(local.size());
    CHECK(tutti::shard_of(config, whole, rank, size) == shard);
  }
}

TEST_CASE("a split can keep heads whole, replicate them, pad, or be uneven") {
  CHECK(slices_of({.granule = 128, .replicate = true}, 256, 4) ==
        std::vector<Slice>{{0, 128}, {0, 128}, {128, 256}, {128, 256}});
  CHECK(slices_of({.granule = 2, .remainder = Remainder::uneven}, 10, 3) ==
        std::vector<Slice>{{0, 4}, {4, 8}, {8, 10}});
  CHECK(slices_of({.remainder = Remainder::pad}, 5, 4) == std::vector<Slice>{{0, 2}, {2, 4}, {4, 5}, {5, 5}});
  CHECK(tutti::shard_of({.granule = 128, .remainder = Remainder::pad}, {50'257, 768}, 3, 4).local_shape ==
        Shape{12'672, 768});
}

TEST_CASE("a wrong split throws with its numbers") {
  check_throws<ArgumentError>(
      [] { tutti::shard_of({}, {10, 4}, 0, 4); },
      {"dimension 0 of [10, 4]", "10 does not divide by 4", "split_config_test.cpp:"});
  check_throws<ArgumentError>([] { tutti::shard_of({.granule = 128}, {256, 64}, 0, 4); },
                              {"2 granules of 128", "by 4"});
  check_throws<ArgumentError>([] { tutti::shard_of({.granule = 3, .replicate = true}, {9}, 0, 4); },
                              {"3 granules of 3"});
  check_throws<ArgumentError>([] { tutti::shard_of({.granule = 3}, {8}, 0, 2); },
                              {"8 is not a multiple of the granule 3"});
  check_throws<ArgumentError>([] { tutti::shard_of({.granule = 0}, {8}, 0, 2); }, {"granule is 0"});
  check_throws<ArgumentError>([] { tutti::shard_of({.split_dim = -3}, {8, 8}, 0, 2); }, {"2 dimensions"});
  check_throws<ArgumentError>([] { tutti::shard_of({}, {8}, 2, 2); }, {"no rank 2"});
  check_throws<ArgumentError>([] { tutti::shard_of({}, {8}, 0, 0); }, {"no rank 0"});
  check_throws<ArgumentError>([] { tutti::shard_of({.contiguous_chunks = {4, 2}}, {8}, 0, 2); },
                              {"extent of 6, not 8"});
  check_throws<ArgumentError>([] { tutti::shard_of({.contiguous_chunks = {10, -2}}, {8}, 0, 2); },
                              {"size -2"});
  check_throws<ArgumentError>([] { tutti::sharded_info({.contiguous_chunks = {4, 2}}, {4}, 0, 2); },
                              {"extent of 3, not 4"});
  check_throws<ArgumentError>([] { tutti::sharded_info({.remainder = Remainder::pad}, {4}, 0, 2); },
                              {"use shard_of"});
  check_throws<ArgumentError>([] { Shape{std::vector(9, 1)}; }, {"at most 8"});
}

TEST_CASE("a shard's elements are those that its slices select, and go back to their places") {
  std::mt19937 random{7};
  const auto below = [&](std::int64_t limit) {
    return std::uniform_int_distribution<std::int64_t>{0, limit - 1}(random);
  };
  for (int trial = 0; trial < 300; ++trial) {
    tutti::ShardedInfo box;
    tutti::SlicesPair pair;
    for (std::int64_t axis = below(5); axis > 0; --axis) {
      const std::int64_t length = 1 + below(3);
      const std::int64_t local_start = below(2) * below(2);
      const std::int64_t global_start = below(2);
      pair.local_slices.push_back(Slice{local_start, local_start + length});
      pair.global_slices.push_back(Slice{global_start, global_start + length});
      box.local_shape.push_back(local_start + length);
      box.unsharded_shape.push_back(global_start + length + below(2) * below(2));
    }
    box.slices_pairs.push_back(pair);

    std::vector<std::int64_t> whole(element_count(box.unsharded_shape));
    std::iota(whole.begin(), whole.end(), 1);
    std::vector<std::int64_t> expected_shard(element_count(box.local_shape));
    std::vector<std::int64_t> expected_whole(whole.size());
    for (std::size_t local = 0; local < expected_shard.size(); ++local) {
      bool inside = true;
      std::int64_t global = 0;
      std::int64_t step = 1;
      auto rest = static_cast<std::int64_t>(local);
      for (std::size_t axis = box.local_shape.size(); axis-- > 0;
           rest /= box.local_shape[axis], step *= box.unsharded_shape[axis]) {
        const std::int64_t within = rest % box.local_shape[axis] - pair.local_slices[axis].start;
        inside = inside && within >= 0;
        global += (pair.global_slices[axis].start + within) * step;
      }
      if (inside) expected_shard[local] = expected_whole[static_cast<std::size_t>(global)] = global + 1;
    }

    std::vector<std::int64_t> shard(expected_shard.size(), -1);
    tutti::extract_shard(box, whole, shard);
    REQUIRE(shard == expected_shard);
    std::vector<std::int64_t> restored(whole.size());
    tutti::insert_shard(box, shard, restored);
    REQUIRE(restored == expected_whole);
  }
}

TEST_CASE("a shard copy refuses buffers and slices that do not fit") {
  tutti::ShardedInfo half = tutti::shard_of({}, {4, 2}, 1, 2);
  std::vector<int> whole(8);
  std::vector<int> shard(4);
  check_throws<ArgumentError>([&] { tutti::extract_shard(half, shard, shard); },
                              {"whole tensor is [4]", "[4, 2]"});
  check_throws<ArgumentError>([&] { tutti::extract_shard(half, tutti::view(whole, {2, 4}), shard); },
                              {"is [2, 4]"});
  const std::span<int> null{static_cast<int*>(nullptr), 4};
  check_throws<ArgumentError>([&] { tutti::extract_shard(half, whole, null); }, {"pointer is null"});
  half.slices_pairs[0].global_slices[0] = {3, 5};
  check_throws<ArgumentError>([&] { tutti::insert_shard(half, shard, whole); }, {"3,5,None", "do not fit"});
  half.slices_pairs[0].global_slices[0] = {3, 4};
  check_throws<ArgumentError>([&] { tutti::insert_shard(half, shard, whole); }, {"[2, 2]", "[1, 2]"});
}
