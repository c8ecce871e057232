#pragma once

#include <cstddef>

namespace tutti::detail::cpu {

inline constexpr std::size_t cache_line = 64;

/// How far ahead copies and kernels prefetch. Lines from another core come too slowly for the processor's own
/// prefetcher.
inline constexpr std::size_t prefetch_distance = 2048;

/// The same for row kernels, whose several rows already fill the first-level cache.
inline constexpr std::size_t row_prefetch_distance = 1024;

constexpr std::size_t round_up_to_cache_line(std::size_t bytes) {
  return (bytes + cache_line - 1) / cache_line * cache_line;
}

/// Prefetches what a loop over `bytes` does not, if it prefetches `distance` ahead.
inline void prefetch_start(const std::byte* buffer, std::size_t bytes, std::size_t distance) {
  for (std::size_t at = 0; at < bytes && at < distance; at += cache_line) __builtin_prefetch(buffer + at);
}

/// Takes ownership of a cache line ahead of a store to it.
inline void prefetch_for_write(const void* address) {
#if defined(__x86_64__)
  asm volatile("prefetchw (%0)" : : "r"(address));  // the builtin would need a compiler flag
#else
  __builtin_prefetch(address, 1);
#endif
}

}  // namespace tutti::detail::cpu
