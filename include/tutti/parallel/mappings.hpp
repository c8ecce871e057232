#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

#include <tutti/collectives/all_gather.hpp>
#include <tutti/collectives/all_reduce.hpp>
#include <tutti/collectives/reduce_scatter.hpp>
#include <tutti/collectives/send_recv.hpp>
#include <tutti/comm/group.hpp>

namespace tutti {

/// One direction of a Mapping. `split` keeps this rank's part of a tensor that all ranks hold.
enum class Step : std::uint8_t { identity, all_reduce, all_gather, split, reduce_scatter };

namespace detail {

template <class T, Step step>
concept InputOf = (step != Step::all_reduce && step != Step::reduce_scatter) || Reducible<ElementOf<T>>;

constexpr const char* name_of(Step step) {
  constexpr const char* names[] = {"identity", "all_reduce", "all_gather", "split", "reduce_scatter"};
  return names[static_cast<std::size_t>(step)];
}

/// Copies `op.in`, or for a scatter this rank's part of it, to `op.out`. No other rank takes part.
template <Unrecorded To>
auto copy_locally(const To& to, Op op, const char* call) {
  const auto route = Access::route(to, op.site);
  auto& comm = state_of(route);
  comm.check(call, op.site);
  Validation{op, comm.info()}.run();
  comm.inspect(op);
  const std::size_t width = op.out.bytes / op.in.rows;
  const std::size_t offset = op.kind == Kind::scatter ? width * to_size(op.root) : 0;
  comm.copy({op.out.data, op.in.data + offset, width, op.in.rows, width, op.in.bytes / op.in.rows},
            route.stream(), call, op.site);
  if constexpr (mode_of<To> == Mode::overlapped) {
    if (BackendOf<To>::memory == Memory::host) return Work{};
    // An empty transfer to itself yields a Work that follows the copy, for other streams to wait on.
    Group group{to, op.site};
    send(group, std::span<std::byte>{}, op.root, op.site);
    recv(group, std::span<std::byte>{}, op.root, op.site);
    return group.launch();
  }
}

template <Step step, Unrecorded To, Buffer In, Buffer Out>
auto run_step(const To& to, In& in, Out& out, Dim dim, const Site& site) {
  if constexpr (step == Step::all_reduce) {
    return tutti::all_reduce(to, in, out, sum, site);
  } else if constexpr (step == Step::all_gather) {
    return tutti::all_gather(to, in, out, dim, site);
  } else if constexpr (step == Step::reduce_scatter) {
    return tutti::reduce_scatter(to, in, out, sum, dim, site);
  } else {
    const Op local{.kind = step == Step::split ? Kind::scatter : Kind::broadcast,
                   .origin = origin_named<"a mapping">(),
                   .root = to.rank(),
                   .site = site};
    Op op = with_buffers(to, local, in, out);
    if (step == Step::split)
      op = DimLayout{to, "split", site}.with_scatter_dim(op, shape_of(in), shape_of(out), dim);
    return copy_locally(to, op, name_of(step));
  }
}

template <Step step, Unrecorded To, Buffer In>
auto run_step_into_new(const To& to, In& in, Dim dim, const Site& site) {
  const DimLayout layout{to, name_of(step), site};
  Shape shape = shape_of(in);
  if (step == Step::all_gather) shape = layout.gathered_shape(shape, dim);
  if (step == Step::split || step == Step::reduce_scatter) shape = layout.scattered_shape(shape, dim);
  return into_new_array<ElementOf<In>>(to, shape, site,
                                       [&](auto& out) { return run_step<step>(to, in, out, dim, site); });
}

}  // namespace detail

/// What happens to an activation where it crosses between parts of a model that are split differently, and
/// to its gradient on the way back. On an asynchronous target each call returns a Work, or a Future.
template <Step forward_step, Step backward_step>
struct Mapping {
  /// The dimension that is joined or cut.
  Dim dim{};

  /// The same mapping along another dimension.
  [[nodiscard]] constexpr Mapping along(Dim other) const { return {other}; }

  /// The mapping whose forward is this one's backward.
  [[nodiscard]] constexpr Mapping<backward_step, forward_step> reversed() const { return {dim}; }

  /// Maps an activation. For an identity or an all-reduce, `out` may be `in`.
  template <detail::Unrecorded To, ReadableOn<To> In, WritableOn<To> Out>
    requires SameElement<In, Out> && detail::InputOf<In, forward_step>
  auto forward(To&& to, In&& in, Out&& out, Site site = Site::current()) const {
    return detail::run_step<forward_step>(to, in, out, dim, site);
  }

  /// The same into a new Array.
  template <detail::Unrecorded To, ReadableOn<To> In>
    requires detail::InputOf<In, forward_step>
  [[nodiscard]] auto forward(To&& to, In&& in, Site site = Site::current()) const {
    return detail::run_step_into_new<forward_step>(to, in, dim, site);
  }

  /// Maps the gradient of `forward`'s output to that of its input.
  template <detail::Unrecorded To, ReadableOn<To> In, WritableOn<To> Out>
    requires SameElement<In, Out> && detail::InputOf<In, backward_step>
  auto backward(To&& to, In&& in, Out&& out, Site site = Site::current()) const {
    return detail::run_step<backward_step>(to, in, out, dim, site);
  }

  /// The same into a new Array.
  template <detail::Unrecorded To, ReadableOn<To> In>
    requires detail::InputOf<In, backward_step>
  [[nodiscard]] auto backward(To&& to, In&& in, Site site = Site::current()) const {
    return detail::run_step_into_new<backward_step>(to, in, dim, site);
  }
};

/// Before a column-parallel layer: every rank uses the same input, so its gradients add up.
inline constexpr Mapping<Step::identity, Step::all_reduce> copy_to_ranks{};
/// After a row-parallel layer: the ranks' partial results add up.
inline constexpr Mapping<Step::all_reduce, Step::identity> reduce_from_ranks{};
/// After a column-parallel layer whose whole output is needed, along the last dimension.
inline constexpr Mapping<Step::all_gather, Step::split> gather_from_ranks{Dim{-1}};
/// Before a row-parallel layer whose input is whole, along the last dimension.
inline constexpr Mapping<Step::split, Step::all_gather> split_to_ranks{Dim{-1}};
/// Before a column-parallel layer under sequence parallelism, along the first dimension.
inline constexpr Mapping<Step::all_gather, Step::reduce_scatter> gather_from_sequence{};
/// After a row-parallel layer under sequence parallelism, along the first dimension.
inline constexpr Mapping<Step::reduce_scatter, Step::all_gather> reduce_to_sequence{};

}  // namespace tutti
