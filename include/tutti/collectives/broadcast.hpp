#pragma once

#include <tutti/comm/submit.hpp>

namespace tutti {

/// Copies `in` on `root` to `out` on all ranks. `in` may be `out`. Elsewhere it may be empty.
template <Target To, ReadableOn<To> In, WritableOn<To> Out>
  requires SameElement<In, Out>
auto broadcast(To&& to, In&& in, Out&& out, int root, Site site = Site::current()) {
  using namespace detail;
  return submit(to, with_buffers(to, {.kind = Kind::broadcast, .root = root, .site = site}, in, out));
}

/// The same in place.
template <Target To, WritableOn<To> InOut>
auto broadcast(To&& to, InOut&& buffer, int root, Site site = Site::current()) {
  return broadcast(to, buffer, buffer, root, site);
}

}  // namespace tutti
