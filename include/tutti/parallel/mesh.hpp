#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include <tutti/core/error.hpp>

namespace tutti {

/// The axes of the mesh, outermost first: expert, pipeline, data, context and tensor parallelism.
enum class Axis : std::uint8_t { ep, pp, dp, cp, tp };

/// The axis's name, as messages print it.
constexpr const char* name_of(Axis axis) {
  constexpr const char* names[] = {"ep", "pp", "dp", "cp", "tp"};
  return names[static_cast<std::size_t>(axis)];
}

/// A place in the mesh.
struct Coordinates {
  int ep = 0;  ///< the rank in its expert-parallel group
  int pp = 0;  ///< the rank in its pipeline-parallel group
  int dp = 0;  ///< the rank in its data-parallel group
  int cp = 0;  ///< the rank in its context-parallel group
  int tp = 0;  ///< the rank in its tensor-parallel group

  friend constexpr bool operator==(const Coordinates&, const Coordinates&) = default;
};

/// As one extent of the Mesh of a ParallelContext: what the others leave of the world's size.
inline constexpr int inferred = -1;

/// The number of ranks along each axis. Neighbouring ranks differ in `tp`.
struct Mesh {
  int ep = 1;  ///< expert-parallel ranks
  int pp = 1;  ///< pipeline-parallel ranks
  int dp = 1;  ///< data-parallel ranks
  int cp = 1;  ///< context-parallel ranks
  int tp = 1;  ///< tensor-parallel ranks

  friend constexpr bool operator==(const Mesh&, const Mesh&) = default;
};

/// The mesh as "ep 1 x pp 2 x dp 2 x cp 1 x tp 2".
inline std::string to_string(const Mesh& mesh) {
  return detail::text(
      {"ep ", mesh.ep, " x pp ", mesh.pp, " x dp ", mesh.dp, " x cp ", mesh.cp, " x tp ", mesh.tp});
}

namespace detail {

inline constexpr std::size_t axis_count = 5;
inline constexpr Axis all_axes[axis_count] = {Axis::ep, Axis::pp, Axis::dp, Axis::cp, Axis::tp};
inline constexpr std::int64_t too_many_ranks = std::int64_t{1} << 31;

constexpr std::size_t axis_index(Axis axis) { return static_cast<std::size_t>(axis); }

constexpr int extent_of(const Mesh& mesh, Axis axis) {
  const int extents[] = {mesh.ep, mesh.pp, mesh.dp, mesh.cp, mesh.tp};
  return extents[axis_index(axis)];
}

/// How far apart the ranks of neighbours along `axis` are.
constexpr int stride_of(const Mesh& mesh, Axis axis) {
  int stride = 1;
  for (const Axis inner : all_axes) stride *= inner > axis ? extent_of(mesh, inner) : 1;
  return stride;
}

constexpr int coordinate_of(const Mesh& mesh, int rank, Axis axis) {
  return rank / stride_of(mesh, axis) % extent_of(mesh, axis);
}

/// The rank that differs from `rank` only in having `coordinate` along `axis`.
constexpr int moved_along(const Mesh& mesh, int rank, Axis axis, int coordinate) {
  return rank + (coordinate - coordinate_of(mesh, rank, axis)) * stride_of(mesh, axis);
}

/// The product of the extents: 0 if one is not positive, and at most `too_many_ranks`.
constexpr std::int64_t ranks_in(const Mesh& mesh) {
  std::int64_t product = 1;
  for (const int extent : {mesh.ep, mesh.pp, mesh.dp, mesh.cp, mesh.tp}) {
    product *= extent < 0 ? 0 : extent;
    if (product > too_many_ranks) product = too_many_ranks;
  }
  return product;
}

}  // namespace detail

/// Where `rank` is in the mesh.
constexpr Coordinates coordinates_of(const Mesh& mesh, int rank, Site site = Site::current()) {
  if (rank < 0 || rank >= detail::ranks_in(mesh))
    detail::refuse("coordinates_of", site, {"the mesh ", to_string(mesh), " has no rank ", rank});
  return {.ep = rank / mesh.tp / mesh.cp / mesh.dp / mesh.pp,
          .pp = rank / mesh.tp / mesh.cp / mesh.dp % mesh.pp,
          .dp = rank / mesh.tp / mesh.cp % mesh.dp,
          .cp = rank / mesh.tp % mesh.cp,
          .tp = rank % mesh.tp};
}

/// The rank at a place in the mesh.
constexpr int rank_at(const Mesh& mesh, const Coordinates& at, Site site = Site::current()) {
  if (detail::ranks_in(mesh) == detail::too_many_ranks)
    detail::refuse("rank_at", site, {"the mesh ", to_string(mesh), " has 2^31 ranks or more"});
  const int extents[] = {mesh.ep, mesh.pp, mesh.dp, mesh.cp, mesh.tp};
  const int indices[] = {at.ep, at.pp, at.dp, at.cp, at.tp};
  std::uint32_t rank = 0;
  for (std::size_t axis = 0; axis < detail::axis_count; ++axis) {
    if (indices[axis] < 0 || indices[axis] >= extents[axis]) {
      detail::refuse("rank_at", site,
                     {"the mesh ", to_string(mesh), " has no ", name_of(static_cast<Axis>(axis)),
                      " coordinate ", indices[axis]});
    }
    rank = rank * static_cast<std::uint32_t>(extents[axis]) + static_cast<std::uint32_t>(indices[axis]);
  }
  return static_cast<int>(rank);
}

}  // namespace tutti
