#include <array>
#include <cmath>
#include <deque>
#include <memory>

#include "fixtures.hpp"

using namespace support;

namespace {

bool is_near(double got, double want, double tolerance = 1e-6) {
  return std::abs(got - want) <= tolerance * want;
}

}  // namespace

TEST_CASE("the norm counts each element of a random layout once, and clipping scales all copies",
          "[training]") {
  for_random_layouts([](MarkedModel& model, const RandomParameter& w) {
    CHECK(gradients_are_finite(model.parameters));
    reduce_gradients(model.parameters);
    const double norm = w.norm(ranks_of(model.world));
    CHECK(is_near(gradient_norm(model.parameters), norm));
    CHECK(is_near(clip_gradients(model.parameters, 2 * norm), norm));
    CHECK(is_near(clip_gradients(model.parameters, 0.5), norm));
    w.check_elements(model.gradient(w.name.c_str()), [&](int element) {
      return w.layout.one_rank_gradient(w.rank, element) * 0.5 / (norm + 1e-6);
    });
  });
}

TEST_CASE("the norm takes many tensors of mixed dtypes, on the host and on a stream", "[training]") {
  on_world(2, [](Comm& world) {
    const Stream stream;
    const tutti::ParallelContext ctx{world, {.pp = 2}};
    tutti::Parameters parameters{ctx, stream.get()};
    std::deque<std::shared_ptr<void>> memory;
    std::vector<std::function<void(double)>> checks;
    double squares = 0;
    const auto add = [&]<tutti::Reducible T>(std::int64_t count, double rounding) {
      const Doubles values = eighths(count, std::ssize(memory) + world.rank());
      const auto arrays = std::make_shared<std::array<Array<T>, 2>>(
          std::array{matrix<T>(world, values, count), matrix<T>(world, values, count)});
      parameters.add(std::to_string(memory.size()), (*arrays)[0], (*arrays)[1]);
      memory.push_back(arrays);
      for (const double value : values) squares += value * value;
      checks.emplace_back([=, &world](double factor) {
        for (std::size_t i = 0; const T got : download(world, (*arrays)[1])) {
          const double want = values[i++] * factor;
          if (std::abs(static_cast<double>(got) - want) > rounding * std::abs(want))
            FAIL(static_cast<double>(got) << " is not " << want);
        }
      });
    };
    for (const std::int64_t count : {0, 1, 31, 33, 100, 4096, 9001}) {
      add.operator()<float>(count, 1e-6);
      add.operator()<double>(count, 1e-6);
      add.operator()<tutti::bfloat16>(count, 0x1p-8);
      add.operator()<tutti::float16>(count, 0x1p-10);
    }
    auto weight = upload(world, Floats{5});
    parameters.add("frozen", weight);
    const double norm = std::sqrt(all_reduce_value(world, squares));
    CHECK(is_near(gradient_norm(parameters), norm));

    auto results = upload(world, Floats(2));
    auto flag = upload(world, std::vector{7});
    stream.delay();
    gradient_norm(parameters, results.subview(0, 1));
    clip_gradients(parameters, 10, results.subview(1, 1));
    gradients_are_finite(parameters, flag);
    world.synchronize();
    for (const float result : download(world, results)) CHECK(is_near(result, norm));
    CHECK(download(world, flag) == std::vector{1});
    for (const auto& check : checks) check(10 / norm);
    check_throws<tutti::ArgumentError>([&] { gradient_norm(parameters, results); }, {"norm has 2 elements"});
  });
}

TEST_CASE("huge and tiny gradients have their norm, and one that is not finite shows on all ranks",
          "[training]") {
  on_world(2, [](Comm& world) {
    MarkedModel model{world, {.dp = 2}};
    model.add("w", 100);
    for (const float value : {3e38F, 1e-30F, 1e-44F, 0.0F}) {
      model.set_gradient("w", Floats(100, value));
      CHECK(is_near(gradient_norm(model.parameters), 10.0 * value));
      CHECK(gradients_are_finite(model.parameters));
    }
    for (const float value : {INFINITY, -INFINITY, NAN}) {
      Floats gradient(100, 7);
      if (world.rank() == 1) gradient[77] = value;
      model.set_gradient("w", gradient);
      CHECK_FALSE(gradients_are_finite(model.parameters));
      CHECK_FALSE(std::isfinite(clip_gradients(model.parameters, 1.0)));
      CHECK(model.gradient("w")[0] == 7);
    }
    for (const double limit : {-1.0, std::nan("")})
      check_throws<tutti::ArgumentError>([&] { clip_gradients(model.parameters, limit); },
                                         {"the limit is negative or not a number"});
    check_throws<tutti::MismatchError>([&] { clip_gradients(model.parameters, 1 + world.rank()); },
                                       {"clip_gradients"});
  });
}

TEST_CASE("the norm refuses a gradient that is no float, by name", "[training][faults]") {
  on_world(1, [](Comm& world) {
    const tutti::ParallelContext ctx{world, {}};
    auto values = upload(world, std::vector{1}), gradient = upload(world, std::vector{1});
    tutti::Parameters parameters{ctx};
    parameters.add("counts", values, gradient);
    check_throws<tutti::Error>([&] { static_cast<void>(gradient_norm(parameters)); },
                               {"\"counts\"", "no float"});
  });
}
