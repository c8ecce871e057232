#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include <tutti/backend/shm/handover.hpp>
#include <tutti/bootstrap/rendezvous.hpp>

namespace tutti::detail::shm {

/// What the ranks of a job know once they have met.
struct World {
  Members members;
  DescriptorLocator locator;  ///< of the memory that rank 0 offers
};

/// Host's part in the rendezvous. A rank that cannot open its socket, or create the memory, takes part all
/// the same, so that all ranks throw at once.
[[gnu::cold]] inline World meet_world(JobConfig job, OfferedMemory& offered, const Site& site) {
  if (job.size > max_ranks)
    refuse("init", site,
           {job.size_source, " is ", job.size, ", but Host takes at most ", max_ranks, " ranks"});
  if (job.one_machine == false || (!job.one_machine && is_another_machine(job.master))) {
    refuse("init", site,
           {"this job spans machines, but tutti::Host shares memory on one; use tutti::Mpi for CPUs or "
            "tutti::Nccl for GPUs, or start all ranks here"});
  }
  job.one_machine = true;

  std::shared_ptr<const LocalSocket> socket;
  std::string own_error;
  try {
    if (job.size > 1) socket = std::make_shared<LocalSocket>();
    if (job.rank == 0) offered.create(ShmLayout::bytes_for(job.size), job.size);
  } catch (const BackendError& error) {
    own_error = reason_of(error);
  }
  PeerInfo own;
  own.backend_data[0] = socket ? socket->name() : 0;
  RendezvousResult met = run_rendezvous(job, own, text({bytes_of(offered.locator()), own_error}), site);

  ByteReader from_root{met.root_payload};
  World world{{std::move(met.info), {}, std::move(socket)}, from_root.take<DescriptorLocator>()};
  const CommInfo& info = world.members.info;
  if (!own_error.empty()) info.raise(ErrorKind::backend, "init", site, {own_error});
  for (int rank = 0; rank < info.size; ++rank) {
    const PeerInfo& peer = met.peers[to_size(rank)];
    const bool lacks_socket = info.size > 1 && peer.backend_data[0] == 0;
    const std::string_view error = rank == 0      ? from_root.rest()
                                   : lacks_socket ? "cannot open a Unix socket"
                                                  : "";
    if (!error.empty())
      info.raise(ErrorKind::peer, "init", site, {failures::cannot_go_on(info, rank, error).message});
    world.members.addresses.push_back({peer.backend_data[0], peer.process});
  }
  return world;
}

}  // namespace tutti::detail::shm
