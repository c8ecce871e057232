#pragma once

#include <cstddef>
#include <span>

#include <tutti/backend/cpu/algorithms.hpp>
#include <tutti/backend/cpu/copy.hpp>
#include <tutti/core/rounds.hpp>

namespace tutti::detail::cpu {

/// A transport's rounds behind the interface that layers above the back end can name.
template <RoundExchange Protocol>
class LentRounds final : public Rounds {
 public:
  LentRounds(Protocol& protocol, std::span<const std::byte*> scratch)
      : Rounds{protocol.max_bytes_per_peer(), scratch}, protocol_{protocol} {}
  ~LentRounds() {
    if (needs_fence_) store_fence();
  }

  std::byte* send_buffer(int peer, std::size_t bytes) override { return protocol_.send_buffer(peer, bytes); }
  const std::byte* recv_buffer(int peer, std::size_t bytes) override {
    return prefetched(protocol_.recv_buffer(peer, bytes), bytes);
  }
  std::byte* shared_send_buffer(std::size_t bytes) override { return protocol_.shared_send_buffer(bytes); }
  const std::byte* shared_recv_buffer(int peer, std::size_t bytes) override {
    return prefetched(protocol_.shared_recv_buffer(peer, bytes), bytes);
  }
  void post() override { protocol_.post(); }
  void collect() override { protocol_.collect(); }

  [[nodiscard]] bool exceeds_cache(std::size_t bytes) const override {
    return bytes >= min_non_temporal_bytes;
  }
  void copy_non_temporal(void* to, const void* from, std::size_t bytes) override {
    needs_fence_ = true;
    cpu::copy_non_temporal(static_cast<std::byte*>(to), static_cast<const std::byte*>(from), bytes);
  }

 private:
  static const std::byte* prefetched(const std::byte* buffer, std::size_t bytes) {
    prefetch_start(buffer, bytes, row_prefetch_distance);
    return buffer;
  }

  Protocol& protocol_;
  bool needs_fence_ = false;
};

}  // namespace tutti::detail::cpu
