#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include <tutti/comm/communicator.hpp>
#include <tutti/parallel/exchange.hpp>
#include <tutti/parallel/mesh.hpp>

namespace tutti {

/// The Options of each group of a ParallelContext. What is left at its default comes from the world.
struct MeshOptions {
  Options ep{};  ///< of the expert-parallel group
  Options pp{};  ///< of the pipeline-parallel group
  Options dp{};  ///< of the data-parallel group
  Options cp{};  ///< of the context-parallel group
  Options tp{};  ///< of the tensor-parallel group
  Options mp{};  ///< of the model-parallel group
};

/// This rank's communicators in a mesh. Groups with the same ranks and Options share one, which never is the
/// world's own. They stay where they are when the context is moved.
template <Backend B>
class ParallelContext {
 public:
  /// Collective, with one mesh on all ranks. `world` must outlive the context.
  ParallelContext(const Communicator<B>& world, const Mesh& mesh, const MeshOptions& options = {},
                  Site site = Site::current())
      : world_{&world}, mesh_{mesh} {
    form_groups(options, site);
  }

  /// The same, taking `world` over.
  ParallelContext(Communicator<B>&& world, const Mesh& mesh, const MeshOptions& options = {},
                  Site site = Site::current())
      : world_{&world}, mesh_{mesh} {
    form_groups(options, site);
    own_world_ = std::make_unique<Communicator<B>>(std::move(world));
    world_ = own_world_.get();
  }

  /// The ranks that differ from this one only along an axis, in that axis's order.
  [[nodiscard]] const Communicator<B>& along(Axis axis, Site site = Site::current()) const {
    const auto index = static_cast<std::size_t>(axis);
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
  [[nodiscard]] const Communicator<B>& mp() const { return *groups_[model]; }
  /// The communicator that it was made from.
  [[nodiscard]] const Communicator<B>& world() const { return *world_; }

  /// The number of ranks along each axis.
  [[nodiscard]] const Mesh& mesh() const { return mesh_; }
  /// Where this rank is.
  [[nodiscard]] const Coordinates& coordinates() const { return at_; }

  /// The stage before this rank's, as a rank of `pp()`. Empty on the first.
  [[nodiscard]] std::optional<int> previous_stage() const {
    return is_first_stage() ? std::nullopt : std::optional{at_.pp - 1};
  }
  /// The stage after this rank's, as a rank of `pp()`. Empty on the last.
  [[nodiscard]] std::optional<int> next_stage() const {
    return is_last_stage() ? std::nullopt : std::optional{at_.pp + 1};
  }
  /// Whether this rank is at the start of the pipeline.
  [[nodiscard]] bool is_first_stage() const { return at_.pp == 0; }
  /// Whether this rank is at the end of the pipeline.
  [[nodiscard]] bool is_last_stage() const { return at_.pp == mesh_.pp - 1; }

  /// The first and the last stage, which share a tied embedding; null on the stages between them.
  /// The first call is collective over `pp()`.
  [[nodiscard]] const Communicator<B>* pipeline_ends(Site site = Site::current()) {
    if (mesh_.pp <= 2) return &pp();
    if (!has_ends_) {
      if (auto ends = pp().new_group({0, mesh_.pp - 1}, {.name = "pipeline ends"}, site))
        ends_ = std::make_unique<Communicator<B>>(std::move(*ends));
      has_ends_ = true;
    }
    return ends_.get();
  }

 private:
  static constexpr std::size_t model = detail::axis_count;
  static constexpr std::size_t group_count = model + 1;

  static const char* name_of_group(std::size_t group) {
    return group == model ? "mp" : name_of(static_cast<Axis>(group));
  }

  static bool alike(const Options& left, const Options& right) {
    return left.timeout == right.timeout && left.name == right.name && left.max_ctas == right.max_ctas &&
           left.stream_priority == right.stream_priority && left.check == right.check;
  }

  /// A bit for each axis along which the group's members differ. Groups with the same bits are equal.
  [[nodiscard]] unsigned span_of(std::size_t group) const {
    const int extents[] = {mesh_.ep, mesh_.pp, mesh_.dp, mesh_.cp, mesh_.tp};
    unsigned bits = 0;
    for (const Axis axis : detail::all_axes) {
      const auto index = static_cast<std::size_t>(axis);
      const bool spanned = group == model ? axis != Axis::dp && axis != Axis::cp : group == index;
      if (spanned && extents[index] > 1) bits |= 1U << index;
    }
    return bits;
  }

  /// The first rank of the group.
  [[nodiscard]] int color_of(std::size_t group) const {
    Coordinates first = at_;
    int* const indices[] = {&first.ep, &first.pp, &first.dp, &first.cp, &first.tp};
    for (std::size_t axis = 0; axis < detail::axis_count; ++axis) {
      if ((span_of(group) >> axis & 1U) != 0) *indices[axis] = 0;
    }
    return rank_at(mesh_, first);
  }

  void expect_mesh_fits(const Site& site) const {
    const detail::CommInfo& info = detail::state_at(*world_, site).info();
    const std::int64_t ranks = detail::ranks_in(mesh_);
    if (ranks == info.size) return;
    info.refuse("ParallelContext", site,
                {"the mesh ", to_string(mesh_),
                 ranks == 0                        ? " has an extent below 1, and"
                 : ranks == detail::too_many_ranks ? " has 2^31 ranks or more, but"
                                                   : detail::text({" has ", ranks, " ranks, but"}),
                 " the world has ", info.size});
  }

  void form_groups(const MeshOptions& given, const Site& site) {
    expect_mesh_fits(site);
    at_ = coordinates_of(mesh_, world_->rank());
    const Options* const options[] = {&given.ep, &given.pp, &given.dp, &given.cp, &given.tp, &given.mp};
    std::size_t owners[group_count]{};
    std::string names[group_count];
    std::string layout = to_string(mesh_) + '\n';
    for (std::size_t group = 0; group < group_count; ++group) {
      detail::expect_valid(*options[group], "ParallelContext", site);
      std::size_t& owner = owners[group];
      while (span_of(owner) != span_of(group) || !alike(*options[owner], *options[group])) ++owner;
      if (group != model || owner == model)
        detail::append(names[owner], {owner == group ? "" : ",", name_of_group(group)});
      detail::append(layout, {name_of_group(group), " with the Options of ", name_of_group(owner), "\n"});
    }
    detail::expect_same_lines(*world_, layout, "the mesh", {detail::origin_named<"ParallelContext">(), site});

    for (std::size_t group = 0; group < group_count; ++group) {
      if (owners[group] == group) {
        Options named = *options[group];
        if (named.name.empty()) named.name = names[group];
        owned_[group] = std::make_unique<Communicator<B>>(world_->split(color_of(group), 0, named, site));
      }
      groups_[group] = owned_[owners[group]].get();
    }
  }

  std::unique_ptr<Communicator<B>> own_world_;
  const Communicator<B>* world_;
  Mesh mesh_;
  Coordinates at_;
  std::unique_ptr<Communicator<B>> owned_[group_count];
  const Communicator<B>* groups_[group_count]{};
  std::unique_ptr<Communicator<B>> ends_;
  bool has_ends_ = false;
};

}  // namespace tutti
