#pragma once

#include <atomic>
#include <cstddef>
#include <cstring>
#include <memory>

#include <tutti/backend/shm/peer_wait.hpp>

// A send from one window to another, of which each rank copies half; see peer_memory.hpp. The sender may be
// busy or asleep, so the receiver takes back a share that is still open when it has copied its own.
namespace tutti::detail::shm {

/// Waits for a sender that has claimed its share, which needs nothing more of this rank.
inline void wait_for_senders_share(const ShmContext& context, const Op& recv, cpu::Chunk share) try {
  const P2pRing& ring = context.layout.p2p_ring(recv.root, context.info.rank);
  PeerWait wait{context, recv, recv.root, {{recv, context.info.size}}, WakeOn::peer};
  while (ring.share.load(std::memory_order_acquire) != P2pRing::Share::written) wait.pause();
} catch (...) {
  make_private({recv.out.data + share.offset, share.bytes});
  throw;
}

/// Fills the output from the sender's `input`. False, with nothing done, unless both are contiguous and lie
/// in windows that this rank has not freed.
inline bool receive_with_sender(const ShmContext& context, const Op& recv, const Offer& input) {
  if (input.access != Offer::window || input.rows != 1) return false;
  const Offer output = context.peer_memory.offer(recv.out, 0);
  const cpu::Chunk share = senders_share(output, recv.out.bytes, 2);
  const std::shared_ptr<std::byte> from = context.peer_memory.map(recv.root, input);
  if (share.bytes == 0 || !from) return false;

  P2pRing& ring = context.layout.p2p_ring(recv.root, context.info.rank);
  std::memcpy(ring.offered_output, &output, sizeof output);
  ring.share.store(P2pRing::Share::open, std::memory_order_release);
  context.notify_peers();
  copy_around(recv.out.data, from.get(), recv.out.bytes, share);
  if (auto open = P2pRing::Share::open; ring.share.compare_exchange_strong(open, P2pRing::Share::closed)) {
    copy_chunk(recv.out.data, from.get(), recv.out.bytes, share);
  } else {
    wait_for_senders_share(context, recv, share);
  }
  return true;
}

/// For a sender whose offer awaits its answer. True if it has found its share open, and has written it.
inline bool write_senders_share(const ShmContext& context, const Op& send) {
  P2pRing& ring = context.layout.p2p_ring(context.info.rank, send.root);
  auto state = ring.share.load(std::memory_order_acquire);
  if (state != P2pRing::Share::open) return false;
  Offer output;
  std::memcpy(&output, ring.offered_output, sizeof output);
  const std::shared_ptr<std::byte> to = context.peer_memory.map(send.root, output);
  if (!to || !ring.share.compare_exchange_strong(state, P2pRing::Share::claimed)) return false;
  copy_chunk(to.get(), send.in.data, send.in.bytes, senders_share(output, send.in.bytes, 2));
  ring.share.store(P2pRing::Share::written, std::memory_order_release);
  return true;
}

}  // namespace tutti::detail::shm
