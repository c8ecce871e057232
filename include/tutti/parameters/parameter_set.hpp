#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string_view>
#include <vector>

#include <tutti/comm/communicator.hpp>
#include <tutti/parameters/parameter.hpp>

namespace tutti::detail {

/// A box of a shard that other ranks of its group hold too, like a replicated key/value head.
template <Backend B>
struct SharedBox {
  const Communicator<B>* holders;
  SlicesPair pair;
  Allocation scratch;  ///< room for a contiguous copy; null if the box is contiguous already
};

/// A parameter with the communicators that its marks name.
template <Backend B>
struct ParameterState : ParameterInfo {
  const Communicator<B>* shard_group = nullptr;
  const Communicator<B>* tie_group = nullptr;
  /// Found by the first collective call that needs them.
  mutable std::optional<std::vector<SharedBox<B>>> shared_boxes{};
};

struct ByName {
  using is_transparent = void;
  bool operator()(const Parameter& left, const Parameter& right) const { return left.name < right.name; }
  bool operator()(const Parameter& left, std::string_view right) const { return left.name < right; }
  bool operator()(std::string_view left, const Parameter& right) const { return left < right.name; }
};

template <Backend B>
class ReplicaPlanner;

/// The contents of a Parameters.
template <Backend B>
struct ParameterSet {
  const Communicator<B>* world;
  typename B::Stream stream;
  const Communicator<B>* axes[axis_count];
  /// Made by the first call that needs it. Unlike a unique_ptr, a shared_ptr can destroy an incomplete type.
  std::shared_ptr<ReplicaPlanner<B>> planner{};
  std::set<ParameterState<B>, ByName> parameters{};
  /// Counts the changes to `parameters`.
  std::uint64_t revision = 0;

  [[nodiscard]] const Communicator<B>& along(Axis axis) const { return *axes[axis_index(axis)]; }

  [[nodiscard]] const ParameterState<B>& at(std::string_view name, const char* call, const Site& site) const {
    const auto found = parameters.find(name);
    if (found == parameters.end())
      refuse(name, call, site, {"it is not among the ", parameters.size(), " added"});
    return *found;
  }

  [[noreturn]] void refuse(std::string_view name, const char* call, const Site& site,
                           TextParts reason) const {
    state_at(*world, site).info().refuse(call, site, {"parameter ", in_quotes(name), ": ", text(reason)});
  }
};

}  // namespace tutti::detail
