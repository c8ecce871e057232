#include "connections.hpp"

#include <bit>

namespace doubled {
namespace {

/// A launch that all-reduces this much takes a second algorithm. NCCL's threshold depends on the machine.
constexpr std::size_t second_algorithm_bytes = std::size_t{1} << 20;

enum Phase { setup, barrier };

// A handshake message is a set of these: the directions that its sender is connecting.
constexpr unsigned sending = 1;
constexpr unsigned receiving = 2;

constexpr unsigned mirrored(unsigned directions) {
  return ((directions & sending) != 0 ? receiving : 0) | ((directions & receiving) != 0 ? sending : 0);
}

/// One rank's part in a handshake with one peer.
struct Handshake {
  std::size_t peer;
  unsigned directions;
  bool one_tag;  ///< whether both directions use the same queues

  HandshakeQueue& queue(Channel& channel, Phase phase, unsigned of_sender) const {
    return channel.handshakes[phase][one_tag || of_sender == sending ? 0 : 1];
  }

  void post(Fabric& fabric, Phase phase) const {
    HandshakeQueue& out = queue(fabric.channel(fabric.rank, peer), phase, directions);
    out.messages[out.posted.load()] = directions;
    out.posted.increment();
    out.posted.wake_sleepers();
  }

  unsigned take(Fabric& fabric, Phase phase) const {
    HandshakeQueue& in = queue(fabric.channel(peer, fabric.rank), phase, mirrored(directions));
    while (in.posted.load() == in.taken) in.posted.sleep(in.taken, fabric.abort);
    return in.messages[in.taken++];
  }

  void check(unsigned of_peer) const {
    if (std::popcount(of_peer) > std::popcount(directions)) {
      throw NcclError{ncclInternalError, "Message truncated : the peer connects both directions at once"};
    }
    if (of_peer == directions && of_peer != mirrored(directions)) {
      throw NcclError{ncclUnhandledCudaError, "an illegal memory access: both ranks connect one direction"};
    }
  }
};

/// The handshakes with the ranks `distance` after and before this one. If they are one rank, there is one.
std::vector<Handshake> handshakes_at(const Fabric& fabric, const Connections& added, std::size_t distance) {
  const std::size_t to = (fabric.rank + distance) % fabric.size;
  const std::size_t from = (fabric.rank + fabric.size - distance) % fabric.size;
  const unsigned sends = added.sends.contains(to) ? sending : 0;
  const unsigned receives = added.receives.contains(from) ? receiving : 0;
  std::vector<Handshake> handshakes;
  if (to == from) {
    handshakes = {{to, sends | receives, true}};
  } else {
    handshakes = {{to, sends, false}, {from, receives, false}};
  }
  std::erase_if(handshakes, [](const Handshake& handshake) { return handshake.directions == 0; });
  return handshakes;
}

bool connects_at_init() {
  return setting("NCCL_CUMEM_ENABLE", 1) == 0 || setting("NCCL_RUNTIME_CONNECT", 1) == 0;
}

}  // namespace

Connections Connections::add(std::span<const Call> collectives, std::span<const Call> transfers, int rank) {
  Connections added;
  for (const Call& call : transfers) {
    const auto direction = call.kind == Kind::send ? &Connections::sends : &Connections::receives;
    const auto peer = static_cast<std::size_t>(call.root);
    if (call.root != rank && (this->*direction).insert(peer).second) (added.*direction).insert(peer);
  }
  std::size_t reduced = 0;
  for (const Call& call : collectives) reduced += call.kind == Kind::all_reduce ? call.in.size : 0;
  for (const Call& call : collectives) {
    if (call.on_windows()) continue;
    const std::size_t algorithm = call.kind == Kind::all_reduce && reduced >= second_algorithm_bytes ? 1 : 0;
    if (algorithms.insert(algorithm).second && !connects_at_init()) added.algorithms.insert(algorithm);
  }
  return added;
}

void connect_peers(Fabric& fabric, const Connections& added) {
  for (const Phase phase : {setup, barrier}) {
    for (std::size_t distance = 1; distance < fabric.size; ++distance) {
      const std::vector<Handshake> handshakes = handshakes_at(fabric, added, distance);
      for (const Handshake& handshake : handshakes) handshake.post(fabric, phase);
      for (const Handshake& handshake : handshakes) handshake.check(handshake.take(fabric, phase));
    }
  }
}

void connect_algorithms(Fabric& fabric, const Connections& added) {
  for (const std::size_t algorithm : added.algorithms) fabric.hosts.barrier({Kind::connect, algorithm});
}

bool disconnect(Fabric& fabric) {
  RankState& own = fabric.state(fabric.rank);
  own.closed = true;
  bool uses_network = false;
  for (std::size_t peer = 0; peer < fabric.size; ++peer) {
    uses_network = uses_network || !fabric.shares_host(peer);
    const auto awaited = [&] {
      if (fabric.state(peer).closed || !fabric.exists(peer)) return false;
      if (!fabric.shares_host(peer)) return fabric.channel(fabric.rank, peer).fifo.size() > 0;
      return fabric.state(peer).process != own.process;  // One thread may destroy all of a process's ranks.
    };
    while (awaited()) std::this_thread::sleep_for(std::chrono::milliseconds{2});
  }
  return uses_network;
}

}  // namespace doubled
