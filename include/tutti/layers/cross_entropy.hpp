#pragma once

#include <cstdint>

#include <tutti/layers/vocabulary.hpp>

namespace tutti {

/// How `vocab_cross_entropy` treats targets and gradients.
struct CrossEntropyOptions {
  /// Multiplies the gradients, and not the losses. For a mean loss it is one over the number of targets.
  double gradient_scale = 1;
  /// A token with this target has a loss and gradients of 0.
  std::int64_t ignore_index = -100;
};

namespace detail {
TUTTI_BEGIN_ROW_KERNELS

/// What a rank tells the others of a token, as floats.
enum TokenStatistic : std::int64_t {
  greatest_logit,  ///< of its words, and finite
  exp_sum,         ///< of its logits less that
  target_logit,    ///< 0 if another rank has the target
  statistic_floats = 4,
};

TUTTI_HOST_DEVICE float* statistics_of(const VocabularyTable& table, std::int64_t rank, std::int64_t token) {
  return reinterpret_cast<float*>(table.payload(rank)) + token * statistic_floats;
}

/// The order of the least finite float.
inline constexpr std::int32_t least_finite_order = -0x7F7F'FFFF;

template <KernelFloat Logit>
struct WriteStatistics {
  std::int64_t rows, columns;
  Words words;
  Integers targets;
  const Logit* logits;
  VocabularyTable table;

  template <ThreadGroup G>
  TUTTI_HOST_DEVICE void operator()(const G& group, std::int64_t token) const {
    using Float = typename G::Float;
    const Logit* const own = logits + token * columns;
    const std::int32_t order =
        group.greatest(words.count, [&](const Columns auto& at) TUTTI_VECTORISED { return at.load(own); });
    const Float greatest = value_of(group, order < least_finite_order ? least_finite_order : order);
    const Float sum = group.sum(words.count, [&](const Columns auto& at) TUTTI_VECTORISED {
      return group.exp(at.load(own) - greatest);
    });
    if (group.thread() != 0) return;
    const std::int64_t target = targets[token];
    float* const statistics = statistics_of(table, table.rank, token);
    group.column(greatest_logit).store(statistics, greatest);
    group.column(exp_sum).store(statistics, sum);
    group.column(target_logit)
        .store(statistics, words.has(target) ? group.column(target - words.start).load(own) : Float{0.0F});
  }
};

template <KernelFloat Logit, KernelFloat Loss, KernelFloat Gradient>
struct WriteLosses {
  std::int64_t rows;
  WriteStatistics<Logit> in;
  std::int64_t ignored;
  Loss* losses;
  Gradient* gradients;  ///< null if they are not wanted
  float scale;

  template <ThreadGroup G>
  TUTTI_HOST_DEVICE void operator()(const G& group, std::int64_t token) const {
    using Float = typename G::Float;
    const auto statistic = [&](std::int64_t rank, TokenStatistic which) {
      return group.column(which).load(statistics_of(in.table, rank, token));
    };
    std::int32_t order = least_finite_order;
    for (std::int64_t rank = 0; rank < in.table.ranks; ++rank) {
      const std::int32_t theirs = order_of(group, statistic(rank, greatest_logit));
      order = theirs > order ? theirs : order;
    }
    const Float greatest = value_of(group, order);
    Float sum = 0.0F, of_target = 0.0F;
    for (std::int64_t rank = 0; rank < in.table.ranks; ++rank) {
      sum = sum + statistic(rank, exp_sum) * group.exp(statistic(rank, greatest_logit) - greatest);
      of_target = of_target + statistic(rank, target_logit);
    }

    const std::int64_t target = in.targets[token];
    const bool counts = target != ignored;
    if (group.thread() == 0)
      group.column(token).store(losses, counts ? group.log(sum) + (greatest - of_target) : Float{0.0F});
    if (gradients == nullptr) return;

    const Logit* const logits = in.logits + token * in.columns;
    Gradient* const out = gradients + token * in.columns;
    const std::int64_t used = counts ? in.words.count : 0;
    const Float factor = Float{scale} / sum;
    group.for_each(used, [&](const Columns auto& at) TUTTI_VECTORISED {
      at.store(out, group.exp(at.load(logits) - greatest) * factor);
    });
    group.for_each(in.columns - used,
                   [&](const Columns auto& at) TUTTI_VECTORISED { at.store(out + used, 0.0F); });
    group.sync();
    if (group.thread() == 0 && counts && in.words.has(target))
      group.column(target - in.words.start)
          .store(out, (group.exp(of_target - greatest) / sum - 1.0F) * scale);
  }
};

template <Backend B, Buffer Logits, Buffer Targets, Writable Losses, KernelFloat Gradient>
void cross_entropy(KernelCall<B>& call, Logits& logits, const FloatOf<Logits>* in, const Slice& words,
                   Targets& targets, Losses& losses, Gradient* gradients,
                   const CrossEntropyOptions& options) {
  const Integers ids = call.integers("targets", targets);
  const auto [tokens, columns] = checked_logits(call, logits, "targets", ids.count);
  if (count_of(losses) != count_of(targets))
    call.refuse(
        {"losses has ", count_of(losses), " elements, but must have one for each of ", tokens, " tokens"});
  const Words own = checked_words(call, words, "a row of logits", columns);
  FloatOf<Losses>* const out = call.writes("losses", losses);

  const VocabularyTable table = make_vocabulary_table(call, tokens * statistic_floats / 2);
  const WriteStatistics<FloatOf<Logits>> statistics{tokens, columns, own, ids, in, table};
  call.launch(statistics);
  gather_and_check(call, table, own, {.ids = ids, .ignores = true, .ignored = options.ignore_index},
                   {tokens, 1});
  call.launch(WriteLosses<FloatOf<Logits>, FloatOf<Losses>, Gradient>{
      tokens, statistics, options.ignore_index, out, gradients, static_cast<float>(options.gradient_scale)});
}

TUTTI_END_ROW_KERNELS
}  // namespace detail

/// Gives all ranks each token's loss: the negative logarithm of its target's probability. `logits` is
/// [tokens, rows], and each row starts with this rank's `words`.
template <OrderedTarget To, FloatsOn<To> Logits, IdsOn<To> Targets, FloatsOn<To> Losses>
  requires Writable<Losses>
void vocab_cross_entropy(To&& tp, Logits&& logits, const Slice& words, Targets&& targets, Losses&& losses,
                         const CrossEntropyOptions& options = {}, Site site = Site::current()) {
  using namespace detail;
  KernelCall call{tp, origin_named<"vocab_cross_entropy">(), site};
  cross_entropy(call, logits, call.reads("logits", logits), words, targets, losses,
                static_cast<FloatOf<Logits>*>(nullptr), options);
}

/// The same with the backward pass: the gradients of the losses' sum, which are 0 in the padding.
/// `logit_gradients` has the shape of `logits`, and may be `logits`.
template <OrderedTarget To, FloatsOn<To> Logits, IdsOn<To> Targets, FloatsOn<To> Losses,
          FloatsOn<To> Gradients>
  requires Writable<Losses> && Writable<Gradients>
void vocab_cross_entropy(To&& tp, Logits&& logits, const Slice& words, Targets&& targets, Losses&& losses,
                         Gradients&& logit_gradients, const CrossEntropyOptions& options = {},
                         Site site = Site::current()) {
  using namespace detail;
  KernelCall call{tp, origin_named<"vocab_cross_entropy">(), site};
  call.expect_matrix("logit_gradients", logit_gradients, call.matrix_of("logits", logits), "[tokens, rows]");
  const FloatOf<Logits>* const in = call.reads("logits", logits);
  cross_entropy(call, logits, in, words, targets, losses, call.writes("logit_gradients", logit_gradients, in),
                options);
}

}  // namespace tutti
