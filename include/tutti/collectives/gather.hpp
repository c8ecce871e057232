#pragma once

#include <tutti/collectives/dim_layout.hpp>
#include <tutti/collectives/missing_dim.hpp>
#include <tutti/collectives/result.hpp>

namespace tutti {

/// Joins every rank's `in`, in rank order, into `out` on `root`, where `in` may be its own part of `out`.
/// Elsewhere `out` is not touched, and may be empty.
template <Target To, ReadableOn<To> In, WritableOn<To> Out>
  requires SameElement<In, Out>
auto gather(To&& to, In&& in, Out&& out, int root, Site site = Site::current()) {
  using namespace detail;
  return submit(to, with_buffers_end_to_end(to, {.kind = Kind::gather, .root = root, .site = site}, in, out));
}

/// The same along a dimension of `in`'s shape.
template <Target To, ReadableOn<To> In, WritableOn<To> Out>
  requires SameElement<In, Out>
auto gather(To&& to, In&& in, Out&& out, int root, Dim dim, Site site = Site::current()) {
  using namespace detail;
  const Op op = with_buffers(to, {.kind = Kind::gather, .root = root, .site = site}, in, out);
  return submit(to, DimLayout{to, "gather", site}.with_gather_dim(op, shape_of(in), shape_of(out), dim));
}

/// The same into a new Array, which is empty except on `root`; on an asynchronous target, a Future of one.
template <Target To, ReadableOn<To> In>
[[nodiscard]] auto gather(To&& to, In&& in, int root, Dim dim = {}, Site site = Site::current()) {
  const Shape shape =
      to.rank() == root ? detail::DimLayout{to, "gather", site}.gathered_shape(shape_of(in), dim) : Shape{0};
  return detail::into_new_array<ElementOf<In>>(
      to, shape, site, [&](auto& out) { return gather(to, in, out, root, dim, site); }, "gather");
}

}  // namespace tutti
