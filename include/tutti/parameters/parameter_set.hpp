#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <tutti/comm/communicator.hpp>
#include <tutti/parameters/mesh_members.hpp>
#include <tutti/parameters/parameter.hpp>
#include <tutti/parameters/shares.hpp>

namespace tutti::detail {

/// A box of a shard that other ranks of its group hold too, like a replicated key/value head.
template <Backend B>
struct SharedBox {
  const Communicator<B>* holders;
  SlicesPair pair;
  Allocation scratch;  ///< room for a contiguous copy; null if the box is contiguous already
};

/// The ranks along an axis that hold the same shard as this one, where a shard group has only a part of it.
template <Backend B>
struct AxisSubgroup {
  Communicator<B> holders;
  std::vector<int> first_copies;  ///< for each coordinate, the first that holds the same shard
};

/// What a rank has learnt from the others about a sharded parameter.
template <Backend B>
struct ShardPeers {
  const AxisSubgroup<B>* subgroups[axis_count]{};
  std::vector<SharedBox<B>> shared_boxes{};
  bool shards_overlap = false;  ///< some ranks of the group, if not this one, have shared boxes
  bool is_known = false;
};

/// A parameter with the communicators that its marks name.
template <Backend B>
struct ParameterState : ParameterInfo {
  const Communicator<B>* shard_group = nullptr;
  const Communicator<B>* tie_group = nullptr;
  const MeshMembers* shard_members = nullptr;
  const MeshMembers* tie_members = nullptr;
  mutable ShardPeers<B> peers{};
};

struct ByName {
  using is_transparent = void;
  bool operator()(const Parameter& left, const Parameter& right) const { return left.name < right.name; }
  bool operator()(const Parameter& left, std::string_view right) const { return left.name < right; }
  bool operator()(std::string_view left, const Parameter& right) const { return left < right.name; }
};

template <Backend B>
class Layout;

/// The contents of a Parameters.
template <Backend B>
struct ParameterSet {
  const Communicator<B>* world;
  typename B::Stream stream;
  Mesh mesh;
  const Communicator<B>* axes[axis_count];
  /// Made by the first call that needs it. Unlike a unique_ptr, a shared_ptr can destroy an incomplete type.
  mutable std::shared_ptr<Layout<B>> layout{};
  std::set<ParameterState<B>, ByName> parameters{};
  std::map<std::string, std::string> names_by_tie_key{};
  std::map<std::string, OptionalSharding> shardings{};  ///< each that a mark has made, by its description
  std::map<std::uint64_t, MeshMembers> members{};       ///< of each group that a mark has named, by its id
  std::uint64_t revision = 0;                           ///< counts the changes to `parameters`
  std::string last_changed{};
  std::weak_ptr<Shares> shares{};  ///< if the optimizer's state is sharded
  /// Blocks until a save that goes on in the background has ended on this rank. Returns a failure of it
  /// that nothing has reported.
  mutable std::function<Failure()> finish_save{};

  void note_change(std::string_view name) {
    if (const std::shared_ptr<Shares> existing = shares.lock()) existing->is_outdated = true;
    ++revision;
    last_changed = name;
  }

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
