#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <tutti/core/serialization.hpp>
#include <tutti/parameters/replicas.hpp>
#include <tutti/sharding/overlap.hpp>

namespace tutti::detail {

/// Whether a parameter's shard group has only a part of an axis, so that the rest holds copies of its shards.
template <Backend B>
bool is_partly_sharded_along(Axis axis, const ParameterState<B>& parameter, const Mesh& mesh) {
  return parameter.is_sharded_along(axis) && !parameter.is_distinct_along(axis) &&
         parameter.shard_members->along(axis) < extent_of(mesh, axis);
}

/// Fills in the ShardPeers of parameters, and owns the communicators that those name. Each call is collective
/// over a group, and returns the same error on all of its ranks, or an empty one.
template <Backend B>
class ShardExchange {
 public:
  /// For the group along an axis, and the parameters that are partly sharded along it. Ranks hold the same
  /// shard if they have the same number in their shard groups.
  std::string find_axis_subgroups(const ReplicaGroup<B>& group, const UserCall& call) {
    const Axis axis = axis_of(group.kind);
    const auto line_of = [axis](const Replica<B>& replica) {
      return text({describe_tensor(replica.parameter->name, *replica.parameter), ", sharded among ",
                   replica.parameter->shard_members->along(axis), " of these ranks"});
    };
    if (std::string error = compare_lines(group, digest_of_lines(group, line_of), line_of, call);
        !error.empty())
      return error;
    std::vector<int> own;
    for (const Replica<B>& replica : group.replicas) own.push_back(replica.parameter->shard_group->rank());
    const std::vector<int> all = gather_lists(*group.comm, std::span<const int>{own}, call);

    for (std::size_t index = 0; index < own.size(); ++index) {
      const ParameterState<B>& parameter = *group.replicas[index].parameter;
      std::map<int, int> first_with_shard;
      std::vector<int> first_copies;
      for (int rank = 0; rank < group.comm->size(); ++rank)
        first_copies.push_back(
            first_with_shard.try_emplace(all[to_size(rank) * own.size() + index], rank).first->second);
      if (first_with_shard.size() != to_size(parameter.shard_members->along(axis))) {
        return parameter_error(parameter, {"its shard groups along ", name_of(axis),
                                           " hold different shards there, so those have no copies"});
      }
      parameter.peers.subgroups[axis_index(axis)] =
          &axis_subgroup(*group.comm, std::move(first_copies), call);
    }
    return {};
  }

  /// For a shard group. Its ranks tell each other their boxes, which must make up each tensor.
  std::string find_shared_boxes(const ReplicaGroup<B>& group, const UserCall& call) {
    const auto line_of = [](const Replica<B>& replica) {
      return describe_tensor(replica.parameter->name, *replica.parameter) + ", sharded among these ranks";
    };
    std::vector<std::string> encoded(1);
    for (const Replica<B>& replica : group.replicas) put_boxes(encoded[0], *replica.parameter->sharding);
    if (group.comm->size() > 1) {
      if (std::string error = compare_lines(group, digest_of_lines(group, line_of), line_of, call);
          !error.empty())
        return error;
      encoded = gather_texts(*group.comm, std::move(encoded[0]), call);
    }
    std::vector<ByteReader> readers(encoded.begin(), encoded.end());
    for (const Replica<B>& replica : group.replicas) {
      if (const std::string reason = share_boxes(*replica.parameter, readers, call); !reason.empty())
        return parameter_error(*replica.parameter, {reason});
    }
    return {};
  }

 private:
  static void put_boxes(std::string& out, const ShardedInfo& info) {
    put(out, static_cast<std::uint8_t>(info.slices_pairs.size()));
    for (const SlicesPair& pair : info.slices_pairs) {
      for (const Slice& slice : with_explicit_stops(pair.global_slices, info.unsharded_shape))
        put(out, slice);
    }
  }

  /// Takes one parameter's boxes from each rank's reader.
  std::string share_boxes(const ParameterState<B>& parameter, std::span<ByteReader> readers,
                          const UserCall& call) {
    const Shape& whole = parameter.unsharded_shape();
    std::vector<Slices> boxes;
    std::vector<int> owners;
    for (int rank = 0; ByteReader & reader : readers) {
      for (int left = reader.take<std::uint8_t>(); left > 0; --left) {
        Slices& box = boxes.emplace_back();
        while (box.size() < whole.size()) box.push_back(reader.take<Slice>());
        owners.push_back(rank);
      }
      ++rank;
    }
    const std::vector<Cell> cells = cells_of(boxes);
    if (std::string error = gap_error(cells, whole); !error.empty()) return error;

    ShardPeers<B>& peers = parameter.peers;
    std::vector<SharedBox<B>> shared;
    peers.shards_overlap = false;
    for (const Cell& cell : cells) {
      if (cell.inside.size() == 1) continue;
      std::vector<int> ranks;
      for (const std::size_t index : cell.inside) ranks.push_back(owners[index]);
      if (const auto twice = std::adjacent_find(ranks.begin(), ranks.end()); twice != ranks.end())
        return text({"rank ", *twice, " of its group holds the slices ", to_string(cell.box), " twice"});
      peers.shards_overlap = true;
      if (const Communicator<B>* holders = box_holders(*parameter.shard_group, ranks, call))
        shared.push_back(shared_box(parameter, cell.box, holders, shared.size()));
    }
    peers.shared_boxes = std::move(shared);
    peers.is_known = true;
    return {};
  }

  /// Scratch memory is kept while the box at `index` stays the same, since a captured graph may use it.
  static SharedBox<B> shared_box(const ParameterState<B>& parameter, const Slices& box,
                                 const Communicator<B>* holders, std::size_t index) {
    SlicesPair pair;
    for (const SlicesPair& own : parameter.sharding->slices_pairs)
      pair = overlap_of(own, {box, box}, parameter.unsharded_shape()).value_or(pair);
    const std::vector<SharedBox<B>>& before = parameter.peers.shared_boxes;
    if (index < before.size() && before[index].pair == pair) return {holders, pair, before[index].scratch};

    const ShardedInfo info = box_as_shard(pair.local_slices, parameter.shape);
    std::size_t runs = 0;
    for_each_rect(info, info.slices_pairs[0], [&](const CopyRect& rect) { runs += rect.rows; });
    if (runs == 1) return {holders, pair, nullptr};
    const std::size_t widest = std::max(parameter.values.element_bytes, parameter.gradient.element_bytes);
    return {holders, pair, B::Engine::allocate(element_count(info.local_shape) * widest, holders->device())};
  }

  static Options options_for_part_of(const Communicator<B>& group) {
    return {.name = group.name().substr(0, 200) + "/replicas"};
  }

  /// Collective over `group` the first time. Null on ranks that are not listed.
  const Communicator<B>* box_holders(const Communicator<B>& group, const std::vector<int>& ranks,
                                     const UserCall& call) {
    if (ranks.size() == to_size(group.size())) return &group;
    const std::uint64_t key = digest_of(list_ranks(ranks), id_of(group));
    auto found = box_holders_.find(key);
    if (found == box_holders_.end())
      found = box_holders_.emplace(key, group.new_group(ranks, options_for_part_of(group), call.site)).first;
    return found->second ? &*found->second : nullptr;
  }

  /// Collective over `group` the first time.
  const AxisSubgroup<B>& axis_subgroup(const Communicator<B>& group, std::vector<int> first_copies,
                                       const UserCall& call) {
    const std::uint64_t key = digest_of(list_ranks(first_copies), id_of(group));
    auto found = axis_subgroups_.find(key);
    if (found == axis_subgroups_.end()) {
      auto holders =
          group.split(first_copies[to_size(group.rank())], 0, options_for_part_of(group), call.site);
      found =
          axis_subgroups_.emplace(key, AxisSubgroup<B>{std::move(holders), std::move(first_copies)}).first;
    }
    return found->second;
  }

  std::map<std::uint64_t, std::optional<Communicator<B>>> box_holders_;
  std::map<std::uint64_t, AxisSubgroup<B>> axis_subgroups_;
};

}  // namespace tutti::detail
