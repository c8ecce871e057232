#pragma once

#include <algorithm>
#include <cstddef>
#include <utility>
#include <vector>

#include <tutti/backend/nccl/device_memory.hpp>
#include <tutti/backend/nccl/float8_extremes.hpp>
#include <tutti/backend/nccl/per_capture.hpp>
#include <tutti/core/op.hpp>

namespace tutti::detail::nccl {

/// A communicator's scratch memory, for what NCCL cannot do in the user's buffers. It grows to the largest
/// launch, and is freed with the communicator: freeing would synchronise, and graphs may refer to it.
class StagingBuffer {
 public:
  StagingBuffer(int device, int ranks) : device_{device}, ranks_{to_size(ranks)} { grow(eager_, 0); }

  /// NCCL takes only contiguous parts, no all-to-all in place, and has no barrier.
  TUTTI_FORCE_INLINE static bool is_needed_for(const Op& op) {
    return op.in.rows != 1 || op.out.rows != 1 || op.kind == Kind::barrier ||
           (op.kind == Kind::all_to_all && op.in.data == op.out.data) || is_compared_as_float16(op);
  }

  /// Whether `unpack` writes the output.
  static bool stages_output(const Op& op) { return op.out.rows != 1 || is_compared_as_float16(op); }

  /// The last launch's leases end.
  void begin_launch() {
    eager_.used = 0;
    captured_.for_each([](Arena& arena) { arena.used = 0; });
  }

  /// Memory that `stream` may use from now until `release`.
  Region lease(std::size_t bytes, cudaStream_t stream) {
    // A graph keeps the addresses that it captured, so it shares them with no other graph or call.
    Arena* const of_capture = captured_.find(stream);
    Arena& arena = of_capture != nullptr ? *of_capture : eager_;
    if (of_capture == nullptr) await_release(stream);
    const std::size_t padded = (bytes + 255) / 256 * 256;
    if (padded > arena.bytes - arena.used) grow(arena, arena.used + padded);
    return {arena.data + std::exchange(arena.used, arena.used + padded), bytes};
  }

  void release(cudaStream_t stream) const {
    if (is_capturing(stream)) return;
    await_release(stream);  // the one event must come to stand for every stream of the launch
    expect(cudaEventRecord(released_.get(), stream), "record an event");
  }

  /// Enqueues what comes before NCCL's call, and returns that call.
  Op pack(const Op& op, cudaStream_t stream) {
    Op staged = op;
    if (op.kind == Kind::barrier) {
      staged.in = staged.out = lease(1, stream);
      enqueue_copy({.to = staged.in.data, .width = 1}, stream);
    } else if (op.in.rows != 1 || (op.kind == Kind::all_to_all && op.in.data == op.out.data)) {
      staged.in = lease(op.in.bytes, stream);
      rearrange(op.in, staged.in, true, stream);
    }
    if (op.out.rows != 1) staged.out = lease(op.out.bytes, stream);
    if (is_compared_as_float16(op)) {
      const Region narrow = std::exchange(staged.in, lease(2 * op.in.bytes, stream));
      widen_to_float16(narrow, staged.in, stream);
      if (op.out.bytes != 0) staged.out = lease(2 * op.out.bytes, stream);
      staged.dtype = DType::float16;
    }
    return staged;
  }

  /// Enqueues what comes after it, which must wait until NCCL's group has ended.
  void unpack(const Op& op, const Op& staged, cudaStream_t stream) const {
    if (op.out.rows != 1) rearrange(op.out, staged.out, false, stream);
    if (is_compared_as_float16(op)) narrow_from_float16(staged.out, op.out, stream);
    release(stream);
  }

 private:
  struct Arena {
    std::byte* data = nullptr;
    std::size_t bytes = 0;
    std::size_t used = 0;
  };

  void await_release(cudaStream_t stream) const {
    expect(cudaStreamWaitEvent(stream, released_.get(), 0), "make a stream wait");
  }

  void grow(Arena& arena, std::size_t bytes) {
    const std::size_t grown = std::max({bytes, 2 * arena.bytes, std::size_t{64} << 10});
    arena.data = blocks_.emplace_back(allocate_on_device(grown, device_)).get();
    arena.bytes = grown;
  }

  /// Copies between parts that are interleaved in rows and parts that follow each other.
  void rearrange(const Region& interleaved, const Region& packed, bool packing, cudaStream_t stream) const {
    const std::size_t pieces = interleaved.rows == 1 ? 1 : ranks_;
    const std::size_t pitch = interleaved.bytes / interleaved.rows;
    const std::size_t run = pitch / pieces;
    for (std::size_t piece = 0; run != 0 && piece < pieces; ++piece) {
      std::byte* spread = interleaved.data + piece * run;
      std::byte* dense = packed.data + piece * run * interleaved.rows;
      enqueue_copy(packing ? Copy{dense, spread, run, interleaved.rows, run, pitch}
                           : Copy{spread, dense, run, interleaved.rows, pitch, run},
                   stream);
    }
  }

  int device_;
  std::size_t ranks_;
  std::vector<Allocation> blocks_;
  Arena eager_;
  PerCapture<Arena> captured_;
  Event released_ = make_event();
};

}  // namespace tutti::detail::nccl
