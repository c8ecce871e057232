#pragma once

#include <tutti/collectives/dim_layout.hpp>
#include <tutti/collectives/missing_dim.hpp>
#include <tutti/collectives/result.hpp>

namespace tutti {

/// Cuts `in` into equal parts and sends each to its rank, and joins what arrives, in rank order, into `out`.
/// `out` may be `in`.
template <Target To, ReadableOn<To> In, WritableOn<To> Out>
  requires SameElement<In, Out>
auto all_to_all(To&& to, In&& in, Out&& out, Site site = Site::current()) {
  using namespace detail;
  return submit(to, with_buffers_end_to_end(to, {.kind = Kind::all_to_all, .site = site}, in, out));
}

/// The same in place.
template <Target To, WritableOn<To> InOut>
auto all_to_all(To&& to, InOut&& buffer, Site site = Site::current()) {
  return all_to_all(to, buffer, buffer, site);
}

/// Cuts one dimension of `in`'s shape and joins another, as from a shard of the sequence to one of the heads.
template <Target To, ReadableOn<To> In, WritableOn<To> Out>
  requires SameElement<In, Out>
auto all_to_all(To&& to, In&& in, Out&& out, Dim cut, Dim join, Site site = Site::current()) {
  using namespace detail;
  Op op = with_buffers(to, {.kind = Kind::all_to_all, .site = site}, in, out);
  const DimLayout layout{to, "all_to_all", site};
  const Shape shape = shape_of(in);
  layout.expect_true_shape(op, shape);
  const Shape part = layout.scattered_shape(shape, cut);
  layout.expect_output(shape_of(out), layout.gathered_shape(part, join), join);
  op.in.rows = layout.rows(part, cut);
  op.out.rows = layout.rows(part, join);
  op.shape = layout.packed(shape, cut, join);
  return submit(to, op);
}

/// The same into a new Array, or on an asynchronous target a Future of one.
template <Target To, ReadableOn<To> In>
[[nodiscard]] auto all_to_all(To&& to, In&& in, Dim cut, Dim join, Site site = Site::current()) {
  const detail::DimLayout layout{to, "all_to_all", site};
  return detail::into_new_array<ElementOf<In>>(
      to, layout.gathered_shape(layout.scattered_shape(shape_of(in), cut), join), site,
      [&](auto& out) { return all_to_all(to, in, out, cut, join, site); }, "all_to_all");
}

}  // namespace tutti
