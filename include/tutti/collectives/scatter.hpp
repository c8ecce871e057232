#pragma once

#include <cstdint>
#include <cstring>
#include <string>

#include <tutti/collectives/dim_layout.hpp>
#include <tutti/collectives/host_broadcast.hpp>
#include <tutti/collectives/missing_dim.hpp>
#include <tutti/collectives/result.hpp>

namespace tutti {

/// Cuts `in` on `root` into equal parts, and gives each rank its own in `out`. On `root`, `out` may be its
/// own part of `in`. Elsewhere `in` may be empty.
template <Target To, ReadableOn<To> In, WritableOn<To> Out>
  requires SameElement<In, Out>
auto scatter(To&& to, In&& in, Out&& out, int root, Site site = Site::current()) {
  using namespace detail;
  return submit(to,
                with_buffers_end_to_end(to, {.kind = Kind::scatter, .root = root, .site = site}, in, out));
}

/// The same along a dimension of `in`'s shape.
template <Target To, ReadableOn<To> In, WritableOn<To> Out>
  requires SameElement<In, Out>
auto scatter(To&& to, In&& in, Out&& out, int root, Dim dim, Site site = Site::current()) {
  using namespace detail;
  const Op op = with_buffers(to, {.kind = Kind::scatter, .root = root, .site = site}, in, out);
  return submit(to, DimLayout{to, "scatter", site}.with_scatter_dim(op, shape_of(in), shape_of(out), dim));
}

/// The same into a new Array, or on an asynchronous target a Future of one. Only `root` knows the shape, so
/// the call blocks the host to learn it. If the root's input is bad, every rank gets the ArgumentError.
template <detail::Unrecorded To, ReadableOn<To> In>
[[nodiscard]] auto scatter(To&& to, In&& in, int root, Dim dim = {}, Site site = Site::current()) {
  using namespace detail;
  using T = ElementOf<In>;
  const HostBroadcast shape_broadcast{state_at(to, site), root, origin_named<"scatter">(), site};
  const std::string extents = shape_broadcast.run(name_of(dtype_v<T>), [&] {
    const DimLayout layout{to, "scatter", site};
    layout.expect_true_shape(validate_early(to, origin_named<"scatter">(), site, in), shape_of(in));
    const Shape part = layout.scattered_shape(shape_of(in), dim);
    return std::string(reinterpret_cast<const char*>(part.begin()), part.size() * sizeof(std::int64_t));
  });
  Shape part;
  while (part.size() < extents.size() / sizeof(std::int64_t)) part.push_back(0, site);
  std::memcpy(part.begin(), extents.data(), part.size() * sizeof(std::int64_t));
  return into_new_array<T>(
      to, part, site, [&](auto& out) { return scatter(to, in, out, root, dim, site); }, "scatter");
}

}  // namespace tutti
