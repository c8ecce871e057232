#pragma once

#include <span>

#include <tutti/comm/communicator.hpp>

namespace tutti {

/// Combines every rank's `in`, element by element, into `out` on all ranks. `out` may be `in`.
template <Target To, ReadableOn<To> In, WritableOn<To> Out>
  requires SameElement<In, Out> && Reducible<ElementOf<In>>
auto all_reduce(To&& to, In&& in, Out&& out, Reduction op = sum, Site site = Site::current()) {
  using namespace detail;
  return submit(
      to, with_buffers(
              to, {.kind = Kind::all_reduce, .reduction = op, .kernel = kernel_for<To, In>(), .site = site},
              in, out));
}

/// The same in place.
template <Target To, WritableOn<To> InOut>
  requires Reducible<ElementOf<InOut>>
auto all_reduce(To&& to, InOut&& buffer, Reduction op = sum, Site site = Site::current()) {
  return all_reduce(to, buffer, buffer, op, site);
}

/// Combines one host number from every rank, such as a loss. It blocks the host on every back end.
template <Backend B, Reducible T>
[[nodiscard]] T all_reduce_value(const Communicator<B>& comm, T value, Reduction op = sum,
                                 Site site = Site::current()) {
  using namespace detail;
  const std::span one{&value, 1};
  const Op call{.kind = Kind::all_reduce,
                .origin = origin_named<"all_reduce_value">(),
                .reduction = op,
                .kernel = kernel_of<B, dtype_v<T>>(),
                .site = site};
  run_on_host(state_at(comm, site), with_buffers(comm, call, one, one));
  return value;
}

}  // namespace tutti
