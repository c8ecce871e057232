#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace tutti::detail {

/// Copies a cache line at a time, with vector instructions.
[[gnu::noinline]] inline void copy_by_lines(std::byte* to, const std::byte* from, std::size_t bytes) {
  constexpr std::size_t line = 64, ahead = 1024;
  std::size_t done = 0;
  for (; done + line <= bytes; done += line) {
    if (done + ahead < bytes) __builtin_prefetch(from + done + ahead);
    std::memcpy(to + done, from + done, line);
    asm volatile("" ::: "memory");  // or the compiler may make one call of the loop
  }
  std::memcpy(to + done, from + done, bytes - done);
}

/// `std::memcpy` for users' data. The addresses may be equal, and for no bytes null.
///
/// Above 2 KiB, glibc may use `rep movsb`, which AMD's Zen 3 runs 20 times slower if the destination lies 1
/// to 31 bytes further into its page than the source. A large `std::vector` starts 16 bytes into its page,
/// and a transport's buffers at 0.
inline void copy_bytes(void* to, const void* from, std::size_t bytes) {
  const std::uintptr_t distance =
      reinterpret_cast<std::uintptr_t>(to) - reinterpret_cast<std::uintptr_t>(from);
  if (bytes > 2048 && (distance - 1) % 4096 < 31)
    return copy_by_lines(static_cast<std::byte*>(to), static_cast<const std::byte*>(from), bytes);
  if (bytes != 0 && distance != 0) std::memcpy(to, from, bytes);
}

/// A strided copy: `rows` runs of `width` bytes. Without a source, it writes zeros.
struct Copy {
  std::byte* to = nullptr;
  const std::byte* from = nullptr;
  std::size_t width = 0;
  std::size_t rows = 1;
  std::size_t to_pitch = width;
  std::size_t from_pitch = width;

  [[nodiscard]] bool is_noop() const { return width == 0 || rows == 0 || to == from; }
};

inline void copy_on_host(const Copy& copy) {
  if (copy.is_noop()) return;
  for (std::size_t row = 0; row < copy.rows; ++row) {
    if (copy.from == nullptr) {
      std::memset(copy.to + row * copy.to_pitch, 0, copy.width);
    } else {
      copy_bytes(copy.to + row * copy.to_pitch, copy.from + row * copy.from_pitch, copy.width);
    }
  }
}

}  // namespace tutti::detail
