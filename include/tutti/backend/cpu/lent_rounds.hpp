#pragma once

#include <cstddef>
#include <span>

#include <tutti/backend/cpu/algorithms.hpp>
#include <tutti/core/rounds.hpp>

namespace tutti::detail::cpu {

/// A transport's rounds behind the interface that layers above the back end can name.
template <RoundExchange Protocol>
class LentRounds final : public Rounds {
 public:
  LentRounds(Protocol& protocol, std::span<const std::byte*> scratch)
      : Rounds{protocol.max_bytes_per_peer(), scratch}, protocol_{protocol} {}

  std::byte* send_buffer(int peer, std::size_t bytes) override { return protocol_.send_buffer(peer, bytes); }
  const std::byte* recv_buffer(int peer, std::size_t bytes) override {
    return protocol_.recv_buffer(peer, bytes);
  }
  std::byte* shared_send_buffer(std::size_t bytes) override { return protocol_.shared_send_buffer(bytes); }
  const std::byte* shared_recv_buffer(int peer, std::size_t bytes) override {
    return protocol_.shared_recv_buffer(peer, bytes);
  }
  void post() override { protocol_.post(); }
  void collect() override { protocol_.collect(); }

 private:
  Protocol& protocol_;
};

}  // namespace tutti::detail::cpu
