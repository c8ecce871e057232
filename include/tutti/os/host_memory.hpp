#pragma once

#include <cerrno>
#include <cstddef>
#include <cstdlib>
#include <memory>

#include <sys/mman.h>

#include <tutti/core/error.hpp>

namespace tutti::detail {

/// Uninitialised memory that starts on a cache line, or on a huge page if it fills one. Null for no bytes.
inline std::shared_ptr<std::byte> allocate_on_host(std::size_t bytes) {
  if (bytes == 0) return nullptr;
  constexpr std::size_t line = 64, huge_page = std::size_t{2} << 20;
  void* data = nullptr;
  errno = ::posix_memalign(&data, bytes < huge_page ? line : huge_page, bytes);
  if (data == nullptr) raise_errno({"allocate ", bytes, " bytes"});
  if (bytes >= huge_page) ::madvise(data, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(data), [](std::byte* owned) { std::free(owned); }};
}

}  // namespace tutti::detail
