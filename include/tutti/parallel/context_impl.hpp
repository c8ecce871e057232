#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include <tutti/parallel/context.hpp>
#include <tutti/parallel/host_gather.hpp>

namespace tutti {
namespace detail {

constexpr const char* name_of_group(std::size_t group) {
  return group == mp_group ? "mp" : name_of(static_cast<Axis>(group));
}

inline bool are_same_for_split(const Options& left, const Options& right) {
  return left.timeout == right.timeout && left.name == right.name && left.max_ctas == right.max_ctas &&
         left.stream_priority == right.stream_priority && left.check == right.check;
}

/// A bit for each axis along which the group's members differ. Groups with the same bits are equal.
constexpr unsigned spanned_axes(const Mesh& mesh, std::size_t group) {
  unsigned bits = 0;
  for (const Axis axis : all_axes) {
    const std::size_t index = axis_index(axis);
    const bool spanned = group == mp_group ? axis != Axis::dp && axis != Axis::cp : group == index;
    if (spanned && extent_of(mesh, axis) > 1) bits |= 1U << index;
  }
  return bits;
}

/// The first rank of the group that holds the rank at `place`.
constexpr int first_rank_of_group(const Mesh& mesh, Coordinates place, std::size_t group) {
  int* const indices[] = {&place.ep, &place.pp, &place.dp, &place.cp, &place.tp};
  for (std::size_t axis = 0; axis < axis_count; ++axis) {
    if ((spanned_axes(mesh, group) >> axis & 1U) != 0) *indices[axis] = 0;
  }
  return rank_at(mesh, place);
}

/// The mesh with a number in place of `inferred`.
inline Mesh with_inferred_extent(const Mesh& given, const CommInfo& world, const Site& site) {
  Mesh mesh = given;
  int* unknown = nullptr;
  for (int* extent : {&mesh.ep, &mesh.pp, &mesh.dp, &mesh.cp, &mesh.tp}) {
    if (*extent != inferred) continue;
    if (std::exchange(unknown, extent) != nullptr)
      world.refuse("ParallelContext", site, {"the mesh ", to_string(given), " has two extents to infer"});
    *extent = 1;
  }
  const std::int64_t others = ranks_in(mesh);
  if (unknown == nullptr || others == 0) return given;
  if (world.size % others != 0) {
    world.refuse("ParallelContext", site,
                 {"the other extents of the mesh ", to_string(given), " make ", others,
                  " ranks, which does not divide the world's ", world.size});
  }
  *unknown = static_cast<int>(world.size / others);
  return mesh;
}

inline void expect_mesh_fits(const Mesh& mesh, const CommInfo& world, const Site& site) {
  const std::int64_t ranks = ranks_in(mesh);
  if (ranks == world.size) return;
  world.refuse("ParallelContext", site,
               {"the mesh ", to_string(mesh),
                ranks == 0                ? " has an extent below 1, and"
                : ranks == too_many_ranks ? " has 2^31 ranks or more, but"
                                          : text({" has ", ranks, " ranks, but"}),
                " the world has ", world.size});
}

}  // namespace detail

template <Backend B>
const Communicator<B>* ParallelContext<B>::pipeline_ends(Site site) {
  if (mesh_.pp <= 2) return &pp();
  if (!has_ends_) {
    if (auto ends = pp().new_group({0, mesh_.pp - 1}, {.name = "pipeline ends"}, site))
      ends_ = std::make_unique<Communicator<B>>(std::move(*ends));
    has_ends_ = true;
  }
  return ends_.get();
}

template <Backend B>
void ParallelContext<B>::create_groups(const MeshOptions& options, const Site& site) {
  using namespace detail;
  mesh_ = with_inferred_extent(mesh_, state_at(*world_, site).info(), site);
  expect_mesh_fits(mesh_, state_at(*world_, site).info(), site);
  coordinates_ = coordinates_of(mesh_, world_->rank());
  const Options* const given[] = {&options.ep, &options.pp, &options.dp,
                                  &options.cp, &options.tp, &options.mp};

  // Groups with the same ranks and Options share the communicator of the first of them, their owner.
  std::size_t owners[mesh_group_count]{};
  std::string names[mesh_group_count];
  std::string description = to_string(mesh_) + '\n';
  for (std::size_t group = 0; group < mesh_group_count; ++group) {
    expect_valid(*given[group], "ParallelContext", site);
    std::size_t& owner = owners[group];
    while (spanned_axes(mesh_, owner) != spanned_axes(mesh_, group) ||
           !are_same_for_split(*given[owner], *given[group]))
      ++owner;
    if (group != mp_group || owner == mp_group)
      append(names[owner], {owner == group ? "" : ",", name_of_group(group)});
    append(description, {name_of_group(group), " with the Options of ", name_of_group(owner), "\n"});
  }
  expect_same_lines(*world_, description, "the mesh", {origin_named<"ParallelContext">(), site});

  for (std::size_t group = 0; group < mesh_group_count; ++group) {
    if (owners[group] == group) {
      Options named = *given[group];
      if (named.name.empty()) named.name = names[group];
      const int color = first_rank_of_group(mesh_, coordinates_, group);
      owned_[group] = std::make_unique<Communicator<B>>(world_->split(color, 0, named, site));
    }
    groups_[group] = owned_[owners[group]].get();
  }
}

}  // namespace tutti
