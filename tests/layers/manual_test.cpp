// The code that the manual's page on layers shows.
#include "fixtures.hpp"

using namespace support;

TEST_CASE("the manual's layers do what it says", "[layers]") {
  on_world(2, [](Comm& world) {
    const Comm &tp = world, &ep = world;
    constexpr std::int64_t tokens = 2, hidden = 4;
    auto table = matrix<float>(world, Doubles(25129 * hidden, 1), {25129, hidden});
    auto logits = matrix<float>(world, Doubles(tokens * 25129), {tokens, 25129});
    auto ids = upload(world, Ids{7, 50256}), targets = upload(world, Ids{0, -100});
    auto x = blank<float>(world, {tokens, hidden}), losses = blank<float>(world, tokens);

    const tutti::Slice words = tutti::shard_vocabulary(50257, tp.rank(), tp.size());
    tutti::vocab_embedding(tp, table, words, ids, x);
    tutti::vocab_argmax(tp, logits, words, ids);
    tutti::vocab_cross_entropy(tp, logits, words, targets, losses, logits, {.gradient_scale = 1.0 / tokens});
    CHECK(download(world, ids) == Ids{0, 0});
    check_close(world, losses, {std::log(50257), 0}, 1e-5);

    auto partial = matrix<float>(world, Doubles(8, 1), {tokens, hidden}), residual = std::move(x);
    auto weight = matrix<float>(world, Doubles(4, 2), hidden);
    x = blank<float>(world, {tokens, hidden});
    tutti::all_reduce_rms_norm(tp, partial, residual, weight, x, {.epsilon = 1e-5F});
    check_close(world, x, Doubles(8, 2), 1e-5);

    auto expert_ids = matrix<int>(world, Ids{0, 11, 5, -1}, {tokens, 2});
    auto gates = matrix<float>(world, Doubles{1, 2, 4, 8}, {tokens, 2}),
         out = blank<float>(world, {tokens, hidden});
    const auto routing = tutti::route(ep, expert_ids, /*experts*/ 12);
    auto rows = tutti::allocate<float>(ep, {routing.rows(), hidden});
    tutti::dispatch(ep, routing, x, rows);
    // This rank's expert e now transforms the next routing.counts()[e] rows.
    tutti::combine(ep, routing, rows, gates, out);
    check_close(world, out, {6, 6, 6, 6, 8, 8, 8, 8}, 1e-4);

    const Stream own;
    const Backend::Stream stream = own.get();
    auto fixed = tutti::allocate_routing(ep, {.tokens = tokens, .k = 2, .experts = 12, .capacity = 16});
    tutti::route(ep.on(stream), expert_ids, fixed);
    world.synchronize();
    CHECK(fixed.rows() == 6 * 2 * 16);
  });
}
