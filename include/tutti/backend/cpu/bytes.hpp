#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

#if defined(__x86_64__)
#include <emmintrin.h>
#endif

#include <tutti/core/comm_info.hpp>
#include <tutti/core/region.hpp>

// Copies between the user's buffers and a back end's.
namespace tutti::detail::cpu {

/// An output this large would not stay in the cache, so it is written past it.
inline constexpr std::size_t uncached_from = std::size_t{16} << 20;

inline constexpr std::size_t line = 64;

inline void copy_bytes(std::byte* to, const std::byte* from, std::size_t bytes) {
  if (bytes != 0 && to != from) std::memcpy(to, from, bytes);
}

/// Asks for the right to write a cache line, ahead of time.
inline void claim(const void* address) {
#if defined(__x86_64__)
  asm volatile("prefetchw (%0)" : : "r"(address));  // the builtin would need a compiler flag
#else
  __builtin_prefetch(address, 1);
#endif
}

/// Copies without first reading the destination into the cache. `end_streaming` must follow.
[[gnu::noinline]] inline void stream_bytes(std::byte* to, const std::byte* from, std::size_t bytes) {
  std::size_t done = 0;
#if defined(__x86_64__)
  if (bytes >= 16 * line && to != from) {
    done = -reinterpret_cast<std::uintptr_t>(to) % line;
    copy_bytes(to, from, done);
    for (; done + line <= bytes; done += line) {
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

inline void end_streaming() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

/// Copies one of many short runs of a source that has `available` bytes. It asks for the source ahead of
/// time, as the processor would within one long copy.
inline void copy_run(std::byte* to, const std::byte* from, std::size_t bytes, std::size_t available) {
  constexpr std::size_t ahead = 2048;
  std::size_t done = 0;
  for (; bytes <= 2 * ahead && done + line <= bytes && done + ahead < available; done += line) {
    __builtin_prefetch(from + done + ahead);
    std::memcpy(to + done, from + done, line);
  }
  copy_bytes(to + done, from + done, bytes - done);
}

/// How stores reach their destination.
enum class Way { cached, streamed };

inline void copy_bytes(std::byte* to, const std::byte* from, std::size_t bytes, Way way) {
  if (way == Way::cached) return copy_bytes(to, from, bytes);
  stream_bytes(to, from, bytes);
  end_streaming();
}

/// A region as a part for each rank, whose bytes are numbered as if the part were contiguous.
class Parts {
 public:
  Parts(const Region& region, std::size_t part_bytes)
      : region_{region},
        run_{region.rows == 1 ? part_bytes : part_bytes / region.rows},
        pitch_{region.rows == 1 ? 0 : region.bytes / region.rows} {}

  /// Visits the contiguous runs of `bytes` bytes of a part: their address, how many came before, their
  /// length.
  template <std::invocable<std::byte*, std::size_t, std::size_t> Visit>
  void for_each_run(int part, std::size_t offset, std::size_t bytes, Visit visit) const {
    if (bytes == 0) return;  // the region may be absent
    std::byte* row = region_.data + to_size(part) * run_;
    if (offset >= run_) {
      row += offset / run_ * pitch_;
      offset %= run_;
    }
    for (std::size_t done = 0; done < bytes; row += pitch_, offset = 0) {
      const std::size_t length = std::min(run_ - offset, bytes - done);
      visit(row + offset, done, length);
      done += length;
    }
  }

  [[gnu::noinline]] void read(int part, std::size_t offset, std::size_t bytes, std::byte* to,
                              Way way = Way::cached) const {
    for_each_run(part, offset, bytes, [=](const std::byte* run, std::size_t done, std::size_t length) {
      way == Way::streamed ? stream_bytes(to + done, run, length) : copy_bytes(to + done, run, length);
    });
    if (way == Way::streamed) end_streaming();
  }

  void write(int part, std::size_t offset, std::size_t bytes, const std::byte* from) const {
    write_each(offset, bytes, {&from, 1}, part);
  }

  /// Writes neighbouring parts from one source each. It goes row by row, so that the stores move forwards.
  [[gnu::noinline]] void write_each(std::size_t offset, std::size_t bytes,
                                    std::span<const std::byte* const> sources, int first_part = 0) const {
    const bool uncached = region_.bytes >= uncached_from;
    for_each_run(first_part, offset, bytes, [&](std::byte* run, std::size_t done, std::size_t length) {
      for (std::size_t part = 0; part < sources.size(); ++part) {
        std::byte* to = run + part * run_;
        const std::byte* from = sources[part] + done;
        if (uncached) {
          stream_bytes(to, from, length);
        } else {
          pitch_ == 0 ? copy_bytes(to, from, length) : copy_run(to, from, length, bytes - done);
        }
      }
    });
    if (uncached) end_streaming();
  }

 private:
  Region region_;
  std::size_t run_;
  std::size_t pitch_;
};

}  // namespace tutti::detail::cpu
