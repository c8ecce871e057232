#pragma once

#include <tutti/comm/communicator.hpp>

namespace tutti {

/// Waits for all ranks. On a communicator it blocks the host; on any other target it only orders the stream.
template <Target To>
auto barrier(To&& to, Site site = Site::current()) {
  const detail::Op op{.kind = detail::Kind::barrier, .site = site};
  if constexpr (detail::Blocking<To>) {
    detail::run_on_host(detail::state_at(to, site), op);
  } else {
    return detail::submit(to, op);
  }
}

}  // namespace tutti
