#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include <tutti/objects/codec.hpp>
#include <tutti/parameters/parameter_sync.hpp>
#include <tutti/parameters/replica_launch.hpp>

namespace tutti {
namespace detail {

constexpr bool is_floating(DType dtype) { return DType::float16 <= dtype && dtype <= DType::float8_e5m2; }

/// Hashes the back end's memory, which it copies to the host a chunk at a time.
template <Backend B>
std::uint64_t digest_of_memory(const ParameterSet<B>& set, const Region& region, const UserCall& call) {
  constexpr std::size_t chunk_bytes = std::size_t{4} << 20;
  auto& engine = state_at(*set.world, call.site).engine();
  std::string chunk;
  std::uint64_t digest = 0;
  engine.finish(set.stream, call.name(), call.site);
  for (std::size_t offset = 0; offset < region.bytes; offset += chunk_bytes) {
    chunk.resize(std::min(chunk_bytes, region.bytes - offset));
    engine.copy({region_of(chunk).data, region.data + offset, chunk.size()}, set.stream, call.name(),
                call.site);
    engine.finish(set.stream, call.name(), call.site);
    digest = digest_of(chunk, digest);
  }
  return digest;
}

/// A parameter whose copies differ, and a line that says where.
struct ReplicaDifference {
  std::string name;
  std::string line;
};

/// Collective. The differences in the groups of which this is rank 0, found by comparing digests.
template <Backend B>
std::vector<ReplicaDifference> find_differences(ParameterSet<B>& set, const UserCall& call) {
  std::vector<ReplicaDifference> found;
  std::map<const void*, std::uint64_t> known;
  for (const ReplicaGroup<B>& group : ReplicaPlanner<B>::of(set).rechecked_groups(set, call)) {
    if (group.replicas.empty()) continue;
    std::vector<std::uint64_t> own;
    for (const Replica<B>& replica : group.replicas) {
      const auto [digest, is_new] =
          known.try_emplace(replica.box ? static_cast<const void*>(replica.box) : replica.parameter);
      if (is_new)
        digest->second = digest_of_memory(
            set, PackedReplica<B>{set, replica, replica.parameter->values, call}.pack(), call);
      own.push_back(digest->second);
    }
    const auto all = gather_lists(*group.comm, std::span<const std::uint64_t>{own}, call);
    const CommInfo& info = state_at(*group.comm, call.site).info();
    for (std::size_t index = 0; info.rank == 0 && index < own.size(); ++index) {
      std::vector<int> others;
      for (int rank = 1; rank < info.size; ++rank) {
        if (all[to_size(rank) * own.size() + index] != own[index]) others.push_back(rank);
      }
      if (others.empty()) continue;
      const Replica<B>& replica = group.replicas[index];
      found.push_back({replica.parameter->name, text({"\n  ", replica.label(), " differs between rank 0 and ",
                                                      info.who(others), " of ", info.label()})});
    }
  }
  return found;
}

}  // namespace detail

template <Backend B>
void initial_sync(Parameters<B>& parameters, Sync how, Site site) {
  using namespace detail;
  const UserCall call{origin_named<"initial_sync">(), site};
  ParameterSet<B>& set = set_of(parameters);
  for (const ReplicaGroup<B>& group : ReplicaPlanner<B>::of(set).rechecked_groups(set, call)) {
    ReplicaLaunch<B> launch{set, group, call};
    for (const Replica<B>& replica : group.replicas) {
      const bool averages = how == Sync::average && is_floating(replica.parameter->dtype);
      launch.add(replica, replica.parameter->values, averages ? std::optional{Reduction::avg} : std::nullopt);
    }
    launch.run();
  }
}

template <Backend B>
void reduce_gradients(Parameters<B>& parameters, GradientOptions options, Site site) {
  using namespace detail;
  const UserCall call{origin_named<"reduce_gradients">(), site};
  ParameterSet<B>& set = set_of(parameters);
  for (const ReplicaGroup<B>& group : ReplicaPlanner<B>::of(set).groups(set, call)) {
    if (group.kind == ReplicaKind::data && !options.data_parallel) continue;
    ReplicaLaunch<B> launch{set, group, call};
    for (const Replica<B>& replica : group.replicas) {
      if (replica.gradient && replica.parameter->has_gradient())
        launch.add(replica, replica.parameter->gradient, replica.gradient);
    }
    launch.run();
  }
}

template <Backend B>
std::vector<std::string> unequal_parameters(Parameters<B>& parameters, Site site) {
  using namespace detail;
  const UserCall call{origin_named<"check_in_sync">(), site};
  ParameterSet<B>& set = set_of(parameters);
  using Names = std::vector<std::string>;
  Names own;
  for (const ReplicaDifference& difference : find_differences(set, call)) own.push_back(difference.name);
  std::set<std::string> names;
  for (const std::string& encoded : gather_texts(*set.world, encode<Names>(own), call)) {
    Names list;
    if (!decode(encoded, list))
      state_at(*set.world, site).fail_for_mismatch(call.name(), site, {"a rank's names arrived malformed"});
    names.insert(list.begin(), list.end());
  }
  return {names.begin(), names.end()};
}

template <Backend B>
void check_in_sync(Parameters<B>& parameters, Site site) {
  using namespace detail;
  constexpr std::size_t max_lines = 20;
  const UserCall call{origin_named<"check_in_sync">(), site};
  ParameterSet<B>& set = set_of(parameters);
  const std::vector<ReplicaDifference> found = find_differences(set, call);
  std::string own;
  for (std::size_t index = 0; index < found.size() && index <= max_lines; ++index) own += found[index].line;
  std::string lines;
  for (const std::string& more : gather_texts(*set.world, own, call)) lines += more;
  if (lines.empty()) return;
  std::size_t end = 0;
  for (std::size_t line = 0; line < max_lines && end != std::string::npos; ++line)
    end = lines.find('\n', end + 1);
  state_at(*set.world, site)
      .fail_for_mismatch(call.name(), site,
                         {"parameters that should be equal across ranks are not", lines.substr(0, end),
                          end == std::string::npos ? "" : "\n  and more, which unequal_parameters lists"});
}

}  // namespace tutti
