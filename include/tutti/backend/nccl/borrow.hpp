#pragma once

#include <algorithm>
#include <memory>
#include <numeric>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/backend/nccl/engine.hpp>
#include <tutti/backend/nccl/peer_info.hpp>
#include <tutti/bootstrap/peer_address.hpp>

// The ranks of a borrowed communicator have had no rendezvous, so they tell each other where they listen
// through NCCL itself.
namespace tutti::detail::nccl {

/// Every rank's PeerInfo. The call is detached, since NCCL may block in it and the handle is not tutti's to
/// abort.
inline std::vector<PeerInfo> gather_peer_infos(CommHandle& handle, const CommInfo& info, const PeerInfo& own,
                                               const Site& site) {
  const auto peers = std::make_shared<std::vector<PeerInfo>>(to_size(info.size), own);
  const std::size_t bytes = peers->size() * sizeof(PeerInfo);
  const std::shared_ptr stream = make_stream({});
  const Allocation memory = allocate_on_device(bytes, handle.device());
  const auto gathering = handle.detach(
      handle.try_lock_until(Deadline{Milliseconds::max()}),
      [=, &handle, offset = to_size(info.rank) * sizeof(PeerInfo)](ncclComm_t comm) {
        const auto copy = [&](void* to, const void* from) {
          return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream.get()) == cudaSuccess &&
                 cudaStreamSynchronize(stream.get()) == cudaSuccess;
        };
        if (!copy(memory.get(), peers->data())) return ncclUnhandledCudaError;
        const ncclResult_t result =
            handle.complete(comm, ncclAllGather(memory.get() + offset, memory.get(), sizeof(PeerInfo),
                                                ncclUint8, comm, stream.get()));
        return result != ncclSuccess || copy(peers->data(), memory.get()) ? result : ncclUnhandledCudaError;
      });
  gathering->await(Deadline{info.timeout});
  if (!gathering->done()) {
    info.raise(ErrorKind::timeout, "borrow", site,
               {"not all ranks called borrow within ", to_text(info.timeout),
                "; where one thread has several of them, or some make only raw calls, use borrow_unchecked"});
  }
  if (const auto result = static_cast<ncclResult_t>(gathering->result()); result != ncclSuccess)
    info.raise(ErrorKind::backend, "borrow", site, {"NCCL failed in borrow: ", explain(result)});
  return *peers;
}

TUTTI_INLINE std::unique_ptr<Engine> Engine::borrow(ncclComm_t comm, bool checked, const Options& options,
                                                    const Site& site) {
  if (comm == nullptr) refuse("borrow", site, {"the ncclComm_t is null"});
  expect_matching_library();
  CommInfo info{.id = hash_of(launch_id()),
                .name = options.name.empty() ? "borrowed" : options.name,
                .timeout = timeout_of(options)};
  int device = 0;
  for (const ncclResult_t result : {ncclCommUserRank(comm, &info.rank), ncclCommCount(comm, &info.size),
                                    ncclCommCuDevice(comm, &device)}) {
    if (result != ncclSuccess) raise(ErrorKind::backend, {"cannot borrow the ncclComm_t: ", explain(result)});
  }
  info.world_ranks.resize(to_size(info.size));
  std::iota(info.world_ranks.begin(), info.world_ranks.end(), 0);
  const DeviceScope scope{device};
  const auto handle = std::make_shared<CommHandle>(device, comm);
  CommConfig config = CommConfig{}.with(options);
  if (!checked) return std::make_unique<Engine>(std::move(info), nullptr, handle, config);

  PeerInfo own = describe_this_rank(config);
  const bool one_machine = std::ranges::count(gather_peer_infos(*handle, info, own, site), own.machine,
                                              &PeerInfo::machine) == info.size;
  (one_machine ? "127.0.0.1" : address_for_peers()).copy(own.host, sizeof own.host - 1);
  if (own.host[0] == '\0') raise(ErrorKind::backend, {no_address_for_peers});
  own.nonce = random_u64();
  const auto plane = std::make_shared<ControlPlane>(one_machine, own);
  plane->peers = gather_peer_infos(*handle, info, own, site);
  for (PeerInfo& peer : plane->peers) {
    peer.host[sizeof peer.host - 1] = '\0';
    config.merge(peer);
  }
  info.id = plane->peers[0].nonce;
  auto engine = std::make_unique<Engine>(std::move(info), plane, handle, config);
  engine->map_logs(*engine->comm_, "borrow", site);
  // No rank goes on, and perhaps leaves, before all can answer requests and have mapped the logs.
  gather_peer_infos(*handle, engine->info(), own, site);
  return engine;
}

}  // namespace tutti::detail::nccl
