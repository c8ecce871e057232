#pragma once

#include <cstddef>

namespace tutti::detail::cpu {

/// The widest vectors that a kernel can use, in bytes. On AArch64 the portable ones are NEON's.
enum class VectorWidth : std::size_t { portable = 16, avx2 = 32, avx512 = 64 };

inline VectorWidth widest_vectors() {
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("fma")) return VectorWidth::portable;
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) return VectorWidth::avx512;
  if (__builtin_cpu_supports("avx2")) return VectorWidth::avx2;
#endif
  return VectorWidth::portable;
}

}  // namespace tutti::detail::cpu
