#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

#include <sys/random.h>

#include <tutti/core/error.hpp>

namespace tutti::detail {

/// From the kernel, so fit for ids and secrets.
inline std::uint64_t random_u64() {
  std::uint64_t value = 0;
  if (::getrandom(&value, sizeof value, 0) != sizeof value) raise_errno({"get random bytes"});
  return value;
}

/// The same for up to 256 bytes.
[[gnu::cold]] inline std::string random_bytes(std::size_t count) {
  std::string bytes(count, '\0');
  if (::getrandom(bytes.data(), count, 0) != static_cast<ssize_t>(count)) raise_errno({"get random bytes"});
  return bytes;
}

}  // namespace tutti::detail
