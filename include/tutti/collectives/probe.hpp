#pragma once

#include <tutti/comm/communicator.hpp>

namespace tutti {

/// A back end that has `probe`: `Host`.
template <class B>
concept ProbingBackend = Backend<B> && detail::ProbingEngine<typename B::Engine>;

/// Tells what a `send` to `peer` or a `recv` from it would find, once this rank's asynchronous calls on
/// `comm` have finished. It does not wait for `peer`, so polling it for each rank receives from any source.
template <ProbingBackend B>
[[nodiscard]] PeerStatus probe(const Communicator<B>& comm, int peer, Site site = Site::current()) {
  detail::CommState<B>& state = detail::state_at(comm, site);
  if (!state.info().has(peer))
    state.info().refuse("probe", site, {"there is no rank ", peer, " among ", comm.size()});
  const typename detail::CommState<B>::CallGuard guard{state, "probe", site};
  const PeerStatus status = state.engine().probe(peer);
  state.check("probe", site);
  return status;
}

}  // namespace tutti
