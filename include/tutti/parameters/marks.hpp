#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/parameters/parameter_set.hpp>
#include <tutti/sharding/boxes.hpp>

namespace tutti::detail {

template <Backend B>
ParameterState<B> unmarked(std::string_view name, const Shape& shape, const UntypedBuffer& values,
                           const UntypedBuffer& gradient) {
  return {{{.name = std::string{name},
            .shape = shape,
            .dtype = values.dtype,
            .bytes = {values.region.data, values.region.bytes},
            .gradient_dtype = gradient.dtype,
            .gradient_bytes = {gradient.region.data, gradient.region.bytes}},
           values,
           gradient}};
}

/// One `mark_` call. It edits copies of the parameters that it selects, and the set changes only in `commit`.
template <Backend B>
class MarkTransaction {
 public:
  MarkTransaction(ParameterSet<B>& set, const char* call, const Site& site)
      : set_{set}, call_{call}, site_{site} {}

  ParameterState<B>& select(std::string_view name) {
    return selected_.emplace_back(set_.at(name, call_, site_));
  }

  /// Selects the parameter named `module`, and all whose names continue it after a dot.
  std::vector<ParameterState<B>>& select_module(std::string_view module) {
    if (const auto exact = set_.parameters.find(module); exact != set_.parameters.end())
      selected_.push_back(*exact);
    const std::string prefix = module.empty() ? "" : text({module, "."});
    for (auto next = set_.parameters.lower_bound(prefix);
         next != set_.parameters.end() && next->name.starts_with(prefix); ++next)
      selected_.push_back(*next);
    if (selected_.empty()) refuse(module, {"no parameter or module has this name"});
    return selected_;
  }

  /// Without `whole`, the shape of the whole tensor follows from that of the shard.
  void shard(ParameterState<B>& parameter, const Communicator<B>& group, const SplitConfig& config,
             const Shape* whole = nullptr) const {
    ShardedInfo info;
    try {
      info = whole != nullptr ? shard_of(config, *whole, group.rank(), group.size(), site_)
                              : sharded_info(config, parameter.shape, group.rank(), group.size(), site_);
    } catch (const ArgumentError& error) {
      const std::string_view reason = reason_of(error);
      const bool needs_whole = whole == nullptr && config.contiguous_chunks.empty() &&
                               (config.replicate || config.remainder != Remainder::refuse);
      refuse(parameter.name,
             {needs_whole ? "a padded, uneven or replicated split needs mark_sharded with the unsharded shape"
                          : reason.substr(0, reason.find('\n'))});
    }
    shard(parameter, group, info);
  }

  void shard(ParameterState<B>& parameter, const Communicator<B>& group, const ShardedInfo& info) const {
    const Shape& shape = parameter.shape;
    if (parameter.sharding) refuse(parameter.name, {"it is sharded already; mark_replicated takes that off"});
    if (shape.size() > 1 ? shape != info.local_shape
                         : element_count(shape) != element_count(info.local_shape, site_)) {
      refuse(parameter.name,
             {"it is ", to_string(shape), ", but the shard of ", to_string(info.unsharded_shape), " on rank ",
              group.rank(), " of ", group.size(), " is ", to_string(info.local_shape)});
    }
    element_count(info.unsharded_shape, site_);
    if (const std::string reason = slices_error(info); !reason.empty()) refuse(parameter.name, {reason});
    parameter.shard_members = &members_of(group, parameter.name);
    parameter.shape = info.local_shape;
    parameter.sharding = stored_once(info, group);
    parameter.shard_group = &group;
    for (const Axis axis : all_axes)
      parameter.sharded_along[axis_index(axis)] = parameter.shard_members->along(axis) > 1;
  }

  /// Where the ranks of `group` are in the mesh.
  const MeshMembers& members_of(const Communicator<B>& group, std::string_view name) const {
    const CommInfo& info = state_at(group, site_).info();
    if (const auto known = set_.members.find(info.id); known != set_.members.end()) return known->second;
    std::map<int, int> in_mesh;
    for (int rank = 0; const int world_rank : set_.world->global_ranks()) in_mesh[world_rank] = rank++;
    std::vector<int> ranks;
    for (const int world_rank : info.world_ranks) {
      const auto found = in_mesh.find(world_rank);
      if (found == in_mesh.end())
        refuse(name, {info.label(), " has world rank ", world_rank, ", which is outside the context's mesh"});
      ranks.push_back(found->second);
    }
    return set_.members.try_emplace(info.id, set_.mesh, set_.world->rank(), std::move(ranks)).first->second;
  }

  void commit() {
    for (const ParameterState<B>& parameter : selected_) expect_compatible_marks(parameter);
    set_.note_change(selected_.front().name);
    for (ParameterState<B>& parameter : selected_) {
      // The name, which orders the set, stays as it is.
      auto& stored = const_cast<ParameterState<B>&>(*set_.parameters.find(parameter.name));
      if (stored.tie) set_.names_by_tie_key.erase(stored.tie->key);
      if (parameter.tie) set_.names_by_tie_key[parameter.tie->key] = parameter.name;
      stored = std::move(parameter);
    }
  }

  [[noreturn]] void refuse(std::string_view name, TextParts reason) const {
    set_.refuse(name, call_, site_, reason);
  }

 private:
  OptionalSharding stored_once(const ShardedInfo& info, const Communicator<B>& group) const {
    auto& stored = set_.shardings[text({state_at(group, site_).info().id, to_string(info.local_shape),
                                        to_string(info.unsharded_shape), to_string(info.slices_pairs)})];
    if (!stored) stored = OptionalSharding{std::make_shared<Sharding>(Sharding{info, group.global_ranks()})};
    return stored;
  }

  void expect_compatible_marks(const ParameterState<B>& parameter) const {
    if (parameter.sharding && parameter.tie && parameter.shard_members->shares_a_peer(*parameter.tie_members))
      refuse(parameter.name, {"it would be tied to a rank that holds another shard of it"});
    if (!parameter.sequence_parallel) return;
    if (parameter.is_sharded_along(Axis::tp) || parameter.is_distinct_along(Axis::tp))
      refuse(parameter.name, {"it would differ along tp, but a sequence-parallel parameter is equal there"});
    if (parameter.tie && parameter.tie->gradient && parameter.tie_members->along(Axis::tp) > 1)
      refuse(parameter.name,
             {"its gradient would be reduced along tp twice: as tied and as sequence-parallel"});
  }

  ParameterSet<B>& set_;
  const char* call_;
  Site site_;
  std::vector<ParameterState<B>> selected_;
};

}  // namespace tutti::detail
