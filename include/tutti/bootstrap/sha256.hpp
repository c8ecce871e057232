#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

namespace tutti::detail {

/// SHA-256, as FIPS 180-4 defines it.
class Sha256 {
 public:
  static constexpr std::size_t block_bytes = 64;
  static constexpr std::size_t digest_bytes = 32;

  [[gnu::cold]] Sha256& add(std::string_view bytes) {
    while (!bytes.empty()) {
      const std::size_t used = length_ % block_bytes;
      const std::size_t copied = bytes.copy(block_ + used, block_bytes - used);
      bytes.remove_prefix(copied);
      length_ += copied;
      if (used + copied == block_bytes) compress();
    }
    return *this;
  }

  /// The digest of what has been added. Nothing more may be added.
  [[gnu::cold]] std::string finish() {
    constexpr std::size_t length_bytes = 8;
    char padding[block_bytes + length_bytes]{'\x80'};
    const std::size_t end = block_bytes - (length_ + length_bytes) % block_bytes + length_bytes;
    for (std::size_t i = 0; i < length_bytes; ++i)
      padding[end - 1 - i] = static_cast<char>(length_ * 8 >> 8 * i);
    add({padding, end});
    char digest[digest_bytes];
    for (std::size_t i = 0; i < digest_bytes; ++i)
      digest[i] = static_cast<char>(state_[i / 4] >> (24 - i % 4 * 8));
    return {digest, digest_bytes};
  }

 private:
  /// The leading fractional bits of the cube roots of the first 64 primes.
  static constexpr std::uint32_t round_constants[64] = {
      0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
      0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
      0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
      0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
      0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
      0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
      0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
      0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

  /// Shifting `twice(x)` right by n leaves x, rotated right by n, in the low half.
  [[gnu::always_inline]] static std::uint64_t twice(std::uint32_t x) { return std::uint64_t{x} << 32 | x; }

  /// The names are the standard's.
  [[gnu::noinline]] void compress() {
    std::uint32_t w[64]{};
    for (std::size_t i = 0; i < block_bytes; ++i)
      w[i / 4] = w[i / 4] << 8 | static_cast<unsigned char>(block_[i]);
    for (std::size_t t = 16; t < 64; ++t) {
      const std::uint64_t x = twice(w[t - 15]), y = twice(w[t - 2]);
      w[t] = w[t - 16] + w[t - 7] +
             static_cast<std::uint32_t>((x >> 7 ^ x >> 18 ^ x >> 35) + (y >> 17 ^ y >> 19 ^ y >> 42));
    }
    auto [a, b, c, d, e, f, g, h] = state_;
    for (std::size_t t = 0; t < 64; ++t) {
      const std::uint64_t x = twice(e), y = twice(a);
      const std::uint32_t t1 = h + static_cast<std::uint32_t>(x >> 6 ^ x >> 11 ^ x >> 25) +
                               ((e & f) ^ (~e & g)) + round_constants[t] + w[t];
      const std::uint32_t t2 =
          static_cast<std::uint32_t>(y >> 2 ^ y >> 13 ^ y >> 22) + ((a & b) ^ (a & c) ^ (b & c));
      h = g, g = f, f = e, e = d + t1;
      d = c, c = b, b = a, a = t1 + t2;
    }
    const std::uint32_t mixed[] = {a, b, c, d, e, f, g, h};
    for (std::size_t i = 0; i < 8; ++i) state_[i] += mixed[i];
  }

  std::uint32_t state_[8] = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                             0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
  char block_[block_bytes]{};
  std::uint64_t length_ = 0;
};

}  // namespace tutti::detail
