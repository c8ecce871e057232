#pragma once

#include <memory>
#include <utility>
#include <vector>

#include <tutti/bootstrap/caller_store.hpp>
#include <tutti/bootstrap/job_config.hpp>
#include <tutti/bootstrap/local_world.hpp>
#include <tutti/comm/communicator.hpp>

// Starting inside another program, which has its own threads or its own store, with no launcher or port.
namespace tutti {

/// A back end whose ranks tutti itself brings together: `Host` and `Nccl`. `Mpi` gets its ranks from MPI.
template <class B>
concept RendezvousBackend = Backend<B> && detail::RendezvousEngine<typename B::Engine>;

/// `init` for ranks that meet through `store`, and so need no address or port. They give the same
/// `Options::name`, and worlds that start at the same time in one store need different ones. Only the calling
/// thread uses the store, and only until this returns, except that at the timeout another thread ends a `get`
/// by setting its key.
template <RendezvousBackend B, KeyValueStore Store>
[[nodiscard]] Communicator<B> init(Store&& store, const Options& options = {}, Site site = Site::current()) {
  detail::expect_valid(options, "init", site);
  if (!options.address.empty() || options.port)
    detail::refuse("init", site, {"ranks that meet through a store take no Options::address or port"});
  return detail::local_step("init", site, [&] {
    detail::CallerStore exchange{std::addressof(store)};
    return Communicator<B>{B::Engine::connect(detail::JobConfig{options, site, &exchange}, options, site)};
  });
}

/// All `ranks` communicators of a new world in this process, by rank. It reads no launcher's variables, and
/// no other process or world can join it. On `Nccl`, rank i has device i. Each may go to a thread, or one
/// thread may drive them all in a `Group`, through `with`.
template <RendezvousBackend B>
[[nodiscard]] std::vector<Communicator<B>> init_all(int ranks, const Options& options = {},
                                                    Site site = Site::current()) {
  constexpr const char* call = "init_all";
  detail::expect_valid(options, call, site);
  if (options.rank || options.size || options.device || options.port || !options.address.empty())
    detail::refuse(call, site, {"it takes no Options::rank, size, device, address or port"});
  if (ranks < 1 || ranks > detail::max_world_size)
    detail::refuse(call, site,
                   {"the number of ranks is ", ranks, ", but must be from 1 to ", detail::max_world_size});
  if constexpr (detail::MultiDeviceEngine<typename B::Engine>) {
    if (const int devices = B::Engine::device_count(); ranks > devices)
      detail::refuse(call, site, {ranks, " ranks need a device each, but there are ", devices});
  }
  return detail::local_step(call, site, [&] {
    using Engine = std::unique_ptr<typename B::Engine>;
    std::vector<Engine> engines(detail::to_size(ranks));
    const auto connect = [](void* all, const detail::JobConfig& job, const Options& own, const Site& at) {
      static_cast<Engine*>(all)[job.rank] = B::Engine::connect(job, own, at);
    };
    detail::connect_local_world(ranks, options, connect, engines.data(), site);
    std::vector<Communicator<B>> world;
    for (Engine& engine : engines) world.emplace_back(std::move(engine));
    return world;
  });
}

}  // namespace tutti
