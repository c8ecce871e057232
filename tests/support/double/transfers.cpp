#include <algorithm>
#include <deque>
#include <map>

#include "kernels.hpp"

namespace doubled {
namespace {

/// The sends to one peer, or the receives from it.
class TransferQueue {
 public:
  void add(const Call& call) { calls_.push_back(&call); }
  bool finished() const { return calls_.empty(); }

  /// Does what can be done without waiting. Returns whether that was anything.
  bool advance(Fabric& fabric) {
    const auto peer = static_cast<std::size_t>(calls_.front()->root);
    const auto step = calls_.front()->kind == Kind::send ? &TransferQueue::post : &TransferQueue::take;
    bool advanced = false;
    while (!finished() && (this->*step)(fabric, peer)) advanced = true;
    if (advanced) {
      fabric.state(peer).doorbell.increment();
      fabric.state(peer).doorbell.wake_sleepers();
    }
    return advanced;
  }

 private:
  std::size_t chunk_size(const Region& buffer) const {
    return std::min(Fifo::chunk_bytes, buffer.size - moved_);
  }

  // Even an empty message is one chunk, so it needs its receive.
  void finish_chunk(const Region& buffer) {
    moved_ += chunk_size(buffer);
    if (moved_ < buffer.size) return;
    calls_.pop_front();
    moved_ = 0;
  }

  bool post(Fabric& fabric, std::size_t peer) {
    Fifo& fifo = fabric.channel(fabric.rank, peer).fifo;
    if (fifo.size() == Fifo::steps) return false;
    const Region& in = calls_.front()->in;
    const std::size_t step = fifo.posted.load() % Fifo::steps;
    fifo.message_bytes[step] = in.size;
    std::copy_n(in.data() + moved_, chunk_size(in), fifo.chunks[step]);
    fifo.posted.increment();
    finish_chunk(in);
    return true;
  }

  bool take(Fabric& fabric, std::size_t peer) {
    Fifo& fifo = fabric.channel(peer, fabric.rank).fifo;
    if (fifo.size() == 0) return false;
    // Between hosts the buffer is the sender's, and a thread of its communicator moves the data.
    if (!fabric.shares_host(peer) && !fabric.exists(peer)) return false;
    const Region& out = calls_.front()->out;
    const std::size_t step = fifo.taken.load() % Fifo::steps;
    if (fifo.message_bytes[step] == out.size) {
      std::copy_n(fifo.chunks[step], chunk_size(out), out.data() + moved_);
    } else {
      std::fill_n(out.data() + moved_, chunk_size(out), garbage);
    }
    fifo.taken.increment();
    finish_chunk(out);
    return true;
  }

  std::deque<const Call*> calls_;
  std::size_t moved_ = 0;  // The bytes of the first call, so far.
};

}  // namespace

void run_transfers(Fabric& fabric, std::span<const Call> calls) {
  std::map<std::pair<Kind, int>, TransferQueue> queues;
  for (const Call& call : calls) queues[{call.kind, call.root}].add(call);

  Counter& doorbell = fabric.state(fabric.rank).doorbell;
  while (!queues.empty()) {
    fabric.abort.check();
    const std::uint32_t rings = doorbell.load();  // Read first, so that a later ring cuts the sleep short.
    bool advanced = false;
    for (auto& [direction, queue] : queues) advanced |= queue.advance(fabric);
    std::erase_if(queues, [](const auto& entry) { return entry.second.finished(); });
    if (!advanced) doorbell.sleep(rings, fabric.abort);
  }
}

}  // namespace doubled
