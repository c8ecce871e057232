#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>

#include <tutti/core/host_device.hpp>

namespace tutti::detail {

/// Hashes `value` into `seed`. It makes identifiers from a few small numbers; data goes to `digest_of`.
TUTTI_HOST_DEVICE constexpr std::uint64_t mix(std::uint64_t seed, std::uint64_t value) {
  seed = (seed ^ value) * 0x9E37'79B9'7F4A'7C15U + 1;
  return seed ^ seed >> 29;
}

/// The XXH64 of `bytes`, on a little-endian machine. It finds accidental differences, and is no defence
/// against an attacker.
inline std::uint64_t digest_of(std::string_view bytes, std::uint64_t seed = 0) {
  constexpr std::uint64_t prime1 = 0x9E37'79B1'85EB'CA87U, prime2 = 0xC2B2'AE3D'27D4'EB4FU,
                          prime3 = 0x1656'67B1'9E37'79F9U, prime4 = 0x85EB'CA77'C2B2'AE63U,
                          prime5 = 0x27D4'EB2F'1656'67C5U;
  const auto rotate = [](std::uint64_t value, int bits) { return value << bits | value >> (64 - bits); };
  const auto absorb = [&](std::uint64_t lane, std::uint64_t word) {
    return rotate(lane + word * prime2, 31) * prime1;
  };
  const auto take = [&bytes](std::size_t count) {
    std::uint64_t word = 0;
    std::memcpy(&word, bytes.data(), count);
    bytes.remove_prefix(count);
    return word;
  };

  const std::size_t length = bytes.size();
  std::uint64_t digest = seed + prime5;
  if (length >= 32) {
    std::uint64_t lanes[] = {seed + prime1 + prime2, seed + prime2, seed, seed - prime1};
    while (bytes.size() >= 32) {
      for (std::uint64_t& lane : lanes) lane = absorb(lane, take(8));
    }
    digest = rotate(lanes[0], 1) + rotate(lanes[1], 7) + rotate(lanes[2], 12) + rotate(lanes[3], 18);
    for (const std::uint64_t lane : lanes) digest = (digest ^ absorb(0, lane)) * prime1 + prime4;
  }
  digest += length;
  while (bytes.size() >= 8) digest = rotate(digest ^ absorb(0, take(8)), 27) * prime1 + prime4;
  if (bytes.size() >= 4) digest = rotate(digest ^ take(4) * prime1, 23) * prime2 + prime3;
  while (!bytes.empty()) digest = rotate(digest ^ take(1) * prime5, 11) * prime1;
  digest = (digest ^ digest >> 33) * prime2;
  digest = (digest ^ digest >> 29) * prime3;
  return digest ^ digest >> 32;
}

}  // namespace tutti::detail
