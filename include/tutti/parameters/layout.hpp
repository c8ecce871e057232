#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <tutti/parameters/replica_plan.hpp>

// The proof of a set's layout: that every element's copies are all connected by replica groups, and that the
// groups combine each copy's gradient exactly once. No rank sees the whole model. Instead:
//
// 1. The world checks that each group that a mark names is named by all of its ranks, so none waits in vain.
// 2. Each shard group exchanges its boxes, which must cover the tensor, and finds those that overlap.
//    Where it has only a part of an axis, that axis finds the ranks with the same shard.
// 3. Each rank works out a parameter's Placement, and checks it.
// 4. Each group compares names, shapes, slices and placements, so that one rank's check holds for all.
//
// At a set's first use, and in the calls that block the host anyway, the world agrees on the outcome after
// each step. A later change may be one stage's alone, so `reduce_gradients` then skips step 1 and the groups
// whose lists are as they were, and a rank that finds an error fails the world to tell the others.
namespace tutti::detail {

/// Proves the layout of one ParameterSet, and keeps its plan until the set changes.
template <Backend B>
class Layout {
 public:
  static Layout& of(const ParameterSet<B>& set) {
    if (!set.layout) set.layout = std::make_shared<Layout>();
    return *set.layout;
  }

  /// Collective over the world. Why the layout does not add up, the same on all ranks; empty if it does.
  std::string prove_on_all_ranks(const ParameterSet<B>& set, const UserCall& call) {
    revision_.reset();
    compared_.clear();
    for (const ParameterState<B>& parameter : set.parameters) parameter.peers.is_known = false;
    const ReplicaGroups<B> marked = marked_groups(set);
    std::string error = find_unmarked_rank(set, marked, call);
    if (error.empty()) error = first_text(*set.world, exchange_shards(marked, call), call);
    if (error.empty()) error = first_text(*set.world, plan_and_compare(set, call), call);
    if (!error.empty()) return error;
    find_own_group(set, call);
    revision_ = set.revision;
    return {};
  }

  /// The same as a MismatchError.
  void expect_proved_on_all_ranks(const ParameterSet<B>& set, const UserCall& call) {
    if (const std::string error = prove_on_all_ranks(set, call); !error.empty())
      state_at(*set.world, call.site).fail_for_mismatch(call.name(), call.site, {error});
  }

  /// Proves what has changed since the last proof, with the groups that it has changed.
  void expect_proved(const ParameterSet<B>& set, const UserCall& call) {
    if (!revision_) return expect_proved_on_all_ranks(set, call);
    if (*revision_ == set.revision) return;
    // If only this rank has changed, the others have gone on to another call, or make none on the group.
    const auto blame_change = [&](ErrorKind kind, const Error& cause) {
      const std::string message =
          text({"rank ", set.world->rank(), " has changed parameter ", in_quotes(set.last_changed),
                " since the last call, which all ranks that hold it must do: ", reason_of(cause)});
      fail_all_groups(set, {kind, message}, call);
      raise(kind, {message});
    };
    std::string error;
    try {
      error = exchange_shards(marked_groups(set), call);
      if (error.empty()) error = plan_and_compare(set, call);
    } catch (const MismatchError& cause) {
      blame_change(ErrorKind::mismatch, cause);
    } catch (const TimeoutError& cause) {
      blame_change(ErrorKind::timeout, cause);
    }
    if (!error.empty()) refuse_alone(set, error, call);
    revision_ = set.revision;
  }

  /// Throws a MismatchError that not all ranks know of, and so fails the world and its groups.
  static void refuse_alone(const ParameterSet<B>& set, const std::string& error, const UserCall& call) {
    fail_all_groups(set, {ErrorKind::mismatch, error}, call);
    state_at(*set.world, call.site).info().raise(ErrorKind::mismatch, call.name(), call.site, {error});
  }

  /// After a proof.
  [[nodiscard]] ReplicaPlan<B>& plan() { return *plan_; }
  /// A communicator of this rank alone, on which every back end can scale a buffer. After a proof.
  [[nodiscard]] const Communicator<B>& own_group() const { return *own_group_; }

 private:
  static void fail_all_groups(const ParameterSet<B>& set, const Failure& failure, const UserCall& call) {
    state_at(*set.world, call.site).fail_with_children(failure, false);
  }

  /// The groups that marks name: of ties, and of the shards whose peers are not known.
  static ReplicaGroups<B> marked_groups(const ParameterSet<B>& set) {
    ReplicaGroups<B> groups;
    for (const ParameterState<B>& parameter : set.parameters) {
      if (parameter.tie) add_replica(groups, ReplicaKind::tie, *parameter.tie_group, {&parameter});
      if (!parameter.sharding || parameter.peers.is_known) continue;
      const ReplicaGroup<B> shards{parameter.shard_group, ReplicaKind::shards};  // even of one rank
      groups.try_emplace({shards.kind, id_of(*shards.comm)}, shards)
          .first->second.replicas.push_back({&parameter});
      for (const auto& [kind, axis] : replica_axes) {
        if (is_partly_sharded_along(axis, parameter, set.mesh))
          add_replica(groups, kind, set.along(axis), {&parameter});
      }
    }
    return groups;
  }

  /// Step 1.
  static std::string find_unmarked_rank(const ParameterSet<B>& set, const ReplicaGroups<B>& marked,
                                        const UserCall& call) {
    const auto word_for = [](const ReplicaGroupKey& key) {
      return text({"<", static_cast<int>(key.first), " ", key.second, ">"});
    };
    std::string own;
    for (const auto& [key, group] : marked) own += word_for(key);
    const std::vector<std::string> all = gather_texts(*set.world, own, call);

    std::string error;
    for (const auto& [key, group] : marked) {
      const CommInfo& info = state_at(*group.comm, call.site).info();
      const std::string word = word_for(key);
      for (int rank = 0; error.empty() && rank < info.size; ++rank) {
        if (all[to_size(rank_in_mesh(set, group, rank))].find(word) != std::string::npos) continue;
        const char* mark = group.kind == ReplicaKind::tie      ? "tied across "
                           : group.kind == ReplicaKind::shards ? "sharded among "
                                                               : "sharded among a part of ";
        error = parameter_error(*group.replicas[0].parameter,
                                {info.who(info.rank), " has it ", mark, info.label(), ", but ",
                                 info.who(rank), " has no such mark on any parameter"});
      }
    }
    return first_text(*set.world, error, call);
  }

  static int rank_in_mesh(const ParameterSet<B>& set, const ReplicaGroup<B>& marked, int rank) {
    if (marked.kind == ReplicaKind::tie || marked.kind == ReplicaKind::shards)
      return set.members.at(id_of(*marked.comm)).ranks()[to_size(rank)];
    return moved_along(set.mesh, set.world->rank(), axis_of(marked.kind), rank);
  }

  /// Step 2. Like step 4 it goes on after an error, since other groups wait for this rank.
  std::string exchange_shards(const ReplicaGroups<B>& marked, const UserCall& call) {
    std::string first;
    for (const auto& [key, group] : marked) {
      if (group.kind == ReplicaKind::tie) continue;
      std::string error = group.kind == ReplicaKind::shards ? exchange_.find_shared_boxes(group, call)
                                                            : exchange_.find_axis_subgroups(group, call);
      if (first.empty()) first = std::move(error);
    }
    return first;
  }

  /// Steps 3 and 4. Shared boxes need no comparison, as their ranks have found them together.
  std::string plan_and_compare(const ParameterSet<B>& set, const UserCall& call) {
    ReplicaPlan<B>& plan = plan_.emplace(set);
    const std::map<ReplicaGroupKey, std::uint64_t> before = std::exchange(compared_, {});
    std::string first;
    for (const ReplicaGroups<B>* groups : {&plan.groups(), &plan.shard_groups()}) {
      for (const auto& [key, group] : *groups) {
        if (group.kind == ReplicaKind::box) continue;
        const auto line_of = [&, kind = group.kind](const Replica<B>& replica) {
          return plan.line_of(replica, kind);
        };
        const std::uint64_t digest = compared_[key] = digest_of_lines(group, line_of);
        if (const auto known = before.find(key); known != before.end() && known->second == digest) continue;
        std::string error = compare_lines(group, digest, line_of, call);
        if (first.empty()) first = std::move(error);
      }
    }
    return first.empty() ? plan.error() : first;
  }

  /// Collective over the world the first time, if no axis of the mesh has one rank.
  void find_own_group(const ParameterSet<B>& set, const UserCall& call) {
    for (const Communicator<B>* axis : set.axes) {
      if (axis->size() == 1) own_group_ = axis;
    }
    if (own_group_ == nullptr)
      own_group_ = &split_off_.emplace(set.world->split(set.world->rank(), 0, {}, call.site));
  }

  ShardExchange<B> exchange_;
  std::optional<ReplicaPlan<B>> plan_;
  std::optional<std::uint64_t> revision_;              // of the set, when it was last proved
  std::map<ReplicaGroupKey, std::uint64_t> compared_;  // the digest of the list that each group last compared
  const Communicator<B>* own_group_ = nullptr;
  std::optional<Communicator<B>> split_off_;
};

}  // namespace tutti::detail
