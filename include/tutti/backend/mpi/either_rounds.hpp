#pragma once

#include <cstddef>

#include <tutti/backend/mpi/rounds.hpp>
#include <tutti/backend/shm/rounds.hpp>

namespace tutti::detail::mpi {

/// The cpu::RoundExchange of whichever transport a communicator uses. One of the two is null.
struct EitherRounds {
  shm::RoundProtocol* shared = nullptr;
  RoundProtocol* messages = nullptr;

  [[nodiscard]] int rank() const { return shared != nullptr ? shared->rank() : messages->rank(); }
  [[nodiscard]] int size() const { return shared != nullptr ? shared->size() : messages->size(); }
  [[nodiscard]] std::size_t max_bytes_per_peer() const {
    return shared != nullptr ? shared->max_bytes_per_peer() : messages->max_bytes_per_peer();
  }
  [[nodiscard]] std::byte* send_buffer(int peer, std::size_t bytes) const {
    return shared != nullptr ? shared->send_buffer(peer, bytes) : messages->send_buffer(peer, bytes);
  }
  [[nodiscard]] const std::byte* recv_buffer(int peer, std::size_t bytes) const {
    return shared != nullptr ? shared->recv_buffer(peer, bytes) : messages->recv_buffer(peer, bytes);
  }
  [[nodiscard]] std::byte* shared_send_buffer(std::size_t bytes) const {
    return shared != nullptr ? shared->shared_send_buffer(bytes) : messages->shared_send_buffer(bytes);
  }
  [[nodiscard]] const std::byte* shared_recv_buffer(int peer, std::size_t bytes) const {
    return shared != nullptr ? shared->shared_recv_buffer(peer, bytes)
                             : messages->shared_recv_buffer(peer, bytes);
  }
  void post() const { shared != nullptr ? shared->post() : messages->post(); }
  void collect() const { shared != nullptr ? static_cast<void>(shared->collect()) : messages->collect(); }
  void complete_round() const { shared != nullptr ? shared->complete_round() : messages->complete_round(); }
};

}  // namespace tutti::detail::mpi
