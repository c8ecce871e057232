#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#include <tutti/backend/cpu/cache.hpp>
#include <tutti/core/copy.hpp>

// Copies between the user's buffers and a transport's.
namespace tutti::detail::cpu {

/// An output this large would not stay in the cache, so it is written with non-temporal stores.
inline constexpr std::size_t min_non_temporal_bytes = std::size_t{16} << 20;

using detail::copy_bytes;

/// Copies without first reading the destination into the cache. `store_fence` must follow.
[[gnu::noinline]] inline void copy_non_temporal(std::byte* to, const std::byte* from, std::size_t bytes) {
  std::size_t done = 0;
#if defined(__x86_64__)
  if (bytes >= 16 * cache_line && to != from) {
    done = -reinterpret_cast<std::uintptr_t>(to) % cache_line;
    copy_bytes(to, from, done);
    for (; done + cache_line <= bytes; done += cache_line) {
      if (done + prefetch_distance < bytes) __builtin_prefetch(from + done + prefetch_distance);
      const auto* source = reinterpret_cast<const __m128i*>(from + done);
      auto* destination = reinterpret_cast<__m128i*>(to + done);
      _mm_stream_si128(destination, _mm_loadu_si128(source));
      _mm_stream_si128(destination + 1, _mm_loadu_si128(source + 1));
      _mm_stream_si128(destination + 2, _mm_loadu_si128(source + 2));
      _mm_stream_si128(destination + 3, _mm_loadu_si128(source + 3));
    }
  }
#endif
  copy_bytes(to + done, from + done, bytes - done);
}

inline void store_fence() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

/// Copies one of many short runs of a source that has `available` bytes. It prefetches the
/// source, which the processor does by itself only within one long copy.
inline void copy_prefetching(std::byte* to, const std::byte* from, std::size_t bytes, std::size_t available) {
  std::size_t done = 0;
  for (; bytes <= 2 * prefetch_distance && done + cache_line <= bytes && done + prefetch_distance < available;
       done += cache_line) {
    __builtin_prefetch(from + done + prefetch_distance);
    std::memcpy(to + done, from + done, cache_line);
  }
  copy_bytes(to + done, from + done, bytes - done);
}

/// Whether stores go through the cache, or straight to memory.
enum class StorePolicy { cached, non_temporal };

inline void copy_bytes(std::byte* to, const std::byte* from, std::size_t bytes, StorePolicy policy) {
  if (policy == StorePolicy::cached) return copy_bytes(to, from, bytes);
  copy_non_temporal(to, from, bytes);
  store_fence();
}

}  // namespace tutti::detail::cpu
