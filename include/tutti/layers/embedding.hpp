#pragma once

#include <cstdint>
#include <span>

#include <tutti/layers/vocabulary.hpp>

namespace tutti {
namespace detail {
TUTTI_BEGIN_ROW_KERNELS

/// Another rank's word gets negative zeros, which change no bit of a sum.
template <KernelFloat Table, KernelFloat Out>
struct LookUpRows {
  std::int64_t rows, columns;
  Integers ids;
  Words words;
  const Table* table;
  Out* out;

  template <ThreadGroup G>
  TUTTI_HOST_DEVICE void operator()(const G& group, std::int64_t token) const {
    Out* const to = out + token * columns;
    if (words.has(ids[token])) {
      const Table* const from = table + (ids[token] - words.start) * columns;
      group.for_each(columns, [&](const Columns auto& at) TUTTI_VECTORISED { at.store(to, at.load(from)); });
    } else {
      const typename G::Float zero = group.from_bits(INT32_MIN);
      group.for_each(columns, [&](const Columns auto& at) TUTTI_VECTORISED { at.store(to, zero); });
    }
  }
};

/// Links the tokens that have one word into a list, in order. Each word belongs to one thread.
struct LinkTokens {
  std::int64_t rows;
  Integers ids;
  Words words;
  std::int64_t* firsts;  ///< for each word that occurs
  std::int64_t* nexts;   ///< for each token; -1 ends a list

  template <ThreadGroup G>
  TUTTI_HOST_DEVICE void operator()(const G& group, std::int64_t /*row*/) const {
    const auto for_each_own = [&](const std::copy_constructible auto& function) {
      for (std::int64_t token = ids.count; token-- > 0;) {
        const std::int64_t id = ids[token];
        if (words.has(id) && (id & (group.threads() - 1)) == group.thread())
          function(token, firsts[id - words.start]);
      }
    };
    for_each_own([](std::int64_t /*token*/, std::int64_t& first) { first = -1; });
    for_each_own([&](std::int64_t token, std::int64_t& first) {
      nexts[token] = first;
      first = token;
    });
  }
};

/// A word's first token adds the gradients of all its tokens, so no two rows write to one place.
template <KernelFloat In, KernelFloat Table>
struct AddRowGradients {
  std::int64_t rows, columns;
  LinkTokens lists;
  const In* in;
  Table* table;

  template <ThreadGroup G>
  TUTTI_HOST_DEVICE void operator()(const G& group, std::int64_t token) const {
    const std::int64_t id = lists.ids[token];
    if (!lists.words.has(id) || lists.firsts[id - lists.words.start] != token) return;
    Table* const to = table + (id - lists.words.start) * columns;
    group.for_each(columns, [&](const Columns auto& at) TUTTI_VECTORISED {
      auto total = at.load(in + token * columns);
      for (std::int64_t next = lists.nexts[token]; next >= 0; next = lists.nexts[next])
        total = total + at.load(in + next * columns);
      at.store(to, at.load(to) + total);
    });
  }
};

TUTTI_END_ROW_KERNELS
}  // namespace detail

/// Looks `ids` up in a sharded table, and gives all ranks the rows. `table` is [rows, hidden] and starts with
/// this rank's `words`. `out` is [tokens, hidden].
template <OrderedTarget To, FloatsOn<To> Table, IdsOn<To> Ids, FloatsOn<To> Out>
  requires Writable<Out>
void vocab_embedding(To&& tp, Table&& table, const Slice& words, Ids&& ids, Out&& out,
                     Site site = Site::current()) {
  using namespace detail;
  using Float = FloatOf<Out>;
  KernelCall call{tp, origin_named<"vocab_embedding">(), site};
  const Integers tokens = call.integers("ids", ids);
  const std::int64_t hidden = call.columns_of("table", table, "out", out);
  call.expect_matrix("out", out, {tokens.count, hidden}, "[tokens, hidden]");
  const Words own = checked_words(call, words, "table", call.rows_of("table", table, hidden));
  const LookUpRows<FloatOf<Table>, Float> look_up{
      tokens.count, hidden, tokens, own, call.reads("table", table), call.writes("out", out)};

  const Shape shape{tokens.count, hidden};
  gather_and_check(call, make_vocabulary_table(call, 0), own, {.ids = tokens}, shape);
  call.launch(look_up);
  const std::span rows{look_up.out, count_of(out)};
  Op sum = call.template collective<Float>(Kind::all_reduce, rows, rows, {shape, 0, 0});
  sum.kernel = kernel_for<To, Out>();
  submit(tp, sum);
}

/// The backward pass: adds each token's row of `out_gradients`, which are equal on all ranks, to its word's
/// row of `table_gradients`. The order of the sums is fixed.
template <OrderedTarget To, FloatsOn<To> In, IdsOn<To> Ids, FloatsOn<To> Table>
  requires Writable<Table>
void vocab_embedding_backward(To&& tp, In&& out_gradients, const Slice& words, Ids&& ids,
                              Table&& table_gradients, Site site = Site::current()) {
  using namespace detail;
  KernelCall call{tp, origin_named<"vocab_embedding_backward">(), site};
  const Integers tokens = call.integers("ids", ids);
  const std::int64_t hidden =
      call.columns_of("table_gradients", table_gradients, "out_gradients", out_gradients);
  call.expect_matrix("out_gradients", out_gradients, {tokens.count, hidden}, "[tokens, hidden]");
  const Words own =
      checked_words(call, words, "table_gradients", call.rows_of("table_gradients", table_gradients, hidden));
  const FloatOf<In>* const in = call.reads("out_gradients", out_gradients);
  FloatOf<Table>* const table = call.writes("table_gradients", table_gradients);

  auto* const links = call.template scratch<std::int64_t>("tutti.token_lists", own.count + tokens.count);
  gather_and_check(call, make_vocabulary_table(call, 0), own, {.ids = tokens}, {tokens.count, hidden});
  const LinkTokens lists{1, tokens, own, links, links + own.count};
  call.launch(lists);
  call.launch(AddRowGradients<FloatOf<In>, FloatOf<Table>>{tokens.count, hidden, lists, in, table});
}

}  // namespace tutti
