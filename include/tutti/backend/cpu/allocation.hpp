#pragma once

#include <cstddef>
#include <cstdlib>

#include <sys/mman.h>

#include <tutti/comm/backend.hpp>

namespace tutti::detail::host {

/// Starts on a cache line, or on a huge page if it fills one.
inline Allocation allocate_aligned(std::size_t bytes) {
  if (bytes == 0) return nullptr;
  constexpr std::size_t huge_page = std::size_t{2} << 20;
  void* data = nullptr;
  errno = ::posix_memalign(&data, bytes < huge_page ? 64 : huge_page, bytes);
  if (data == nullptr) raise_errno({"allocate ", bytes, " bytes"});
  if (bytes >= huge_page) ::madvise(data, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(data), [](std::byte* owned) { std::free(owned); }};
}

}  // namespace tutti::detail::host
