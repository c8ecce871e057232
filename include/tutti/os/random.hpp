#pragma once

#include <cstdint>

#include <sys/random.h>
#include <tutti/core/error.hpp>

namespace tutti::detail {

inline std::uint64_t random_u64() {
  std::uint64_t word = 0;
  if (::getrandom(&word, sizeof word, 0) != sizeof word) raise_errno({"get random bytes"});
  return word;
}

}  // namespace tutti::detail
