#pragma once

// What the tests of the Nccl back end share.

#include <cstdlib>
#include <functional>
#include <string>
#include <thread>

#include "faults/faults.hpp"
#include "support/targets.hpp"

namespace support {

/// How the ranks of a test reach each other.
enum class Network {
  shared_memory,
  sockets,       ///< tutti uses no shared memory
  loopback,      ///< nor does NCCL: each rank claims to be a host of its own
  hosts_of_two,  ///< each pair of ranks claims to be a host
};

/// For a rank, before it starts.
inline void use(Network network) {
  if (network == Network::sockets) setenv("TUTTI_SHM_DISABLE", "1", 1);
  if (network != Network::loopback && network != Network::hosts_of_two) return;
  const int rank = tutti::detail::JobConfig{{}}.rank;
  setenv("NCCL_HOSTID", ("host-" + std::to_string(network == Network::loopback ? rank : rank / 2)).c_str(),
         1);
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
  setenv("NCCL_NET", "Socket", 1);
}

/// `on_world` over that network, with no timeout to speak of.
inline void on_network(Network network, int ranks, const std::function<void(Comm&)>& body,
                       const tutti::TestOptions& test = {}, tutti::Site site = tutti::Site::current()) {
  CAPTURE(network);
  const auto with_world = [&] {
    use(network);
    Comm world = start(faults::with_long_timeout());
    body(world);
  };
  tutti::on_ranks(ranks, with_world, test, site);
}

/// Collective. Makes first contact, so that small calls no longer block the host until the peers make them.
inline void connect(const Comm& comm) {
  auto parts = upload(comm, Ints(ranks_of(comm)));
  auto received = unwritten(comm, ranks_of(comm));
  tutti::all_reduce(comm, parts);
  tutti::broadcast(comm, parts, 0);
  tutti::all_to_all(comm, parts, received);
  tutti::barrier(comm);
}

/// What a raw NCCL call on `comm` that returned `result` comes to, be the communicator blocking or not.
inline ncclResult_t completed(const Comm& comm, ncclResult_t result) {
  while (result == ncclInProgress)
    REQUIRE(ncclCommGetAsyncError(comm.native_handle(), &result) == ncclSuccess);
  return result;
}

/// Fails the test unless `comm` fails soon with an `Expected` whose message holds `parts`.
template <std::derived_from<tutti::Error> Expected>
void check_fails_soon(const Comm& comm, std::initializer_list<std::string_view> parts = {},
                      tutti::Site site = tutti::Site::current()) {
  const auto has_failed = [&] {
    comm.check();
    return false;
  };
  check_throws<Expected>([&] { faults::eventually(has_failed); }, parts, site);
}

/// Keeps what is enqueued on `stream` from now on from starting until one rank has arrived at `gate`.
inline void hold_until(const faults::Gate& gate, cudaStream_t stream) {
  const auto wait = [](void* opened) { static_cast<const faults::Gate*>(opened)->await(1); };
  REQUIRE(cudaLaunchHostFunc(stream, wait, const_cast<faults::Gate*>(&gate)) == cudaSuccess);
}

/// An executable CUDA graph of what `calls` enqueues on `stream`.
class CapturedGraph {
 public:
  CapturedGraph(cudaStream_t stream, const std::function<void()>& calls) {
    cudaGraph_t graph = nullptr;
    REQUIRE(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal) == cudaSuccess);
    calls();
    REQUIRE(cudaStreamEndCapture(stream, &graph) == cudaSuccess);
    REQUIRE(cudaGraphInstantiateWithFlags(&executable_, graph, 0) == cudaSuccess);
    REQUIRE(cudaGraphDestroy(graph) == cudaSuccess);
  }
  CapturedGraph(const CapturedGraph&) = delete;
  CapturedGraph& operator=(const CapturedGraph&) = delete;
  ~CapturedGraph() { cudaGraphExecDestroy(executable_); }

  void launch(cudaStream_t stream) const { REQUIRE(cudaGraphLaunch(executable_, stream) == cudaSuccess); }

 private:
  cudaGraphExec_t executable_ = nullptr;
};

}  // namespace support
