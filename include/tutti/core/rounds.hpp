#pragma once

#include <cstddef>
#include <span>

namespace tutti::detail {

/// A CPU transport's own buffers, for a collective that computes on data while that is in the cache.
///
/// In each round, a rank fills its send buffers, posts them, collects the posts of all peers, and reads its
/// receive buffers. All ranks make the same number of rounds, and at least one. Both sides of a buffer give
/// it the same size. A send buffer for one peer may be the last receive buffer from that peer.
class Rounds {
 public:
  Rounds(const Rounds&) = delete;
  Rounds& operator=(const Rounds&) = delete;

  virtual std::byte* send_buffer(int peer, std::size_t bytes) = 0;
  virtual const std::byte* recv_buffer(int peer, std::size_t bytes) = 0;

  /// For data that all peers read, in place of a buffer for each.
  virtual std::byte* shared_send_buffer(std::size_t bytes) = 0;
  virtual const std::byte* shared_recv_buffer(int peer, std::size_t bytes) = 0;

  virtual void post() = 0;
  virtual void collect() = 0;

  /// Whether an output of this size is faster to write with non-temporal stores.
  [[nodiscard]] virtual bool exceeds_cache(std::size_t bytes) const = 0;
  virtual void copy_non_temporal(void* to, const void* from, std::size_t bytes) = 0;

  const std::size_t max_bytes;                ///< of any buffer
  const std::span<const std::byte*> sources;  ///< scratch space, with an element for each rank

 protected:
  Rounds(std::size_t buffer_bytes, std::span<const std::byte*> scratch)
      : max_bytes{buffer_bytes}, sources{scratch} {}
  ~Rounds() = default;
};

}  // namespace tutti::detail
