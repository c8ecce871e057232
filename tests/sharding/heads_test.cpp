#include <set>

#include "support/suite.hpp"

using namespace support;

TEST_CASE("the manual's heads") {
  constexpr auto heads = tutti::shard_heads({.query = 9, .key_value = 3, .dim = 64}, /*rank*/ 1, /*size*/ 2);
  static_assert(heads.query == tutti::Slice{5, 9} && heads.key_value == tutti::Slice{1, 3});
  static_assert(heads.key_value_of(1) == 1);  // this rank's second query head uses its second key/value head
  constexpr tutti::ShardedInfo o = heads.query_shard({576, 576}, tutti::Dim{1});
  CHECK(o.local_shape == tutti::Shape{576, 256});
  CHECK(o.slices_pairs[0].global_slices[1] == tutti::Slice{320, 576});
  CHECK(heads.key_value_shard({192}).slices_pairs[0].global_slices[0] == tutti::Slice{64, 192});
}

TEST_CASE("each rank gets its query heads in order, and exactly the key/value heads that they use") {
  for (int key_value = 1; key_value <= 5; ++key_value) {
    for (int query = key_value; query <= 4 * key_value; query += key_value) {
      for (int size = 1; size <= query; ++size) {
        CAPTURE(query, key_value, size);
        for (int rank = 0, head = 0; rank < size; ++rank) {
          const auto heads = tutti::shard_heads({query, key_value, 2}, rank, size);
          const int count = query / size + (rank < query % size ? 1 : 0);
          REQUIRE(heads.query == tutti::Slice{head, head + count});
          std::set<int> used;
          for (int own = 0; own < count; ++own, ++head) {
            used.insert(head * key_value / query);
            REQUIRE(heads.key_value.start + heads.key_value_of(own) == head * key_value / query);
          }
          REQUIRE(heads.key_value == tutti::Slice{*used.begin(), *used.rbegin() + 1});
        }
      }
    }
  }
}

TEST_CASE("heads that cannot be dealt are refused") {
  using tutti::ArgumentError;
  check_throws<ArgumentError>([] { tutti::shard_heads({9, 3, 64}, 0, 10); }, {"10 ranks", "9 query heads"});
  check_throws<ArgumentError>([] { tutti::shard_heads({9, 2, 64}, 0, 1); }, {"do not divide among 2"});
  check_throws<ArgumentError>([] { tutti::shard_heads({9, 0, 64}, 0, 1); }, {"key_value 0"});
  check_throws<ArgumentError>([] { tutti::shard_heads({9, 3, 64}, 2, 2); }, {"no rank 2"});
  const auto heads = tutti::shard_heads({9, 3, 64}, 0, 2);
  check_throws<ArgumentError>([&] { static_cast<void>(heads.key_value_of(5)); }, {"5 query heads"});
  check_throws<ArgumentError>([&] { static_cast<void>(heads.key_value_shard({576, 576})); },
                              {"3 heads of 64 need 192"});
  check_throws<ArgumentError>([&] { static_cast<void>(heads.query_shard({576}, tutti::Dim{1})); },
                              {"no dimension 1"});
}

TEST_CASE("a SplitConfig that would part query heads from their key/value heads is refused") {
  using tutti::Remainder;
  const auto split = [](std::int64_t query, std::int64_t key_value, int size, Remainder remainder) {
    const tutti::SplitConfig qkv{0, {64 * query, 64 * key_value, 64 * key_value}, 64, true, remainder};
    return tutti::shard_of(qkv, {64 * (query + 2 * key_value)}, 0, size).local_shape[0] / 64;
  };
  for (const Remainder remainder : {Remainder::refuse, Remainder::uneven, Remainder::pad}) {
    for (const int size : {2, 4, 6})
      check_throws<tutti::ArgumentError>([&] { split(9, 3, size, remainder); },
                                         {"9 and 3", "use shard_heads"});
    CHECK(split(9, 3, 3, remainder) == 5);
    CHECK(split(9, 3, 9, remainder) == 3);
  }
  CHECK(split(9, 1, 2, Remainder::uneven) == 7);
  check_throws<tutti::ArgumentError>(
      [] { tutti::shard_of({0, {576, 64, 64}, 64, false, Remainder::uneven}, {704}, 0, 2); }, {"9 and 1"});
  CHECK(split(3, 3, 2, Remainder::uneven) == 6);
}

TEST_CASE("the manual's hand-made shard") {
  // Rows 0 and 1, then 6 and 7, of 8: a rank's share of a sequence that is dealt in a zigzag.
  const tutti::ShardedInfo zigzag{
      .local_shape = {4, 3},
      .unsharded_shape = {8, 3},
      .slices_pairs = {tutti::SlicesPair{.local_slices = {tutti::Slice{0, 2}, tutti::Slice{}},
                                         .global_slices = {tutti::Slice{0, 2}, tutti::Slice{}}},
                       tutti::SlicesPair{.local_slices = {tutti::Slice{2, 4}, tutti::Slice{}},
                                         .global_slices = {tutti::Slice{6, 8}, tutti::Slice{}}}}};
  std::vector<int> shard(12);
  tutti::extract_shard(zigzag, counting(24, 0), shard);
  CHECK(shard == std::vector{0, 1, 2, 3, 4, 5, 18, 19, 20, 21, 22, 23});
}
