#include "fixtures.hpp"

using namespace support;

namespace {

/// A whole vocabulary's values, and what one rank holds of them.
struct Vocabulary {
  Vocabulary(const Comm& world, std::int64_t size)
      : all{size},
        words{tutti::shard_vocabulary(size, world.rank(), world.size())},
        room{(size + world.size() - 1) / world.size() + 1} {}

  /// Of `whole`, whose middle dimension is the words.
  [[nodiscard]] Doubles own(const Doubles& whole, std::int64_t outer, std::int64_t inner,
                            double padding) const {
    Doubles part(static_cast<std::size_t>(outer * room * inner), padding);
    for (std::int64_t row = 0; row < outer; ++row) {
      std::copy_n(whole.begin() + (row * all + words.start) * inner, (words.stop - words.start) * inner,
                  part.begin() + row * room * inner);
    }
    return part;
  }

  std::int64_t all;
  tutti::Slice words;
  std::int64_t room;  ///< with padding on every rank
};

constexpr std::int64_t tokens = 6;

/// Rows with many ties; in the hundreds; all negative; minus infinity but for the last word; and so on.
Doubles some_logits(std::int64_t all) {
  Doubles logits = eighths(tokens * all, all);
  for (std::int64_t word = 0; word < all; ++word) {
    at(logits, all + word) = 16 * at(logits, all + word) + 400;
    at(logits, 2 * all + word) = 16 * at(logits, 2 * all + word) - 400;
    if (word != all - 1) at(logits, 3 * all + word) = -HUGE_VAL;
    if (word % 2 == 1) at(logits, 4 * all + word) = -HUGE_VAL;
  }
  return logits;
}

template <Float T>
void check_embedding(const Comm& world, const Vocabulary& vocabulary) {
  constexpr std::int64_t hidden = 37;
  const std::int64_t all = vocabulary.all;
  const Ids ids{all - 1, 0, all / 2, 0, all - 1, 0};
  const Doubles whole = eighths(all * hidden, 1), gradients = eighths(tokens * hidden, 2);
  Doubles rows, summed = whole;
  for (std::int64_t index = 0; index < tokens * hidden; ++index) {
    rows.push_back(at(whole, at(ids, index / hidden) * hidden + index % hidden));
    at(summed, at(ids, index / hidden) * hidden + index % hidden) += at(gradients, index);
  }

  auto table = matrix<T>(world, vocabulary.own(whole, 1, hidden, 9), {vocabulary.room, hidden});
  auto out = blank<T>(world, {2, 3, hidden});
  auto wide = blank<float>(world, tokens * hidden);
  tutti::vocab_embedding(world, table, vocabulary.words, matrix<int>(world, ids, {2, 3}), out);
  tutti::vocab_embedding(world, table, vocabulary.words, upload(world, ids), wide);
  check_close(world, out, rows);
  check_close(world, wide, rows);
  tutti::vocab_embedding_backward(world, matrix<T>(world, gradients, {tokens, hidden}), vocabulary.words,
                                  upload(world, ids), table);
  check_close(world, table, vocabulary.own(summed, 1, hidden, 9));
}

template <Float T>
void check_top_k(const Comm& world, const Vocabulary& vocabulary) {
  const std::int64_t all = vocabulary.all, k = std::min<std::int64_t>(all, 5);
  const Doubles whole = some_logits(all);
  Ids best, first;
  Doubles best_logits;
  for (std::int64_t token = 0; token < tokens; ++token) {
    const auto logit = [&](std::int64_t word) { return at(whole, token * all + word); };
    Ids order = counting<std::int64_t>(static_cast<std::size_t>(all), 0);
    std::ranges::sort(order, {}, [&](std::int64_t id) { return std::pair{-logit(id), id}; });
    first.push_back(order[0]);
    for (std::int64_t place = 0; place < k; ++place)
      best_logits.push_back(logit(best.emplace_back(at(order, place))));
  }

  const auto logits = matrix<T>(world, vocabulary.own(whole, tokens, 1, 1000), {tokens, vocabulary.room});
  auto ids = tutti::allocate<int>(world, tokens);
  auto top_ids = tutti::allocate<std::int64_t>(world, {tokens, k});
  auto top_logits = blank<T>(world, {tokens, k});
  tutti::vocab_argmax(world, logits, vocabulary.words, ids);
  tutti::vocab_top_k(world, logits, vocabulary.words, top_logits, top_ids);
  CHECK(download(world, ids) == std::vector<int>(first.begin(), first.end()));
  CHECK(download(world, top_ids) == best);
  check_close(world, top_logits, best_logits);
}

template <Float T>
void check_cross_entropy(const Comm& world, const Vocabulary& vocabulary) {
  const std::int64_t all = vocabulary.all;
  const Doubles whole = some_logits(all);
  const Ids targets{0, all / 2, all - 1, all - 1, 1, -100};  // the fifth has a logit of minus infinity
  Doubles want(tokens), gradients(whole.size());
  for (std::int64_t token = 0; token < tokens - 1; ++token) {
    const auto row = whole.begin() + token * all;
    double sum = 0;
    for (std::int64_t word = 0; word < all; ++word) sum += std::exp(row[word]);
    at(want, token) = std::log(sum) - row[at(targets, token)];
    for (std::int64_t word = 0; word < all; ++word)
      at(gradients, token * all + word) =
          (std::exp(row[word]) / sum - (word == at(targets, token) ? 1 : 0)) / 2;
  }

  auto logits = matrix<T>(world, vocabulary.own(whole, tokens, 1, NAN), {tokens, vocabulary.room});
  auto losses = blank<float>(world, tokens), again = blank<float>(world, tokens);
  const auto ids = upload(world, targets);
  tutti::vocab_cross_entropy(world, logits, vocabulary.words, ids, losses);
  tutti::vocab_cross_entropy(world, logits, vocabulary.words, ids, again, logits, {.gradient_scale = 0.5});
  check_close(world, losses, want, 1e-5);
  CHECK(download(world, again) == download(world, losses));
  check_close(world, logits, vocabulary.own(gradients, tokens, 1, 0), 2e-7);
}

}  // namespace

TEST_CASE("the calls on a sharded vocabulary equal plain loops", "[layers]") {
  on_world(GENERATE_RANKS(1, 2, 3, 4), [](Comm& world) {
    // With 5 words, the last of 4 ranks has none. With 1101, each has several segments.
    for (const std::int64_t all : {5, 1101}) {
      CAPTURE(all);
      const Vocabulary vocabulary{world, all};
      for_each_float([&]<Float T>() {
        check_embedding<T>(world, vocabulary);
        check_top_k<T>(world, vocabulary);
        check_cross_entropy<T>(world, vocabulary);
      });
    }
  });
}

TEST_CASE("the greatest logit is a NaN, else the first of equal zeros or infinities", "[layers]") {
  on_world(2, [](Comm& world) {
    const Vocabulary vocabulary{world, 4};
    const Doubles whole{1, HUGE_VAL, -NAN, 2, -1, -0.0, 0.0, -1, -HUGE_VAL, -HUGE_VAL, -HUGE_VAL, -HUGE_VAL};
    const auto logits = matrix<float>(world, vocabulary.own(whole, 3, 1, NAN), {3, vocabulary.room});
    auto ids = tutti::allocate<std::int64_t>(world, 3);
    tutti::vocab_argmax(world, logits, vocabulary.words, ids);
    CHECK(download(world, ids) == Ids{2, 1, 0});

    auto none = tutti::allocate<std::int64_t>(world, 0);
    tutti::vocab_argmax(world, blank<float>(world, {0, 2}), vocabulary.words, none);
  });
}

TEST_CASE("the calls on a sharded vocabulary refuse wrong shapes and words", "[layers]") {
  on_world(1, [](Comm& world) {
    auto table = blank<float>(world, {4, 3}), out = blank<float>(world, {2, 3}),
         flat = blank<float>(world, 6);
    auto ids = upload(world, Ids{0, 1});
    using tutti::ArgumentError;
    check_throws<ArgumentError>([&] { tutti::vocab_embedding(world, table, {0, 5}, ids, out); },
                                {"vocab_embedding", "holds 5 words", "room for 4", "vocabulary_test.cpp"});
    check_throws<ArgumentError>([&] { tutti::vocab_embedding(world, table, {3, 2}, ids, out); }, {"[3, 2)"});
    check_throws<ArgumentError>([&] { tutti::vocab_embedding(world, out, {0, 2}, ids, table); },
                                {"out is [4, 3]", "[2, 3]"});
    check_throws<ArgumentError>([&] { tutti::vocab_embedding(world, flat, {0, 2}, ids, flat); },
                                {"both flat"});
    check_throws<ArgumentError>([&] { tutti::vocab_argmax(world, flat, {0, 3}, ids); },
                                {"logits is [6]", "2 tokens"});
    check_throws<ArgumentError>([&] { tutti::vocab_cross_entropy(world, out, {0, 3}, ids, flat); },
                                {"losses has 6"});
    check_throws<ArgumentError>([&] { tutti::vocab_top_k(world, table, {0, 3}, out, ids); },
                                {"top_logits is [2, 3]"});
    check_throws<ArgumentError>([] { tutti::shard_vocabulary(0, 0, 1); }, {"not 0"});
    tutti::vocab_embedding(world, table, {}, ids, out);
  });
}

TEST_CASE("ids out of range, and ranks that disagree about words or ids, are errors", "[layers][faults]") {
  const auto look_up = [](const Ids& on_0, const Ids& on_1, tutti::Slice words_of_1 = {3, 5}) {
    return [=](Comm& world) {
      auto table = blank<float>(world, {3, 2}), out = blank<float>(world, {2, 2});
      auto ids = upload(world, world.rank() == 0 ? on_0 : on_1);
      tutti::vocab_embedding(world, table, world.rank() == 0 ? tutti::Slice{0, 3} : words_of_1, ids, out);
    };
  };
  using tutti::ArgumentError, tutti::MismatchError;
  check_all_throw<ArgumentError>(
      2, look_up({0, 5}, {0, 5}),
      {"token 1 has the id 5", "5 words", "vocab_embedding", "vocabulary_test.cpp"});
  check_all_throw<ArgumentError>(2, look_up({-100, 0}, {-100, 0}), {"token 0 has the id -100"});
  check_all_throw<MismatchError>(2, look_up({0, 1}, {1, 0}), {"rank 1 has other ids"});
  check_all_throw<MismatchError>(2, look_up({0, 1}, {0, 1}, {2, 5}), {"rank 1 holds [2, 5)", "start at 3"});
  check_all_throw<ArgumentError>(2,
                                 [](Comm& world) {
                                   auto logits = blank<float>(world, {1, 2}), losses = blank<float>(world, 1);
                                   auto targets = upload(world, Ids{3});
                                   tutti::vocab_cross_entropy(world, logits,
                                                              tutti::shard_vocabulary(3, world.rank(), 2),
                                                              targets, losses);
                                 },
                                 {"the id 3", "3 words"});
  const auto top = [](std::int64_t k_on_1) {
    return [=](Comm& world) {
      const std::int64_t k = world.rank() == 0 ? 4 : k_on_1;
      auto logits = blank<float>(world, {1, 2}), best = blank<float>(world, {1, k});
      auto ids = tutti::allocate<int>(world, {1, k});
      tutti::vocab_top_k(world, logits, tutti::shard_vocabulary(3, world.rank(), 2), best, ids);
    };
  };
  check_all_throw<ArgumentError>(2, top(4), {"4 best words", "has 3"});
  check_all_throw<MismatchError>(2, top(2), {"[1, 4]", "[1, 2]", "vocab_top_k"});
}

TEST_CASE("on a CPU, an id out of range changes nothing", "[layers]") {
  SKIP_UNLESS(on_host, "a GPU's kernel finds it after the call has returned");
  on_world(2, [](Comm& world) {
    auto table = blank<float>(world, {2, 2}), out = matrix<float>(world, Doubles{1, 2}, {1, 2});
    const tutti::Slice words = tutti::shard_vocabulary(4, world.rank(), 2);
    check_throws<tutti::ArgumentError>(
        [&] { tutti::vocab_embedding(world, table, words, upload(world, Ids{4}), out); });
    check_close(world, out, {1, 2});
    tutti::vocab_embedding(world, table, words, upload(world, Ids{3}), out);
    check_close(world, out, {777, 777});
  });
}
