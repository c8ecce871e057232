#pragma once

#include <cstddef>
#include <filesystem>
#include <functional>
#include <string>
#include <utility>
#include <vector>

#include <tutti/checkpoint/staging.hpp>
#include <tutti/parallel/host_gather.hpp>
#include <tutti/parameters/parameters.hpp>

namespace tutti::detail {

/// All that a save needs of a ParameterSet, without the type of its back end.
struct SaveInput {
  UserCall call;
  const CommInfo& world;
  const CommInfo* axes[axis_count]{};
  std::vector<const ParameterInfo*> parameters{};
  /// Collective over the world. Every rank's text, in rank order.
  std::function<std::vector<std::string>(std::string)> all_gather{};
  /// Collective over the world. Why the layout does not add up, or which copies differ; empty if all is well.
  std::function<std::string()> replica_error{};
  BackendCopy backend_copy{};

  [[nodiscard]] std::size_t rank() const { return to_size(world.rank); }
  [[nodiscard]] const CommInfo& along(Axis axis) const { return *axes[axis_index(axis)]; }
};

/// Waits for the set's stream, and for the unwaited calls that write a parameter.
template <Backend B>
SaveInput save_input_of(const Parameters<B>& parameters, const UserCall& call) {
  const ParameterSet<B>& set = set_of(parameters);
  const CommState<B>& world = state_at(*set.world, call.site);
  SaveInput input{call, world.info()};
  for (const Axis axis : all_axes)
    input.axes[axis_index(axis)] = &state_at(set.along(axis), call.site).info();
  for (const ParameterInfo& parameter : set.parameters) {
    world.await_unwaited({.read = parameter.values.region}, call.name(), call.site);
    input.parameters.push_back(&parameter);
  }
  input.replica_error = [&parameters, call] { return replica_error(parameters, call); };
  input.all_gather = [&set, call](std::string own) { return gather_texts(*set.world, std::move(own), call); };
  input.backend_copy = backend_copy_on(set.world->on(set.stream), B::memory, call.name(), call.site);
  return input;
}

/// Collective. Runs one of the two saves.
template <Backend B>
void run_save(void (&save)(const SaveInput&, const std::filesystem::path&), const Parameters<B>& parameters,
              const std::filesystem::path& path, const UserCall& call) {
  state_at(*set_of(parameters).world, call.site).collective_step(call.name(), call.site, [&] {
    save(save_input_of(parameters, call), path);
  });
}

}  // namespace tutti::detail
