// The code that docs/model-parallelism.md shows.
#include <map>
#include <string>

#include "support/targets.hpp"

using namespace support;

TEST_CASE("the manual's mappings and marks do what it says") {
  on_world(2, [](Comm& world) {
    const tutti::ParallelContext ctx{world, {.tp = 2}};
    const Comm& tp = ctx.tp();
    const auto normed = upload(tp, Ints{tp.rank() + 1});
    auto whole = unwritten(tp, 2), mixed = unwritten(tp, 1);
    tutti::gather_from_sequence.forward(tp, normed, whole);
    // A column-parallel and a row-parallel layer now turn `whole` into this rank's part of a sum.
    tutti::reduce_to_sequence.forward(tp, whole, mixed);
    check_holds(tp, mixed, {2 * (tp.rank() + 1)});

    struct Weight {
      Array<int> values, gradient;
    };
    std::map<std::string, Weight> weights;
    for (const char* name : {"up", "down", "gain", "embedding"})
      weights[name] = {tutti::allocate<int>(tp, {1, 1}), upload(tp, Ints{1})};
    tutti::Parameters parameters{ctx};
    for (auto& [name, weight] : weights) parameters.add(name, weight.values, weight.gradient);
    parameters.mark_linear("up", ctx.tp(), tutti::Linear::column);
    parameters.mark_linear("down", ctx.tp(), tutti::Linear::row);
    parameters.mark_sequence_parallel("gain");
    parameters.mark_tied("embedding", ctx.tp());
    reduce_gradients(parameters);
    for (const auto& [name, weight] : weights)
      check_holds(tp, weight.gradient, {name == "up" || name == "down" ? 1 : 2});
  });
}
