#pragma once

#include <cstdint>
#include <span>

#include <tutti/memory/kernel_call.hpp>
#include <tutti/sharding/heads.hpp>

// Each call on a sharded vocabulary makes one all-gather of a table. A rank's part of it starts with a
// header, which has the rank's words and a digest of the ids that it was given. So every rank learns the size
// of the vocabulary, and whether the ranks agree. The rest of a part is a few numbers for each token.
namespace tutti {

/// The most words that a vocabulary can have.
inline constexpr std::int64_t max_vocabulary = 2'147'483'647;

/// The words that a rank holds, as `Remainder::pad` cuts them: the same number on each, but for the last
/// ones.
constexpr Slice shard_vocabulary(std::int64_t all, int rank, int size, Site site = Site::current()) {
  detail::expect_rank_of("shard_vocabulary", rank, size, site);
  if (all < 1 || all > max_vocabulary)
    detail::refuse("shard_vocabulary", site, {"a vocabulary has 1 to ", max_vocabulary, " words, not ", all});
  return shard_of({.remainder = Remainder::pad}, Shape{all}, rank, size, site)
      .slices_pairs[0]
      .global_slices[0];
}

namespace detail {
TUTTI_BEGIN_ROW_KERNELS

/// This rank's words, without `Slice::to_end`.
struct Words {
  std::int64_t start = 0, count = 0;

  [[nodiscard]] TUTTI_HOST_DEVICE bool has(std::int64_t id) const {
    return id >= start && id - start < count;
  }
};

/// `extent` is how many words `role` has room for.
template <Backend B>
Words checked_words(const KernelCall<B>& call, const Slice& words, const char* role, std::int64_t extent) {
  const std::int64_t stop =
      words.stop != Slice::to_end ? words.stop : std::min(words.start, max_vocabulary) + extent;
  if (words.start < 0 || stop < words.start || stop > max_vocabulary) {
    call.refuse(
        {"words is [", words.start, ", ", stop, "), but must lie in order within [0, ", max_vocabulary, ")"});
  }
  if (stop - words.start > extent)
    call.refuse({"this rank holds ", stop - words.start, " words, but ", role, " has room for ", extent});
  return {words.start, stop - words.start};
}

/// `role` has an element for each of `tokens` tokens.
template <Backend B, Buffer Logits>
MatrixShape checked_logits(const KernelCall<B>& call, Logits& logits, const char* role, std::int64_t tokens) {
  const MatrixShape shape = call.matrix_of("logits", logits);
  if (shape.rows != tokens) {
    call.refuse({"logits is ", to_string(shape_of(logits)), ", but must be [tokens, rows] for the ", tokens,
                 " tokens of ", role, "; tutti::view gives a buffer a shape"});
  }
  return shape;
}

struct VocabularyTable {
  enum Header : std::int64_t { start, stop, digest, header_words };

  std::uint64_t* words;
  std::int64_t part_words, ranks, rank;

  [[nodiscard]] TUTTI_HOST_DEVICE std::uint64_t& at(std::int64_t of, Header field) const {
    return words[of * part_words + field];
  }
  [[nodiscard]] TUTTI_HOST_DEVICE std::int64_t number(std::int64_t of, Header field) const {
    return static_cast<std::int64_t>(at(of, field));
  }
  [[nodiscard]] TUTTI_HOST_DEVICE std::uint64_t* payload(std::int64_t of) const {
    return &at(of, header_words);
  }
};

/// What the ranks' arguments must meet.
struct VocabularyDemands {
  Integers ids{};        ///< the same on all ranks, and in the vocabulary
  bool ignores = false;  ///< whether they may also be `ignored`
  std::int64_t ignored = 0;
  std::int64_t least_size = 0;  ///< of the vocabulary
};

struct WriteVocabularyHeader {
  std::int64_t rows;
  VocabularyTable table;
  Words words;
  VocabularyDemands demands;

  template <ThreadGroup G>
  TUTTI_HOST_DEVICE void operator()(const G& group, std::int64_t /*row*/) const {
    std::uint64_t digest = 0;
    for_each_index(group, demands.ids.count, [&](std::int64_t token) {
      const std::int64_t id = demands.ids[token];
      const bool is_ignored = demands.ignores && id == demands.ignored;
      digest +=
          mix(mix(is_ignored ? 1 : 0, 2 * static_cast<std::uint64_t>(token)), static_cast<std::uint64_t>(id));
    });
    digest = group.reduce(digest, [](std::uint64_t left, std::uint64_t right) { return left + right; });
    if (group.thread() != 0) return;
    table.at(table.rank, VocabularyTable::start) = static_cast<std::uint64_t>(words.start);
    table.at(table.rank, VocabularyTable::stop) = static_cast<std::uint64_t>(words.start + words.count);
    table.at(table.rank, VocabularyTable::digest) = digest;
  }
};

struct CheckVocabulary {
  enum Assertion { words_follow, ids_are_equal, ids_are_in_range, is_large_enough };

  std::int64_t rows;
  VocabularyTable table;
  VocabularyDemands demands;
  KernelAssertion assertion;

  template <ThreadGroup G>
  TUTTI_HOST_DEVICE void operator()(const G& group, std::int64_t /*row*/) const {
    std::int64_t size = 0;
    for (std::int64_t rank = 0; rank < table.ranks; ++rank) {
      const std::int64_t start = table.number(rank, VocabularyTable::start);
      const std::int64_t stop = table.number(rank, VocabularyTable::stop);
      if (start != stop && start != size)
        return assertion.fail(group, {words_follow, {rank, start, stop, size}});
      if (table.at(rank, VocabularyTable::digest) != table.at(0, VocabularyTable::digest))
        return assertion.fail(group, {ids_are_equal, {rank}});
      size += stop - start;
    }
    if (size < demands.least_size)
      return assertion.fail(group, {is_large_enough, {demands.least_size, size}});
    const Integers& ids = demands.ids;
    const std::int64_t bad = first_index(group, ids.count, [&](std::int64_t token) {
      return (ids[token] < 0 || ids[token] >= size) && !(demands.ignores && ids[token] == demands.ignored);
    });
    if (bad != ids.count) assertion.fail(group, {ids_are_in_range, {bad, ids[bad], size}});
  }

  [[gnu::cold]] static Failure describe(const AssertionValues& values, const CommInfo& info) {
    const auto [first, second, third, fourth] = values.numbers;
    switch (values.which) {
      case words_follow:
        return failures::disagreement(
            info, "their words",
            text({"\n  rank ", first, " holds [", second, ", ", third, "), but its words must start at ",
                  fourth, ", after those of the ranks before it"}));
      case ids_are_equal:
        return failures::disagreement(info, "the tokens' ids",
                                      text({"\n  rank ", first, " has other ids than rank 0"}));
      case ids_are_in_range:
        return {ErrorKind::argument, text({"token ", first, " has the id ", second,
                                           ", but the vocabulary has ", third, " words"})};
      default:
        return {ErrorKind::argument,
                text({"the ", first, " best words are wanted, but the vocabulary has ", second})};
    }
  }
};

template <Backend B>
VocabularyTable make_vocabulary_table(KernelCall<B>& call, std::int64_t payload_words) {
  const std::int64_t part = VocabularyTable::header_words + payload_words;
  const CommInfo& info = call.info();
  return {call.template scratch<std::uint64_t>("tutti.vocabulary", part * info.size), part, info.size,
          info.rank};
}

/// Once this rank's payload is written. The ranks must also agree on `shape`.
template <Backend B>
void gather_and_check(KernelCall<B>& call, const VocabularyTable& table, const Words& words,
                      const VocabularyDemands& demands, const Shape& shape) {
  call.launch(WriteVocabularyHeader{1, table, words, demands});
  const auto part = static_cast<std::size_t>(table.part_words);
  const std::span all{table.words, part * to_size(call.info().size)};
  submit(call.route(),
         call.template collective<std::uint64_t>(
             Kind::all_gather, all.subspan(part * to_size(call.info().rank), part), all, {shape, 0, 0}));
  call.launch(CheckVocabulary{1, table, demands, call.assertion(CheckVocabulary::describe)});
}

TUTTI_END_ROW_KERNELS
}  // namespace detail
}  // namespace tutti
