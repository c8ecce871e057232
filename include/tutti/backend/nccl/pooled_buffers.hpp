#pragma once

#include <array>
#include <memory>
#include <mutex>
#include <string_view>

#include <tutti/backend/nccl/graph_blocks.hpp>
#include <tutti/backend/nccl/stream_id.hpp>
#include <tutti/comm/holds.hpp>

// `MemoryBuffer::get` with no target gives all streams the same block, since it is told of none. Work on two
// streams would overwrite each other's data there. So an event is recorded behind each call on such a block,
// and a call on another stream is refused while that event is pending, if it can be for another request: one
// has come since, or the results of several are alive. A graph has no stream until it is replayed, so a
// captured call is not checked; it keeps its blocks alive, whichever `get` gave them.
namespace tutti::detail::nccl {

/// Does both for the two buffers of one call.
class PooledBuffers {
 public:
  /// Whether a call needs this class at all.
  [[gnu::always_inline]] static bool may_apply_to(const Op& op, cudaStream_t stream) {
    return (Block::may_contain(op.in) || Block::may_contain(op.out)) &&
           (Block::may_have_history(op.in) || Block::may_have_history(op.out) ||
            (can_be_captured(stream) && is_capturing(stream)));
  }

  /// `stream` is the one that the call was made on.
  PooledBuffers(const Region& in, const Region& out, cudaStream_t stream, int device, GraphBlocks& of_graphs)
      : device_{device}, of_graphs_{of_graphs} {
    if (!Block::may_contain(in) && !Block::may_contain(out)) return;
    is_captured_ = can_be_captured(stream) && is_capturing(stream);
    blocks_ = {find(in), find(out)};
    if (!is_captured_ && (blocks_[0] || blocks_[1]))
      stream_ = identify_stream(stream == nullptr ? cudaStreamLegacy : stream, device);
  }

  /// Before the call is enqueued. Throws if another stream may be using one for another request.
  void check(const CommInfo& info, std::string_view what, const Site& site) const {
    for (const auto& block : blocks_) {
      if (!block || is_captured_ || !is_in_use_elsewhere(*block->history())) continue;
      info.refuse(what, site,
                  {"the pool's ", in_quotes(block->history()->name),
                   " is still in use on another stream; get it with MemoryBuffer::get(comm.on(stream), name, "
                   "shape), which gives each stream its own, or use one name for each stream"});
    }
  }

  /// After it has been enqueued on `stream`, which for an asynchronous call is the side stream.
  void record(cudaStream_t stream) const {
    for (const auto& block : blocks_) {
      if (!block) continue;
      const DeviceScope scope{device_};
      if (is_captured_) {
        of_graphs_.keep(block, stream);
        continue;
      }
      StreamHistory& history = *block->history();
      const std::lock_guard lock{history.mutex};
      history.has_new_request = false;
      history.stream = stream_;
      if (!history.event) history.event = make_event();
      expect(cudaEventRecord(static_cast<cudaEvent_t>(history.event.get()), stream), "record an event");
    }
  }

 private:
  static bool can_be_captured(cudaStream_t stream) { return stream != cudaStreamLegacy; }

  [[nodiscard]] std::shared_ptr<Block> find(const Region& buffer) const {
    if (is_captured_) return Block::find(buffer);
    std::shared_ptr<Block> block = Block::may_have_history(buffer) ? Block::find(buffer) : nullptr;
    return block && block->history() != nullptr ? block : nullptr;
  }

  [[nodiscard]] bool is_in_use_elsewhere(StreamHistory& history) const {
    const std::lock_guard lock{history.mutex};
    if (!history.event || history.stream == stream_ ||
        (!history.has_new_request && history.live_requests < 2))
      return false;
    const DeviceScope scope{device_};
    const RelaxedCapture relaxed;
    return cudaEventQuery(static_cast<cudaEvent_t>(history.event.get())) == cudaErrorNotReady;
  }

  std::array<std::shared_ptr<Block>, 2> blocks_;
  int device_;
  GraphBlocks& of_graphs_;
  bool is_captured_ = false;
  StreamId stream_{};
};

}  // namespace tutti::detail::nccl
