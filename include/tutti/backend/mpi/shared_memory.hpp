#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>

#include <unistd.h>

#include <tutti/backend/mpi/message_transport.hpp>
#include <tutti/backend/mpi/network_id.hpp>
#include <tutti/backend/shm/transport.hpp>

// Sets up Host's transport for the ranks of a new MessageTransport, which takes the place of the rendezvous.
namespace tutti::detail::mpi {

/// An error's message without its last line, which names this rank's call.
[[gnu::cold]] inline std::string summary_of(const Error& error) {
  const std::string reason = reason_of(error);
  return reason.substr(0, reason.rfind('\n'));
}

/// Collective. Fills in the addresses and the socket. False, on all ranks, unless all can share memory.
[[gnu::cold]] inline bool find_local_members(MessageTransport& messages, shm::Members& members,
                                             const Op& op) {
  struct Location {
    std::uint64_t network;
    std::uint64_t socket;  ///< 0 if the rank will not share memory
    std::int64_t process;
  };
  // All ranks exchange in any case, since that connects the tree which follows their machines.
  try {
    if (members.info.size <= shm::max_ranks && !env_flag("TUTTI_SHM_DISABLE"))
      members.own_socket = messages.runtime().local_socket();
  } catch (const BackendError&) {  // NOLINT(bugprone-empty-catch): messages need no socket
  }
  const Location own{network_id(), members.own_socket ? members.own_socket->name() : 0, ::getpid()};
  for (const Location& peer : messages.exchange(op, own)) {
    if (peer.network != own.network || peer.socket == 0) return false;
    members.addresses.push_back({peer.socket, static_cast<int>(peer.process)});
  }
  return true;
}

/// Collective. Null, on all ranks, if they span machines or the system refuses one of them the memory.
/// `members` has as yet no addresses and no socket.
[[gnu::cold]] inline std::unique_ptr<shm::ShmTransport> try_to_share_memory(MessageTransport& messages,
                                                                            shm::Members members,
                                                                            const Op& op) {
  if (!find_local_members(messages, members, op)) return nullptr;
  const int ranks = members.info.size;
  const std::size_t bytes = shm::ShmLayout::bytes_for(ranks);
  shm::OfferedMemory offered;
  try {
    if (members.info.rank == 0) offered.create(bytes, ranks);
  } catch (const BackendError&) {
    if (ranks == 1) return nullptr;
  }
  const DescriptorLocator locator = messages.exchange(op, offered.locator())[0];
  if (ranks > 1 && locator.socket == 0) return nullptr;
  try {
    if (members.info.rank != 0) offered.memory = shm::fetch_memory(members, nullptr, locator, bytes, op);
    return std::make_unique<shm::ShmTransport>(
        std::move(members), std::move(offered.memory), offered.server ? &*offered.server : nullptr,
        shm::ShmTransport::Creation{op, nullptr, messages.checks_order()});
  } catch (const BackendError&) {  // all ranks throw or none does
    return nullptr;
  } catch (const PeerError&) {
    return nullptr;
  } catch (const TimeoutError& error) {
    messages.fail({ErrorKind::timeout, summary_of(error)});
    throw;
  }
}

}  // namespace tutti::detail::mpi
