#pragma once

#include <concepts>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <tutti/parallel/host_gather.hpp>
#include <tutti/parameters/parameter_set.hpp>

// A replica is this rank's copy of a parameter, or of one box of a shard. A replica group is a communicator
// and the replicas that all of its ranks hold. Every rank visits its groups in the order of their kinds, and
// those of one kind by communicator id, so none deadlocks.
namespace tutti::detail {

class Placement;

template <Backend B>
struct Replica {
  const ParameterState<B>* parameter;
  const SharedBox<B>* box = nullptr;    ///< null for the whole parameter
  std::optional<Reduction> gradient{};  ///< how the group combines its gradients; empty if it does not
  const Placement* placement = nullptr;

  [[nodiscard]] std::string label() const {
    return text(
        {in_quotes(parameter->name), box ? " at " : "", box ? to_string(box->pair.global_slices) : ""});
  }
};

/// Why the ranks of a group belong together.
enum class ReplicaKind : std::uint8_t {
  dp,  ///< they differ along this axis, as for the next three
  cp,
  tp,
  ep,
  box,     ///< their shards overlap in these boxes
  tie,     ///< the parameters are tied among them
  shards,  ///< they hold the shards of these parameters, and so no copies
};

/// The axes along which a parameter can have copies, in the order of their kinds.
inline constexpr std::pair<ReplicaKind, Axis> replica_axes[] = {{ReplicaKind::dp, Axis::dp},
                                                                {ReplicaKind::cp, Axis::cp},
                                                                {ReplicaKind::tp, Axis::tp},
                                                                {ReplicaKind::ep, Axis::ep}};

/// The axis of one of those kinds.
constexpr Axis axis_of(ReplicaKind kind) { return replica_axes[static_cast<std::size_t>(kind)].second; }

template <Backend B>
struct ReplicaGroup {
  const Communicator<B>* comm;
  ReplicaKind kind;
  std::vector<Replica<B>> replicas{};  ///< in the same order on all ranks
};

/// A group's kind and its communicator's id.
using ReplicaGroupKey = std::pair<ReplicaKind, std::uint64_t>;

template <Backend B>
using ReplicaGroups = std::map<ReplicaGroupKey, ReplicaGroup<B>>;

template <Backend B>
std::uint64_t id_of(const Communicator<B>& comm) {
  return state_at(comm, Site::current()).info().id;
}

/// Adds a replica to its group, unless that has only this rank.
template <Backend B>
void add_replica(ReplicaGroups<B>& groups, ReplicaKind kind, const Communicator<B>& comm,
                 const Replica<B>& replica) {
  if (comm.size() == 1) return;
  groups.try_emplace({kind, id_of(comm)}, ReplicaGroup<B>{&comm, kind})
      .first->second.replicas.push_back(replica);
}

/// The digest of the lines that `line_of` makes of a group's replicas.
template <Backend B, std::invocable<const Replica<B>&> LineOf>
std::uint64_t digest_of_lines(const ReplicaGroup<B>& group, LineOf line_of) {
  std::uint64_t digest = 0;
  for (const Replica<B>& replica : group.replicas) digest = digest_of(line_of(replica), digest);
  return digest;
}

/// Collective over the group. The first of those lines that its ranks disagree about; empty if there is none.
template <Backend B, std::invocable<const Replica<B>&> LineOf>
std::string compare_lines(const ReplicaGroup<B>& group, std::uint64_t digest, LineOf line_of,
                          const UserCall& call) {
  const auto lines = [&] {
    std::string all;
    for (const Replica<B>& replica : group.replicas) append(all, {line_of(replica), "\n"});
    return all;
  };
  return disagreement_about("their parameters", *group.comm, digest, lines, call);
}

/// Reads like `"w" [4, 2] float32`.
inline std::string describe_tensor(const std::string& name, const ParameterInfo& parameter) {
  const std::size_t bytes = parameter.values.element_bytes;
  const bool is_plain = parameter.dtype != DType::opaque && bytes == size_of(parameter.dtype);
  return text({in_quotes(name), " ", to_string(parameter.unsharded_shape()), " ", name_of(parameter.dtype),
               is_plain ? "" : text({" of ", bytes, " bytes"})});
}

inline std::string parameter_error(const Parameter& parameter, TextParts reason) {
  return text({"parameter ", in_quotes(parameter.name), ": ", text(reason)});
}

/// Runs the body of a collective call on a set. A rank that cannot go on fails the world and all its groups,
/// since its peers may wait in any of them. A step throws a Failure for an error that all ranks have.
template <Backend B, std::invocable Step>
auto step_on(CommState<B>& world, const UserCall& call, Step step) {
  try {
    return world.collective_step(call.name(), call.site, step);
  } catch (const BackendError& error) {
    world.fail_with_children(failures::cannot_go_on(world.info(), reason_of(error)), false);
    throw;
  } catch (const Failure& failure) {
    world.info().raise(failure.kind, call.name(), call.site, {failure.message});
  }
}

template <Backend B, std::invocable Step>
auto step_on(const ParameterSet<B>& set, const UserCall& call, Step step) {
  return step_on(state_at(*set.world, call.site), call, std::move(step));
}

}  // namespace tutti::detail
