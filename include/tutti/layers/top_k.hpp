#pragma once

#include <cstdint>

#include <tutti/layers/vocabulary.hpp>

// A key is a word with a logit's order above the complement of its id, so the greatest key is the best word,
// a tie goes to the lowest id, and no key is 0. Each rank finds its k greatest keys, and merges all ranks'.
//
// To find them, it cuts a token's logits into segments, and keeps a bound for each: a key that compares with
// other segments' as the greatest one left in it does. Each of the k steps then reads only the bounds and one
// segment.
namespace tutti {
namespace detail {
TUTTI_BEGIN_ROW_KERNELS

inline constexpr std::int64_t words_per_segment = 256;

TUTTI_HOST_DEVICE std::uint64_t key_of(std::int32_t order, std::int64_t id) {
  return static_cast<std::uint64_t>(std::int64_t{order} - INT32_MIN) << 32 | ~static_cast<std::uint32_t>(id);
}
TUTTI_HOST_DEVICE std::int64_t id_in(std::uint64_t key) { return ~static_cast<std::uint32_t>(key); }
TUTTI_HOST_DEVICE std::int32_t order_in(std::uint64_t key) {
  return static_cast<std::int32_t>(static_cast<std::int64_t>(key >> 32) + INT32_MIN);
}

/// Its rows are the segments of all tokens.
template <KernelFloat Logit>
struct BoundSegments {
  std::int64_t rows, columns, segments;
  Words words;
  const Logit* logits;
  std::uint64_t* bounds;

  template <ThreadGroup G>
  TUTTI_HOST_DEVICE void operator()(const G& group, std::int64_t row) const {
    const std::int64_t first = row % segments * words_per_segment;
    const Logit* const own = logits + row / segments * columns + first;
    const std::int32_t order =
        group.greatest(least_of(words_per_segment, words.count - first),
                       [&](const Columns auto& at) TUTTI_VECTORISED { return at.load(own); });
    if (group.thread() == 0) bounds[row] = key_of(order, words.start + first);
  }
};

template <KernelFloat Logit>
struct SelectKeys {
  std::int64_t rows, k;
  BoundSegments<Logit> bounded;
  std::uint64_t* keys;  ///< [tokens, k], greatest first, and 0 past this rank's words

  template <ThreadGroup G>
  TUTTI_HOST_DEVICE void operator()(const G& group, std::int64_t token) const {
    const Words& words = bounded.words;
    const Logit* const logits = bounded.logits + token * bounded.columns;
    std::uint64_t* const bounds = bounded.bounds + token * bounded.segments;
    const auto greatest_below = [&](std::uint64_t limit, std::int64_t segment) {
      const std::int64_t first = segment * words_per_segment;
      return greatest_word(group, least_of(words_per_segment, words.count - first), [&](std::int64_t index) {
        const std::uint64_t key =
            key_of(order_of(group, group.column(first + index).load(logits)), words.start + first + index);
        return key < limit ? key : 0;
      });
    };

    std::uint64_t key = UINT64_MAX;
    for (std::int64_t place = 0; place < k; ++place) {
      const std::uint64_t bound =
          greatest_word(group, bounded.segments, [&](std::int64_t segment) { return bounds[segment]; });
      const std::int64_t segment = (id_in(bound) - words.start) / words_per_segment;
      key = bound == 0 ? 0 : greatest_below(key, segment);
      if (group.thread() == 0) keys[token * k + place] = key;
      if (key == 0 || place + 1 == k) continue;
      const std::uint64_t next = greatest_below(key, segment);
      if (group.thread() == 0) bounds[segment] = next;
      group.sync();
    }
  }
};

template <KernelFloat Out>
struct MergeKeys {
  std::int64_t rows, k;
  VocabularyTable table;
  Out* logits;  ///< null if only the ids are wanted
  Integers ids;

  template <ThreadGroup G>
  TUTTI_HOST_DEVICE void operator()(const G& group, std::int64_t token) const {
    std::uint64_t key = UINT64_MAX;
    for (std::int64_t place = 0; place < k; ++place) {
      key = greatest_word(group, table.ranks, [&](std::int64_t rank) {
        const std::uint64_t* const keys = table.payload(rank) + token * k;
        std::int64_t first = 0;  // below `key`; at most `place` keys are not
        for (std::int64_t last = place; first < last;) {
          const std::int64_t middle = (first + last) / 2;
          keys[middle] < key ? last = middle : first = middle + 1;
        }
        return keys[first];
      });
      if (group.thread() != 0) continue;
      ids.set(token * k + place, id_in(key));
      if (logits != nullptr) group.column(token * k + place).store(logits, value_of(group, order_in(key)));
    }
  }
};

template <Backend B, KernelFloat Logit, KernelFloat Out>
void find_top_k(KernelCall<B>& call, const Logit* logits, MatrixShape shape, const Slice& words,
                std::int64_t k, Out* top_logits, const Integers& top_ids) {
  const auto [tokens, columns] = shape;
  const Words own = checked_words(call, words, "a row of logits", columns);
  const std::int64_t segments = (own.count + words_per_segment - 1) / words_per_segment;
  const VocabularyTable table = make_vocabulary_table(call, tokens * k);
  const BoundSegments<Logit> bounded{tokens * segments,
                                     columns,
                                     segments,
                                     own,
                                     logits,
                                     call.template scratch<std::uint64_t>("tutti.top_k", tokens * segments)};
  call.launch(bounded);
  call.launch(SelectKeys<Logit>{tokens, k, bounded, table.payload(table.rank)});
  gather_and_check(call, table, own, {.least_size = k}, {tokens, k});
  call.launch(MergeKeys<Out>{tokens, k, table, top_logits, top_ids});
}

TUTTI_END_ROW_KERNELS
}  // namespace detail

/// Gives all ranks the id of each token's greatest logit. `logits` is [tokens, rows], and each row starts
/// with this rank's `words`. A tie goes to the lowest id, and a NaN is the greatest, as in PyTorch.
template <OrderedTarget To, FloatsOn<To> Logits, IdsOn<To> Ids>
  requires Writable<Ids>
void vocab_argmax(To&& tp, Logits&& logits, const Slice& words, Ids&& ids, Site site = Site::current()) {
  using namespace detail;
  KernelCall call{tp, origin_named<"vocab_argmax">(), site};
  const FloatOf<Logits>* const in = call.reads("logits", logits);
  const Integers out = call.integers("ids", ids, true);
  const MatrixShape shape = checked_logits(call, logits, "ids", out.count);
  find_top_k(call, in, shape, words, 1, static_cast<float*>(nullptr), out);
}

/// The same for each token's k greatest logits, best first. `top_logits` and `top_ids` are [tokens, k].
template <OrderedTarget To, FloatsOn<To> Logits, FloatsOn<To> TopLogits, IdsOn<To> Ids>
  requires Writable<TopLogits> && Writable<Ids>
void vocab_top_k(To&& tp, Logits&& logits, const Slice& words, TopLogits&& top_logits, Ids&& top_ids,
                 Site site = Site::current()) {
  using namespace detail;
  KernelCall call{tp, origin_named<"vocab_top_k">(), site};
  const MatrixShape shape = call.matrix_of("logits", logits);
  const std::int64_t k = shape.rows == 1 ? static_cast<std::int64_t>(count_of(top_ids))
                                         : call.columns_of("top_ids", top_ids, "top_logits", top_logits);
  call.expect_matrix("top_logits", top_logits, {shape.rows, k}, "[tokens, k]");
  call.expect_matrix("top_ids", top_ids, {shape.rows, k}, "[tokens, k]");
  const FloatOf<Logits>* const in = call.reads("logits", logits);
  FloatOf<TopLogits>* const out = call.writes("top_logits", top_logits);
  find_top_k(call, in, shape, words, k, out, call.integers("top_ids", top_ids, true));
}

}  // namespace tutti
