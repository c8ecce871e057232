#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <utility>

#include <tutti/comm/communicator.hpp>
#include <tutti/parallel/mesh.hpp>

namespace tutti {

/// The Options of each group of a ParallelContext. What is not given comes from the world.
struct MeshOptions {
  Options ep{};  ///< of the expert-parallel group
  Options pp{};  ///< of the pipeline-parallel group
  Options dp{};  ///< of the data-parallel group
  Options cp{};  ///< of the context-parallel group
  Options tp{};  ///< of the tensor-parallel group
  Options mp{};  ///< of the model-parallel group
};

namespace detail {

/// A mesh has a group for each axis, numbered as the axes are, and then the model-parallel group.
inline constexpr std::size_t mp_group = axis_count;
inline constexpr std::size_t mesh_group_count = mp_group + 1;

}  // namespace detail

/// This rank's communicators in a mesh. Groups with the same ranks and Options share one, which never is the
/// world's own. They stay where they are when the context is moved.
template <Backend B>
class ParallelContext {
 public:
  /// Collective, with one mesh on all ranks, of which one extent may be `inferred`. `world` must outlive the
  /// context.
  ParallelContext(const Communicator<B>& world, const Mesh& mesh, const MeshOptions& options = {},
                  Site site = Site::current())
      : world_{&world}, mesh_{mesh} {
    detail::state_at(world, site).collective_step("ParallelContext", site, [&] {
      create_groups(options, site);
    });
  }

  /// The same, taking `world` over.
  ParallelContext(Communicator<B>&& world, const Mesh& mesh, const MeshOptions& options = {},
                  Site site = Site::current())
      : ParallelContext{std::as_const(world), mesh, options, site} {
    own_world_ = std::make_unique<Communicator<B>>(std::move(world));
    world_ = own_world_.get();
  }

  /// The ranks that differ from this one only along an axis, in that axis's order.
  [[nodiscard]] const Communicator<B>& along(Axis axis, Site site = Site::current()) const {
    const auto index = detail::axis_index(axis);
    if (index >= detail::axis_count) detail::refuse("along", site, {"there is no axis number ", index});
    return *groups_[index];
  }
  /// This rank's expert-parallel group.
  [[nodiscard]] const Communicator<B>& ep() const { return along(Axis::ep); }
  /// This rank's pipeline-parallel group.
  [[nodiscard]] const Communicator<B>& pp() const { return along(Axis::pp); }
  /// This rank's data-parallel group.
  [[nodiscard]] const Communicator<B>& dp() const { return along(Axis::dp); }
  /// This rank's context-parallel group.
  [[nodiscard]] const Communicator<B>& cp() const { return along(Axis::cp); }
  /// This rank's tensor-parallel group.
  [[nodiscard]] const Communicator<B>& tp() const { return along(Axis::tp); }
  /// The ranks that hold one copy of the model: those with this rank's dp and cp coordinates.
  [[nodiscard]] const Communicator<B>& mp() const { return *groups_[detail::mp_group]; }
  /// The communicator that it was made from.
  [[nodiscard]] const Communicator<B>& world() const { return *world_; }

  /// The number of ranks along each axis.
  [[nodiscard]] const Mesh& mesh() const { return mesh_; }
  /// Where this rank is.
  [[nodiscard]] const Coordinates& coordinates() const { return coordinates_; }

  /// The stage before this rank's, as a rank of `pp()`. Empty on the first.
  [[nodiscard]] std::optional<int> previous_stage() const {
    return is_first_stage() ? std::nullopt : std::optional{coordinates_.pp - 1};
  }
  /// The stage after this rank's, as a rank of `pp()`. Empty on the last.
  [[nodiscard]] std::optional<int> next_stage() const {
    return is_last_stage() ? std::nullopt : std::optional{coordinates_.pp + 1};
  }
  /// Whether this rank is at the start of the pipeline.
  [[nodiscard]] bool is_first_stage() const { return coordinates_.pp == 0; }
  /// Whether this rank is at the end of the pipeline.
  [[nodiscard]] bool is_last_stage() const { return coordinates_.pp == mesh_.pp - 1; }

  /// The first and the last stage, which share a tied embedding; null on the stages between them.
  /// The first call is collective over `pp()`.
  [[nodiscard]] const Communicator<B>* pipeline_ends(Site site = Site::current());

 private:
  void create_groups(const MeshOptions& options, const Site& site);

  std::unique_ptr<Communicator<B>> own_world_;
  const Communicator<B>* world_;
  Mesh mesh_;
  Coordinates coordinates_;
  std::unique_ptr<Communicator<B>> owned_[detail::mesh_group_count];
  const Communicator<B>* groups_[detail::mesh_group_count]{};
  std::unique_ptr<Communicator<B>> ends_;
  bool has_ends_ = false;
};

}  // namespace tutti

#if TUTTI_DEFINITIONS
#include <tutti/parallel/context_impl.hpp>
#endif
