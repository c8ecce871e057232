#pragma once

#include <tutti/collectives/dim_layout.hpp>
#include <tutti/collectives/missing_dim.hpp>
#include <tutti/collectives/result.hpp>

namespace tutti {

/// Combines every rank's `in`, cuts the result into equal parts, and gives each rank its own in `out`.
/// `in` holds size() times as many elements as `out`, which may be this rank's part of it.
template <Target To, ReadableOn<To> In, WritableOn<To> Out>
  requires SameElement<In, Out> && Reducible<ElementOf<In>>
auto reduce_scatter(To&& to, In&& in, Out&& out, Reduction op = sum, Site site = Site::current()) {
  using namespace detail;
  const Op call{.kind = Kind::reduce_scatter, .reduction = op, .kernel = kernel_for<To, In>(), .site = site};
  return submit(to, with_buffers_end_to_end(to, call, in, out));
}

/// The same along a dimension of `in`'s shape.
template <Target To, ReadableOn<To> In, WritableOn<To> Out>
  requires SameElement<In, Out> && Reducible<ElementOf<In>>
auto reduce_scatter(To&& to, In&& in, Out&& out, Reduction op, Dim dim, Site site = Site::current()) {
  using namespace detail;
  const Op call{.kind = Kind::reduce_scatter, .reduction = op, .kernel = kernel_for<To, In>(), .site = site};
  const Op whole = with_buffers(to, call, in, out);
  return submit(
      to, DimLayout{to, "reduce_scatter", site}.with_scatter_dim(whole, shape_of(in), shape_of(out), dim));
}

/// The sum along a dimension.
template <Target To, ReadableOn<To> In, WritableOn<To> Out>
  requires SameElement<In, Out> && Reducible<ElementOf<In>>
auto reduce_scatter(To&& to, In&& in, Out&& out, Dim dim, Site site = Site::current()) {
  return reduce_scatter(to, in, out, sum, dim, site);
}

/// The same into a new Array, or on an asynchronous target a Future of one.
template <Target To, ReadableOn<To> In>
  requires Reducible<ElementOf<In>>
[[nodiscard]] auto reduce_scatter(To&& to, In&& in, Reduction op = sum, Dim dim = {},
                                  Site site = Site::current()) {
  const Shape shape = detail::DimLayout{to, "reduce_scatter", site}.scattered_shape(shape_of(in), dim);
  return detail::into_new_array<ElementOf<In>>(
      to, shape, site, [&](auto& out) { return reduce_scatter(to, in, out, op, dim, site); },
      "reduce_scatter");
}

/// The sum along a dimension, into a new Array.
template <Target To, ReadableOn<To> In>
  requires Reducible<ElementOf<In>>
[[nodiscard]] auto reduce_scatter(To&& to, In&& in, Dim dim, Site site = Site::current()) {
  return reduce_scatter(to, in, sum, dim, site);
}

}  // namespace tutti
