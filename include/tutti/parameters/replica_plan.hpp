#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <tutti/parameters/segments.hpp>
#include <tutti/parameters/shard_exchange.hpp>

namespace tutti::detail {

/// One rank's replica groups, as its marks and its ShardPeers give them. Making it is local.
template <Backend B>
class ReplicaPlan {
 public:
  /// A gradient that is multiplied before it is combined, under some GradientOptions.
  struct ScaledGradient {
    Replica<B> replica;
    Scaling scaling;
  };

  explicit ReplicaPlan(const ParameterSet<B>& set) {
    // A rank compares its list along an axis even if that is empty, for the others' may not be.
    for (const auto& [kind, axis] : replica_axes) {
      const Communicator<B>& comm = set.along(axis);
      if (comm.size() > 1) groups_.try_emplace({kind, id_of(comm)}, ReplicaGroup<B>{&comm, kind});
    }
    for (const ParameterState<B>& parameter : set.parameters) add(set, parameter);
    // The ranks of a tie have the same keys, but not the same names.
    for (auto& [key, group] : groups_) {
      if (group.kind != ReplicaKind::tie) continue;
      std::sort(group.replicas.begin(), group.replicas.end(), [](const auto& left, const auto& right) {
        return left.parameter->tie->key < right.parameter->tie->key;
      });
    }
  }
  ReplicaPlan(const ReplicaPlan&) = delete;
  ReplicaPlan& operator=(const ReplicaPlan&) = delete;

  [[nodiscard]] const ReplicaGroups<B>& groups() const { return groups_; }
  [[nodiscard]] const ReplicaGroups<B>& shard_groups() const { return shard_groups_; }
  [[nodiscard]] std::vector<ScaledGradient>& scaled_gradients() { return scaled_; }
  /// About the first parameter whose placement does not add up; empty if all do.
  [[nodiscard]] const std::string& error() const { return error_; }

  /// The segments of all parameters, in name order. `set` is the one that it was made from.
  const std::vector<Segment<B>>& segments(const ParameterSet<B>& set) {
    if (segments_) return *segments_;
    std::vector<Segment<B>> all;
    for (const ParameterState<B>& parameter : set.parameters)
      add_segments(all, parameter, placement_of(set, parameter));
    return segments_.emplace(std::move(all));
  }

  /// All that the ranks of a group must agree on about a replica.
  [[nodiscard]] std::string line_of(const Replica<B>& replica, ReplicaKind kind) {
    const ParameterState<B>& parameter = *replica.parameter;
    std::string line =
        describe_tensor(kind == ReplicaKind::tie ? parameter.tie->key : parameter.name, parameter);
    if (kind != ReplicaKind::shards && parameter.sharding) line += describe_slices(*parameter.sharding);
    if (replica.gradient && parameter.has_gradient()) {
      append(line, {", with the ", name_of(*replica.gradient), " of a ", name_of(parameter.gradient_dtype),
                    " gradient"});
    }
    if (kind == ReplicaKind::tie) return line + replica.placement->for_tie();
    if (is_tied(parameter)) append(line, {", with the key ", in_quotes(parameter.tie->key)});
    return line + (kind == ReplicaKind::shards ? replica.placement->for_shards()
                                               : replica.placement->for_replicas());
  }

 private:
  static bool is_tied(const ParameterState<B>& parameter) {
    return parameter.tie && parameter.tie_group->size() > 1;
  }

  /// The ranks along `axis` that hold this rank's shard; null if no other does.
  static const Communicator<B>* holders_along(Axis axis, const ParameterSet<B>& set,
                                              const ParameterState<B>& parameter) {
    if (is_partly_sharded_along(axis, parameter, set.mesh))
      return &parameter.peers.subgroups[axis_index(axis)]->holders;
    return parameter.is_sharded_along(axis) || parameter.is_distinct_along(axis) ? nullptr : &set.along(axis);
  }

  static std::optional<Reduction> gradient_along(Axis axis, const ParameterState<B>& parameter,
                                                 const Communicator<B>& holders) {
    if (axis == Axis::tp) return parameter.sequence_parallel ? std::optional{Reduction::sum} : std::nullopt;
    const bool is_equal = axis == Axis::ep && parameter.tie_group == &holders && !parameter.tie->gradient;
    return is_equal ? std::nullopt : std::optional{Reduction::avg};
  }

  void add(const ParameterSet<B>& set, const ParameterState<B>& parameter) {
    const Placement* placement = &placement_of(set, parameter);
    if (error_.empty() && !placement->error().empty())
      error_ = parameter_error(parameter, {placement->error()});
    for (const auto& [kind, axis] : replica_axes) {
      if (const Communicator<B>* holders = holders_along(axis, set, parameter)) {
        add_replica(groups_, kind, *holders,
                    {&parameter, nullptr, gradient_along(axis, parameter, *holders), placement});
      }
    }
    for (const SharedBox<B>& box : parameter.peers.shared_boxes)
      add_replica(groups_, ReplicaKind::box, *box.holders, {&parameter, &box, Reduction::sum, placement});
    if (parameter.tie) {
      add_replica(groups_, ReplicaKind::tie, *parameter.tie_group,
                  {&parameter, nullptr, parameter.tie->gradient, placement});
    }
    if (parameter.sharding) {
      const auto gradient = parameter.peers.shards_overlap ? std::optional{Reduction::sum} : std::nullopt;
      add_replica(shard_groups_, ReplicaKind::shards, *parameter.shard_group,
                  {&parameter, nullptr, gradient, placement});
    }
    // No options give a smaller scale than these, and none a scale above 1.
    if (parameter.has_gradient() && placement->gradient_scale(true, true) != 1)
      scaled_.push_back(
          {{&parameter, nullptr, Reduction::sum, placement}, {1, parameter.gradient.scaled_kernel}});
  }

  /// Parameters with the same marks share one.
  const Placement& placement_of(const ParameterSet<B>& set, const ParameterState<B>& parameter) {
    std::string key;
    for (const auto& [kind, axis] : replica_axes)
      put(key, reinterpret_cast<std::uintptr_t>(holders_along(axis, set, parameter)));
    put(key, reinterpret_cast<std::uintptr_t>(parameter.shard_members));
    put(key, reinterpret_cast<std::uintptr_t>(parameter.tie_members));
    put(key, parameter.tie && parameter.tie->gradient ? static_cast<int>(*parameter.tie->gradient) : -1);
    put(key, parameter.peers.shards_overlap);
    put(key, parameter.sequence_parallel);
    if (const auto known = placements_.find(key); known != placements_.end()) return known->second;

    PlacementMarks marks{.mesh = set.mesh,
                         .rank = set.world->rank(),
                         .shards_overlap = parameter.peers.shards_overlap,
                         .sequence_parallel = parameter.sequence_parallel};
    for (const Axis axis : all_axes) {
      std::vector<int>& first = marks.first_copies[axis_index(axis)];
      const bool has_copies = axis != Axis::pp && holders_along(axis, set, parameter) != nullptr;
      for (int coordinate = 0; coordinate < extent_of(set.mesh, axis); ++coordinate)
        first.push_back(has_copies ? 0 : coordinate);
      if (has_copies && parameter.is_sharded_along(axis))
        first = parameter.peers.subgroups[axis_index(axis)]->first_copies;
    }
    if (parameter.sharding) marks.shard_ranks = parameter.shard_members->ranks();
    if (is_tied(parameter)) {
      marks.tie_ranks = parameter.tie_members->ranks();
      marks.tie_gradient = parameter.tie->gradient;
    }
    return placements_.try_emplace(key, std::move(marks)).first->second;
  }

  /// Empty for a shard that is the whole tensor.
  const std::string& describe_slices(const Sharding& sharding) {
    const auto [entry, is_new] = slices_.try_emplace(&sharding);
    if (!is_new) return entry->second;
    const std::vector<SlicesPair> pairs = canonical_pairs(sharding);
    if (sharding.local_shape != sharding.unsharded_shape ||
        pairs != canonical_pairs(whole_as_shard(sharding.local_shape)))
      entry->second =
          text({" in shards of ", to_string(sharding.local_shape), " at ", to_string(SlicesPairs{pairs})});
    return entry->second;
  }

  ReplicaGroups<B> groups_;
  ReplicaGroups<B> shard_groups_;
  std::vector<ScaledGradient> scaled_;
  std::optional<std::vector<Segment<B>>> segments_;
  std::string error_;
  std::map<std::string, Placement> placements_;
  std::map<const Sharding*, std::string> slices_;
};

}  // namespace tutti::detail
