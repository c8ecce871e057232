#pragma once

#include <tutti/collectives/dim_layout.hpp>
#include <tutti/collectives/missing_dim.hpp>
#include <tutti/collectives/result.hpp>

namespace tutti {

/// Joins every rank's `in`, in rank order, into `out` on all ranks.
/// `out` holds size() times as many elements as `in`, which may be this rank's part of it.
template <Target To, ReadableOn<To> In, WritableOn<To> Out>
  requires SameElement<In, Out>
auto all_gather(To&& to, In&& in, Out&& out, Site site = Site::current()) {
  using namespace detail;
  return submit(to, with_buffers_end_to_end(to, {.kind = Kind::all_gather, .site = site}, in, out));
}

/// The same along a dimension of `in`'s shape, which all ranks must share.
template <Target To, ReadableOn<To> In, WritableOn<To> Out>
  requires SameElement<In, Out>
auto all_gather(To&& to, In&& in, Out&& out, Dim dim, Site site = Site::current()) {
  using namespace detail;
  const Op op = with_buffers(to, {.kind = Kind::all_gather, .site = site}, in, out);
  return submit(to, DimLayout{to, "all_gather", site}.with_gather_dim(op, shape_of(in), shape_of(out), dim));
}

/// The same into a new Array, or on an asynchronous target a Future of one.
template <Target To, ReadableOn<To> In>
[[nodiscard]] auto all_gather(To&& to, In&& in, Dim dim = {}, Site site = Site::current()) {
  const Shape shape = detail::DimLayout{to, "all_gather", site}.gathered_shape(shape_of(in), dim);
  return detail::into_new_array<ElementOf<In>>(
      to, shape, site, [&](auto& out) { return all_gather(to, in, out, dim, site); }, "all_gather");
}

}  // namespace tutti
