#pragma once

#include <cstdint>

#include <sys/random.h>

#include <tutti/core/error.hpp>

namespace tutti::detail {

/// From the kernel, so fit for ids and secrets.
inline std::uint64_t random_u64() {
  std::uint64_t value = 0;
  if (::getrandom(&value, sizeof value, 0) != sizeof value) raise_errno({"get random bytes"});
  return value;
}

}  // namespace tutti::detail
