#pragma once

// What the tests of sharded state and of the norm share.

#include <cmath>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "layers/fixtures.hpp"
#include "parallel/model.hpp"
#include "parallel/random_layout.hpp"

#include <tutti/training.hpp>

namespace support {

using Floats = std::vector<float>;
using State = tutti::OptimizerState<Backend>;

/// One rank's parameter of a RandomLayout. Unrelated tensors have different names, so that it can be saved.
class RandomParameter {
 public:
  /// Collective. Its gradient is the rank's own, and its padding is not a number.
  RandomParameter(MarkedModel& model, const RandomLayout& random)
      : layout{random},
        rank{rank_of(model.world)},
        name{"w" + std::to_string(layout.tensor_of(rank))},
        shards_{model.world.split(layout.marks(rank).shard_color)},
        tie_{model.world.split(layout.marks(rank).tie_color)} {
    model.clear();
    model.add(name, layout.shard(rank).local_shape);
    is_accepted =
        all_reduce_value(model.world, layout.mark(model.parameters, name, shards_, tie_) ? 0 : 1) == 0;
    model.set(name.c_str(), by_element([](int element) { return element; }));
    model.set_gradient(name.c_str(),
                       by_element([&](int element) { return layout.local_gradient(rank, element); }));
    is_accepted = is_accepted && model.error().empty();
  }

  [[nodiscard]] Floats by_element(const std::function<double(int)>& value) const {
    Floats values;
    for (const int element : layout.elements(rank))
      values.push_back(element == 0 ? NAN : static_cast<float>(value(element)));
    return values;
  }

  /// Of the gradient that one rank would compute.
  [[nodiscard]] double norm(std::size_t ranks) const {
    double squares = 0;
    for (std::size_t holder = 0; holder < ranks; ++holder) {
      for (const int element : layout.elements(holder)) {
        if (element != 0 && layout.holders(holder, element).front() == holder)
          squares += std::pow(layout.one_rank_gradient(holder, element), 2);
      }
    }
    return std::sqrt(squares);
  }

  void check_elements(const Floats& got, const std::function<double(int)>& value) const {
    const Floats want = by_element(value);
    for (std::size_t i = 0; i < want.size(); ++i) {
      if (!std::isnan(want[i]) && !(std::abs(got[i] - want[i]) <= 1e-5 * std::abs(want[i])))
        FAIL("element " << layout.elements(rank)[i] << " is " << got[i] << ", not " << want[i]);
    }
  }

  const RandomLayout& layout;
  std::size_t rank;
  std::string name;
  bool is_accepted = false;

 private:
  Comm shards_, tie_;
};

/// Runs `check` on the seeded layouts that add up. Nccl gets few, since it makes communicators slowly.
inline void for_random_layouts(const std::function<void(MarkedModel&, const RandomParameter&)>& check) {
  const std::vector<tutti::Mesh> of_four{{.pp = 2, .dp = 2}, {.dp = 2, .tp = 2}, {.dp = 4}};
  const std::vector<tutti::Mesh> of_eight{
      {.pp = 2, .dp = 2, .tp = 2}, {.pp = 2, .dp = 4}, {.ep = 2, .dp = 2, .cp = 2}, {.dp = 2, .tp = 4}};
  const bool is_thorough = on_host && !on_mpi;
  std::vector<tutti::Mesh> meshes = is_thorough ? of_eight : of_four;
  std::ranges::transform(meshes, meshes.begin(), mesh_to_test);
  on_world(ranks_of(meshes[0]), [&](Comm& world) {
    const auto seeds =
        static_cast<unsigned>(tutti::detail::env_int("TUTTI_TEST_LAYOUTS", 1).value_or(is_thorough ? 24 : 2));
    unsigned seed = 0, accepted = 0;
    for (const tutti::Mesh& mesh : meshes) {
      MarkedModel model{world, mesh};
      for (const unsigned end = seed + seeds; seed < end; ++seed) {
        INFO("seed " << seed << " on " << to_string(mesh));
        const RandomLayout layout{mesh, seed, seed % 3 != 2};
        const RandomParameter parameter{model, layout};
        if (parameter.is_accepted) check(model, parameter);
        accepted += parameter.is_accepted ? 1 : 0;
        model.clear();
      }
    }
    CHECK(accepted >= 2 * seed / 3);
  });
}

/// Changes one of a state's arrays on the host.
inline void update(const Comm& comm, const State::Elements& array, const State::Elements& other,
                   const std::function<float(float, float)>& rule) {
  Floats values = download(comm, array);
  const Floats others = download(comm, other);
  for (std::size_t i = 0; i < values.size(); ++i) values[i] = rule(values[i], others[i]);
  tutti::copy(comm, values, array);
}

}  // namespace support
