#pragma once

#include <concepts>
#include <string_view>

#include <tutti/comm/comm_state.hpp>

namespace tutti::detail {

/// Runs a step that allocates or copies on the way to a launch. If it fails, the peers get a PeerError and do
/// not wait for that launch.
template <Backend B, std::invocable Step>
decltype(auto) allocating_step(const CommState<B>& comm, std::string_view what, const Site& site, Step step) {
  try {
    return comm.collective_step(what, site, step);
  } catch (const BackendError& error) {
    comm.fail_for_own_error(reason_of(error));
    throw;
  }
}

}  // namespace tutti::detail
