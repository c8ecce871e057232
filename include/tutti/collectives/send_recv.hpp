#pragma once

#include <tutti/comm/submit.hpp>

namespace tutti {

/// Sends `buffer` to the next `recv` from this rank on `peer`, which must have its size and dtype.
/// It may wait for that `recv`, so sends and receives that depend on each other belong in one Group.
template <Target To, ReadableOn<To> In>
auto send(To&& to, In&& buffer, int peer, Site site = Site::current()) {
  using namespace detail;
  Op op = with_buffers(to, {.kind = Kind::send, .root = peer, .site = site}, buffer, buffer);
  op.out = {};
  return submit(to, op);
}

/// Fills `buffer` from the next `send` to this rank on `peer`.
template <Target To, WritableOn<To> Out>
auto recv(To&& to, Out&& buffer, int peer, Site site = Site::current()) {
  using namespace detail;
  Op op = with_buffers(to, {.kind = Kind::recv, .root = peer, .site = site}, buffer, buffer);
  op.in = {};
  return submit(to, op);
}

}  // namespace tutti
