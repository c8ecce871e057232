#include <cmath>
#include <functional>

#include "fixtures.hpp"

using namespace support;
using tutti::ArgumentError;

TEST_CASE("sharded state on a random layout has the gradients and the norm of one rank", "[training]") {
  for_random_layouts([](MarkedModel& model, const RandomParameter& w) {
    State state{model.parameters, {.bucket_bytes = w.layout.marks(0).split % 2 * 1000}};
    const double norm = w.norm(ranks_of(model.world));
    for (const int step : {1, 2}) {
      if (step == 2) state.ready(w.name);
      state.reduce_gradients();
      CHECK(std::abs(clip_gradients(model.parameters, norm / 2) - norm) <= 1e-6 * norm);
      update(model.world, state.weights(), state.gradients(), std::plus{});
      state.gather_weights();
      w.check_elements(model.values(w.name.c_str()), [&](int element) {
        return element + step * w.layout.one_rank_gradient(w.rank, element) / 2;
      });
    }
    CHECK(model.error().empty());
  });
}

TEST_CASE("narrow weights follow their float32 masters, from gradients that no rank keeps", "[training]") {
  on_world(3, [](Comm& world) {
    const tutti::ParallelContext ctx{world, {.dp = 3}};
    for_each_float([&]<Float T>() {
      const Stream stream;
      const std::vector<std::int64_t> counts{1, 24'000, 10'001};  // the second is gathered in place
      std::vector<Array<T>> weights;
      tutti::Parameters parameters{ctx, stream.get()};
      for (const std::int64_t count : counts)
        weights.push_back(matrix<T>(world, Doubles(static_cast<std::size_t>(count), 1), count));
      for (std::size_t index = 0; index < counts.size(); ++index)
        parameters.add(std::to_string(index), weights[index]);
      State state{parameters,
                  {.trains = [](const tutti::Parameter&) { return true; }, .bucket_bytes = 20'000}};
      CHECK(all_reduce_value(world, state.size()) == 34'002);
      CHECK(state.size() <= 34'002 / 3 + 3 * 8);
      CHECK(state.ranges().at(2).offset == state.ranges().at(1).offset + 8000);

      // One step is too small to change a narrow weight. Each has the mean gradient 2 * (eighths + 1).
      auto buffer = blank<T>(world, 24'000);
      constexpr int steps = 16;
      for (int step = 0; step < steps; ++step) {
        for (std::size_t turn = 0; turn < 2 * counts.size(); ++turn) {
          Doubles gradient = eighths(counts[turn % 3], 1);
          for (double& value : gradient) value += world.rank();
          const auto part = buffer.subview(0, gradient.size());
          tutti::copy(world.on(stream.get()), std::vector<T>(gradient.begin(), gradient.end()), part);
          state.add_gradient(std::to_string(turn % 3), part);
        }
        state.reduce_gradients();
        stream.synchronize();
        update(world, state.weights(), state.gradients(),
               [](float weight, float gradient) { return weight + gradient * 0x1p-12F; });
        state.gather_weights();
      }
      stream.synchronize();
      for (std::size_t index = 0; index < counts.size(); ++index) {
        Doubles want = eighths(counts[index], 1);
        for (double& value : want) value = 1 + steps * 2 * (value + 1) * 0x1p-12;
        check_close(world, weights[index], want, 1e-6);
      }
    });
  });
}

TEST_CASE("a weight that is written between steps replaces its master, and the others keep their bits",
          "[training]") {
  on_world(1, [](Comm& world) {
    const tutti::ParallelContext ctx{world, {}};
    for_each_float([&]<Float T>() {
      auto weights = matrix<T>(world, Doubles(70, 1), 70), gradient = matrix<T>(world, Doubles(70), 70);
      tutti::Parameters parameters{ctx};
      parameters.add("w", weights, gradient);
      State state{parameters};
      state.reduce_gradients();
      Floats masters(70, 1.0001F);
      tutti::copy(world, masters, state.weights());
      state.gather_weights();
      for (const std::size_t index : {3U, 69U})
        tutti::copy(world, std::vector{T{masters[index] = 0}}, weights.subview(index, 1));
      state.reduce_gradients();
      CHECK(download(world, state.weights()) == masters);
    });
  });
}

TEST_CASE("full buckets are reduced before the step ends", "[training]") {
  on_world(2, [](Comm& world) {
    MarkedModel model{world, {.dp = 2}};
    for (const char* name : {"late", "layer.a", "layer.b"}) model.add(name, 1024);
    State state{model.parameters, {.bucket_bytes = 2048}};
    state.ready("layer");
    const tutti::ParameterRange& first = state.ranges().at(1);
    CHECK(download(world, state.gradients().subview(first.offset, first.count)) == Floats(512, 1.5F));
    state.reduce_gradients();
    CHECK(download(world, state.gradients()) == Floats(3 * 512, 1.5F));
    state.discard_gradients();
    state.ready("late");
    state.add_gradient("late", MarkedModel::floats(model.parameters.at("late").gradient_bytes));
    state.reduce_gradients();
    CHECK(download(world, state.gradients().subview(0, 512)) == Floats(512, 3));
    CHECK(model.gradient("late")[0] == static_cast<float>(1 + world.rank()));
  });
}

TEST_CASE("sharded state refuses what would give a wrong step", "[training][faults]") {
  on_world(2, [](Comm& world) {
    MarkedModel model{world, {.dp = 2}};
    auto frozen = upload(world, Floats(16));
    auto counts = upload(world, std::vector{1});
    auto& parameters = model.parameters;
    parameters.add("frozen", frozen);
    parameters.add("counts", counts);
    check_throws<ArgumentError>([&] { State{parameters}; }, {"no parameter is trained"});
    for (const char* name : {"a", "b"}) model.add(name, 16);
    check_throws<ArgumentError>([&] { State{parameters, {.names = {"m", "m"}}}; }, {"cannot be named \"m\""});
    check_throws<ArgumentError>(
        [&] { State{parameters, {.trains = [](const tutti::Parameter&) { return true; }}}; },
        {"\"counts\"", "must be float32"});
    {
      State state{parameters};
      check_throws<ArgumentError>([&] { State{parameters}; }, {"have an OptimizerState already"});
      check_throws<ArgumentError>([&] { reduce_gradients(parameters); },
                                  {"call reduce_gradients on their OptimizerState"});
      check_throws<ArgumentError>([&] { static_cast<void>(gradient_norm(parameters)); },
                                  {"OptimizerState first"});
      check_throws<ArgumentError>([&] { state.gather_weights(); }, {"must follow reduce_gradients"});
      check_throws<ArgumentError>([&] { static_cast<void>(state.at("m")); }, {"no array \"m\""});
      check_throws<ArgumentError>([&] { state.ready("c"); }, {"\"c\"", "no parameter or module"});
      check_throws<ArgumentError>([&] { state.add_gradient("frozen", frozen); }, {"not trained"});
      check_throws<ArgumentError>([&] { state.add_gradient("a", frozen.subview(0, 3)); },
                                  {"16 elements, but the gradient has 3"});
      state.ready("a");
      check_throws<ArgumentError>([&] { state.ready(""); }, {"\"a\"", "taken already"});
      state.discard_gradients();
      state.ready("a");
      state.reduce_gradients();
      CHECK(download(world, state.gradients()) == Floats(16, 1.5F));
      check_throws<ArgumentError>([&] { state.reduce_gradients(); }, {"gather_weights ends one"});
      check_throws<ArgumentError>([&] { state.ready("a"); }, {"gather_weights ends one"});
      state.gather_weights();
      check_throws<ArgumentError>([&] { static_cast<void>(gradients_are_finite(parameters)); },
                                  {"OptimizerState first"});
      model.add("c", 1);
      check_throws<ArgumentError>([&] { state.reduce_gradients(); }, {"added or marked since"});
    }
    State state{parameters};
    const auto in_another_order = [&] {
      state.ready(world.rank() == 0 ? "a" : "b");
      state.reduce_gradients();
      model.ctx.dp().synchronize();
    };
    check_throws<tutti::MismatchError>(in_another_order, {"OptimizerState"});
  });
  on_world(2, [](Comm& world) {
    MarkedModel model{world, {.dp = 2}};
    for (const char* name : {"a", "b"}) model.add(name, 16);
    const auto trains = [&](const tutti::Parameter& parameter) {
      return parameter.name == "a" || world.rank() == 1;
    };
    check_throws<tutti::MismatchError>([&] { State{model.parameters, {.trains = trains}}; },
                                       {"what they train", "\"b\""});
  });
}
