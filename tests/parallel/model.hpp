#pragma once

#include <cmath>
#include <cstddef>
#include <deque>
#include <initializer_list>
#include <span>
#include <string>
#include <vector>

#include "support/suite.hpp"

namespace support {

/// Float parameters in which every value, and every gradient, starts as 2 to the power of the world rank.
struct MarkedModel {
  using Floats = std::vector<float>;

  MarkedModel(const Comm& comm, const tutti::Mesh& mesh) : world{comm}, ctx{comm, mesh} {}

  void add(const std::string& name, const tutti::Shape& shape) {
    const Floats start(element_count(shape), std::ldexp(1.0F, world.rank()));
    auto& values = memory.emplace_back(upload(world, start));
    parameters.add(name, view(values, shape), memory.emplace_back(upload(world, start)));
  }

  /// Starts again with no parameters.
  void clear() { parameters = tutti::Parameters<Backend>{ctx}; }

  static std::span<float> floats(std::span<std::byte> bytes) {
    return {reinterpret_cast<float*>(bytes.data()), bytes.size() / sizeof(float)};
  }
  [[nodiscard]] Floats values(const char* name) const {
    return download(world, floats(parameters.at(name).bytes));
  }
  [[nodiscard]] Floats gradient(const char* name) const {
    return download(world, floats(parameters.at(name).gradient_bytes));
  }
  void set(const char* name, const Floats& values) const {
    copy(world, values, floats(parameters.at(name).bytes));
  }
  void set_gradient(const char* name, const Floats& values) const {
    copy(world, values, floats(parameters.at(name).gradient_bytes));
  }

  /// What a save would be refused with. Unlike a MismatchError, it leaves the world usable.
  [[nodiscard]] std::string error() const {
    return replica_error(parameters,
                         {tutti::detail::origin_named<"check_in_sync">(), tutti::Site::current()});
  }

  /// The sum of the starting values of these world ranks.
  static float total(std::initializer_list<int> ranks) {
    int sum = 0;
    for (const int rank : ranks) sum += 1 << rank;
    return static_cast<float>(sum);
  }

  const Comm& world;
  tutti::ParallelContext<Backend> ctx;
  std::deque<Array<float>> memory;
  tutti::Parameters<Backend> parameters{ctx};
};

}  // namespace support
