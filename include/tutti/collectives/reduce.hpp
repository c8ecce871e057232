#pragma once

#include <tutti/comm/submit.hpp>

namespace tutti {

/// Combines every rank's `in`, element by element, into `out` on `root`.
/// `out` may be `in`. Elsewhere it is not touched, and may be empty.
template <Target To, ReadableOn<To> In, WritableOn<To> Out>
  requires SameElement<In, Out> && Reducible<ElementOf<In>>
auto reduce(To&& to, In&& in, Out&& out, int root, Reduction op = sum, Site site = Site::current()) {
  using namespace detail;
  const Op call{
      .kind = Kind::reduce, .reduction = op, .root = root, .kernel = kernel_for<To, In>(), .site = site};
  return submit(to, with_buffers(to, call, in, out));
}

/// The same in place.
template <Target To, WritableOn<To> InOut>
  requires Reducible<ElementOf<InOut>>
auto reduce(To&& to, InOut&& buffer, int root, Reduction op = sum, Site site = Site::current()) {
  return tutti::reduce(to, buffer, buffer, root, op, site);
}

}  // namespace tutti
