#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include <tutti/checkpoint/staging.hpp>
#include <tutti/parallel/host_gather.hpp>
#include <tutti/parameters/parameter_set.hpp>

namespace tutti::detail {

/// All that a save needs of a ParameterSet, without the type of its back end.
struct SaveInput {
  UserCall call;
  const CommInfo& world;
  const CommInfo* axes[axis_count]{};
  std::vector<const ParameterInfo*> parameters{};
  /// Collective over the world. Every rank's text, in rank order.
  std::function<std::vector<std::string>(std::string)> all_gather{};
  BackendCopy backend_copy{};

  [[nodiscard]] std::size_t rank() const { return to_size(world.rank); }
  [[nodiscard]] const CommInfo& along(Axis axis) const { return *axes[axis_index(axis)]; }
};

/// Waits for the set's stream.
template <Backend B>
SaveInput save_input_of(const ParameterSet<B>& set, const UserCall& call) {
  SaveInput input{call, state_at(*set.world, call.site).info()};
  for (const Axis axis : all_axes)
    input.axes[axis_index(axis)] = &state_at(set.along(axis), call.site).info();
  for (const ParameterInfo& parameter : set.parameters) input.parameters.push_back(&parameter);
  input.all_gather = [&set, call](std::string own) { return gather_texts(*set.world, std::move(own), call); };
  input.backend_copy = backend_copy_on(set.world->on(set.stream), B::memory, call.name(), call.site);
  return input;
}

}  // namespace tutti::detail
