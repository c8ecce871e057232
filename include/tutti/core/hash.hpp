#pragma once

#include <cstdint>

namespace tutti::detail {

/// Hashes `value` into `seed`. It makes identifiers and digests, and is no defence against an attacker.
constexpr std::uint64_t mix(std::uint64_t seed, std::uint64_t value) {
  seed = (seed ^ value) * 0x9E37'79B9'7F4A'7C15U + 1;
  return seed ^ seed >> 29;
}

}  // namespace tutti::detail
