#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <tutti/parallel/host_gather.hpp>
#include <tutti/parameters/parameter_set.hpp>
#include <tutti/sharding/boxes.hpp>

// Which ranks hold copies of what. A replica is this rank's copy of a parameter, or of one box of a shard.
// A replica group is a communicator and the replicas that all of its ranks hold. A rank has a group along
// each of dp, cp, tp and ep, one for each set of ranks that share a box, and one for each set that shares a
// tie. Every rank visits its groups in that order, and those of one kind by communicator id, so none
// deadlocks.
namespace tutti::detail {

template <Backend B>
struct Replica {
  const ParameterState<B>* parameter;
  const SharedBox<B>* box;            ///< null for the whole parameter
  std::optional<Reduction> gradient;  ///< how the group combines its gradients; empty if it does not

  [[nodiscard]] std::string label() const {
    return text(
        {in_quotes(parameter->name), box ? " at " : "", box ? to_string(box->pair.global_slices) : ""});
  }
};

/// Why the ranks of a group hold the same replicas.
enum class ReplicaKind {
  data,    ///< they differ along dp or cp
  model,   ///< they differ along tp or ep, or share a box
  tie,     ///< the parameters are tied among them
  shards,  ///< they hold shards of the same parameters, and have yet to find the boxes that they share
};

template <Backend B>
struct ReplicaGroup {
  const Communicator<B>* comm;
  ReplicaKind kind;
  std::vector<Replica<B>> replicas{};  ///< in the same order on all ranks
};

/// Finds the replica groups of one ParameterSet, and keeps them until the set changes.
template <Backend B>
class ReplicaPlanner {
 public:
  static ReplicaPlanner& of(ParameterSet<B>& set) {
    if (!set.planner) set.planner = std::make_shared<ReplicaPlanner>();
    return *set.planner;
  }

  /// Collective over each group that has changed, whose ranks then compare their replicas.
  const std::vector<ReplicaGroup<B>>& groups(const ParameterSet<B>& set, const UserCall& call) {
    if (revision_ != set.revision) {
      groups_ = find_groups(set, call);
      revision_ = set.revision;
    }
    return groups_;
  }

  /// The same, but all groups compare their replicas again.
  const std::vector<ReplicaGroup<B>>& rechecked_groups(const ParameterSet<B>& set, const UserCall& call) {
    revision_.reset();
    checked_.clear();
    return groups(set, call);
  }

 private:
  using GroupsById = std::map<std::uint64_t, ReplicaGroup<B>>;

  static std::uint64_t id_of(const Communicator<B>& comm) {
    return state_at(comm, Site::current()).info().id;
  }

  static std::vector<Replica<B>>& replicas_in(GroupsById& groups, const Communicator<B>* comm,
                                              ReplicaKind kind) {
    return groups.try_emplace(id_of(*comm), ReplicaGroup<B>{comm, kind}).first->second.replicas;
  }

  /// Tied parameters go in the order of their keys, since their names differ between ranks.
  static void insert_by_key(std::vector<Replica<B>>& replicas, const ParameterState<B>& tied) {
    const auto is_before = [&](const Replica<B>& other) { return other.parameter->tie->key < tied.tie->key; };
    replicas.insert(std::partition_point(replicas.begin(), replicas.end(), is_before),
                    {&tied, nullptr, tied.tie->gradient});
  }

  std::vector<ReplicaGroup<B>> find_groups(const ParameterSet<B>& set, const UserCall& call) {
    std::vector<ReplicaGroup<B>> found;
    for (const Axis axis : {Axis::dp, Axis::cp, Axis::tp, Axis::ep}) found.push_back(group_along(axis, set));
    for (const ReplicaGroup<B>& group : found) expect_same_replicas(group, call);
    find_shared_boxes(set, call);

    GroupsById boxes;
    GroupsById ties;
    for (const ParameterState<B>& parameter : set.parameters) {
      if (parameter.tie) insert_by_key(replicas_in(ties, parameter.tie_group, ReplicaKind::tie), parameter);
      if (!parameter.shared_boxes) continue;
      for (const SharedBox<B>& box : *parameter.shared_boxes)
        replicas_in(boxes, box.holders, ReplicaKind::model).push_back({&parameter, &box, Reduction::sum});
    }
    for (auto& [id, group] : boxes) found.push_back(std::move(group));
    for (auto& [id, group] : ties) {
      expect_same_replicas(group, call);
      found.push_back(std::move(group));
    }
    std::erase_if(found, [](const ReplicaGroup<B>& group) { return group.comm->size() == 1; });
    return found;
  }

  static ReplicaGroup<B> group_along(Axis axis, const ParameterSet<B>& set) {
    const bool splits_data = axis == Axis::dp || axis == Axis::cp;
    ReplicaGroup<B> group{&set.along(axis), splits_data ? ReplicaKind::data : ReplicaKind::model};
    for (const ParameterState<B>& parameter : set.parameters) {
      if (parameter.is_distinct_along(axis) || parameter.is_sharded_along(axis)) continue;
      std::optional<Reduction> gradient;
      if (splits_data) gradient = Reduction::avg;
      if (axis == Axis::tp && parameter.sequence_parallel) gradient = Reduction::sum;
      group.replicas.push_back({&parameter, nullptr, gradient});
    }
    return group;
  }

  /// Collective over the group, unless it has compared this very list before.
  void expect_same_replicas(const ReplicaGroup<B>& group, const UserCall& call) {
    if (group.comm->size() == 1) return;
    std::string lines;
    for (const auto& [parameter, box, gradient] : group.replicas) {
      append(lines, {in_quotes(group.kind == ReplicaKind::tie ? parameter->tie->key : parameter->name), " ",
                     to_string(parameter->unsharded_shape()), " ", name_of(parameter->dtype)});
      if (parameter->sharding && group.kind != ReplicaKind::shards)
        append(lines, {" in shards of ", to_string(parameter->shape)});
      if (gradient && parameter->has_gradient())
        append(lines, {", with the ", name_of(*gradient), " of a ", name_of(parameter->gradient_dtype),
                       " gradient"});
      lines += '\n';
    }
    const std::uint64_t digest = digest_of(lines, mix(id_of(*group.comm), static_cast<unsigned>(group.kind)));
    if (checked_.contains(digest)) return;
    expect_same_lines(*group.comm, lines, "their parameters", call);
    checked_.insert(digest);
  }

  void find_shared_boxes(const ParameterSet<B>& set, const UserCall& call) {
    GroupsById groups;
    for (const ParameterState<B>& parameter : set.parameters) {
      if (parameter.may_share_boxes && !parameter.shared_boxes)
        replicas_in(groups, parameter.shard_group, ReplicaKind::shards)
            .push_back({&parameter, nullptr, Reduction::sum});
    }
    for (const auto& [id, group] : groups) {
      expect_same_replicas(group, call);
      for (const Replica<B>& replica : group.replicas)
        replica.parameter->shared_boxes = shared_boxes_of(*replica.parameter, call);
    }
  }

  /// Collective over the parameter's shard group, whose ranks compare the digests of their boxes.
  std::vector<SharedBox<B>> shared_boxes_of(const ParameterState<B>& parameter, const UserCall& call) {
    const Sharding& sharding = *parameter.sharding;
    std::uint64_t digests[max_chunks]{};
    for (std::size_t index = 0; index < sharding.slices_pairs.size(); ++index) {
      const Slices box =
          with_explicit_stops(sharding.slices_pairs[index].global_slices, sharding.unsharded_shape);
      if (element_count(extents_of(box, sharding.unsharded_shape)) != 0)
        digests[index] = digest_of(to_string(box)) | 1;
    }
    const auto all = gather_lists(*parameter.shard_group, std::span<const std::uint64_t>{digests}, call);
    std::map<std::uint64_t, std::vector<int>> holders;
    for (std::size_t index = 0; index < all.size(); ++index) {
      std::vector<int>& ranks = holders[all[index]];
      const auto rank = static_cast<int>(index / max_chunks);
      if (ranks.empty() || ranks.back() != rank) ranks.push_back(rank);
    }

    std::vector<SharedBox<B>> boxes;
    for (const auto& [digest, ranks] : holders) {
      if (digest == 0 || ranks.size() == 1) continue;
      if (const Communicator<B>* comm = subgroup(*parameter.shard_group, ranks, call)) {
        const SlicesPair& pair =
            sharding.slices_pairs[std::find(digests, digests + max_chunks, digest) - digests];
        boxes.push_back({comm, pair, scratch_for(parameter, pair.local_slices)});
      }
    }
    return boxes;
  }

  /// Collective over `group` the first time. Null on ranks that are not listed.
  const Communicator<B>* subgroup(const Communicator<B>& group, const std::vector<int>& ranks,
                                  const UserCall& call) {
    if (ranks.size() == to_size(group.size())) return &group;
    const std::uint64_t key = digest_of(list_ranks(ranks), id_of(group));
    auto found = subgroups_.find(key);
    if (found == subgroups_.end()) {
      const Options options{.name = group.name().substr(0, 200) + "/replicas"};
      found = subgroups_.emplace(key, group.new_group(ranks, options, call.site)).first;
    }
    return found->second ? &*found->second : nullptr;
  }

  static Allocation scratch_for(const ParameterState<B>& parameter, const Slices& box) {
    const ShardedInfo info = box_as_shard(box, parameter.shape);
    std::size_t runs = 0;
    for_each_rect(info, info.slices_pairs[0], [&](const CopyRect& rect) { runs += rect.rows; });
    if (runs == 1) return nullptr;
    const std::size_t widest = std::max(parameter.values.element_bytes, parameter.gradient.element_bytes);
    return B::Engine::allocate(element_count(info.local_shape) * widest, parameter.shard_group->device());
  }

  std::map<std::uint64_t, std::optional<Communicator<B>>> subgroups_;
  std::set<std::uint64_t> checked_;  // the digests of the lists that their groups have compared
  std::vector<ReplicaGroup<B>> groups_;
  std::optional<std::uint64_t> revision_;  // of the set that `groups_` describes
};

}  // namespace tutti::detail
