#pragma once

#include <memory>
#include <mutex>
#include <set>
#include <utility>

#include <tutti/backend/nccl/per_capture.hpp>
#include <tutti/comm/holds.hpp>

namespace tutti::detail::nccl {

/// Keeps the pooled blocks of captured calls alive while their graph can be replayed. CUDA forbids freeing
/// where it reports a graph's end, so they are released by a later call. Any thread may call it.
class GraphBlocks {
 public:
  /// Does nothing unless `stream` is being captured.
  void keep(std::shared_ptr<Block> block, cudaStream_t stream) {
    const std::lock_guard lock{mutex_};
    if (Blocks* const blocks = graphs_.find(stream)) blocks->insert(std::move(block));
  }

  /// Releases the blocks of the graphs that have been destroyed.
  void release_unused() {
    Blocks released;  // freed after the lock, since that waits for the device
    const std::lock_guard lock{mutex_};
    graphs_.for_each_destroyed([&](Blocks& blocks) { released.merge(std::exchange(blocks, {})); });
  }

  void release_all() {
    PerCapture<Blocks> released;
    const std::lock_guard lock{mutex_};
    std::swap(released, graphs_);
  }

 private:
  using Blocks = std::set<std::shared_ptr<Block>>;

  std::mutex mutex_;
  PerCapture<Blocks> graphs_;
};

}  // namespace tutti::detail::nccl
