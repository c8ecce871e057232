#pragma once

#include <concepts>
#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include <tutti/checkpoint/staging.hpp>
#include <tutti/parallel/host_gather.hpp>
#include <tutti/parameters/parameters.hpp>

namespace tutti::detail {

/// All that a save or a resume needs of a ParameterSet, without the type of its back end.
struct SetAccess {
  UserCall call;
  CommInfo world;
  Mesh mesh;
  const CommInfo* axes[axis_count]{};
  std::vector<const ParameterInfo*> parameters{};
  const Shares* shares = nullptr;
  /// Collective over the world. Every rank's text, in rank order.
  std::function<std::vector<std::string>(std::string)> all_gather{};
  /// Collective over the world. Why the layout does not add up, or which copies differ; empty if all is well.
  std::function<std::string()> replica_error{};
  /// Whether the world has failed, and whether it has been destroyed. Only these may be called after that.
  std::function<bool()> has_failed{}, has_ended{};
  Failure of_last_save{};  ///< in the background, if nothing has reported it
  BackendCopy backend_copy{};

  [[nodiscard]] std::size_t rank() const { return to_size(world.rank); }
  [[nodiscard]] const CommInfo& along(Axis axis) const { return *axes[axis_index(axis)]; }
};

/// Waits for the set's stream, for its last save, and for the unwaited calls that write a parameter or its
/// state.
template <Backend B>
SetAccess access_to(const Parameters<B>& parameters, const UserCall& call) {
  const ParameterSet<B>& set = set_of(parameters);
  CommState<B>& world = state_at(*set.world, call.site);
  SetAccess access{call, world.info(), set.mesh};
  for (const Axis axis : all_axes)
    access.axes[axis_index(axis)] = &state_at(set.along(axis), call.site).info();
  for (const ParameterInfo& parameter : set.parameters) {
    world.await_unwaited({.read = parameter.values.region}, call.name(), call.site);
    access.parameters.push_back(&parameter);
  }
  if (access.shares = set.shares.lock().get(); access.shares != nullptr) {
    access.shares->expect_current(world.info(), call.name(), call.site);
    access.shares->expect_step_ended(world.info(), call);
    access.shares->refresh_masters(call);
    for (const Shares::State& state : access.shares->states)
      world.await_unwaited(
          {.written = {reinterpret_cast<std::byte*>(state.data), access.shares->size * sizeof(float)}},
          call.name(), call.site);
  }
  access.replica_error = [&parameters, call] { return replica_error(parameters, call); };
  access.all_gather = [&comm = *set.world, call](std::string own) {
    return gather_texts(comm, std::move(own), call);
  };
  access.has_failed = [weak = world.weak_from_this()] {
    const std::shared_ptr<CommState<B>> comm = weak.lock();
    if (comm) comm->look_for_failure();
    return comm && comm->has_failed();
  };
  access.has_ended = [weak = world.weak_from_this()] { return weak.expired(); };
  if (set.finish_save) access.of_last_save = set.finish_save();
  access.backend_copy = backend_copy_on(set.world->on(set.stream), B::memory, call.name(), call.site);
  return access;
}

/// Collective. Calls `action` with the access to a set.
template <Backend B, std::invocable<const SetAccess&> Action>
auto with_access_to(const Parameters<B>& parameters, const UserCall& call, Action action) {
  return state_at(*set_of(parameters).world, call.site).collective_step(call.name(), call.site, [&] {
    return action(access_to(parameters, call));
  });
}

}  // namespace tutti::detail
