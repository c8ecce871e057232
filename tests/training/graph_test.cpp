#include "backend/nccl/fixtures.hpp"
#include "fixtures.hpp"

using namespace support;

TEST_CASE("a graph reduces, clips and gathers sharded state with new gradients", "[training]") {
  on_world(2, [](Comm& world) {
    const Stream stream;
    const tutti::ParallelContext ctx{world, {.dp = 2}};
    auto weights = upload(world, Floats(25)), gradient = upload(world, Floats(25)),
         norm = upload(world, Floats(1));
    auto are_finite = upload(world, Ints(1));
    tutti::Parameters parameters{ctx, stream.get()};
    parameters.add("w", weights, gradient);
    State state{parameters};
    const auto step = [&] {
      state.reduce_gradients();
      gradients_are_finite(parameters, are_finite);
      clip_gradients(parameters, 10, norm);
      tutti::copy(world.on(stream.get()), state.gradients(), state.weights());
      state.gather_weights();
    };
    step();  // connects the ranks
    world.synchronize();
    const CapturedGraph graph{stream.get(), step};
    for (const float mean : {1.0F, 8.0F}) {
      tutti::copy(world, Floats(25, 2 * mean * static_cast<float>(world.rank())), gradient);
      graph.launch(stream.get());
      stream.synchronize();
      CHECK(download(world, norm) == Floats{5 * mean});
      CHECK(download(world, are_finite) == Ints{1});
      check_close(world, weights, Doubles(25, std::min(mean, 2.0F)), 1e-6);
    }
  });
}
