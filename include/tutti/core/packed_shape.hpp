#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>
#include <string>

#include <tutti/core/hash.hpp>
#include <tutti/core/shape.hpp>

namespace tutti::detail {

/// The input's shape in a call along a dimension, and the axes that it cuts and joins, in 63 bits that ranks
/// compare and that a message can show. It is 0 for a flat input, whose size says all.
///
/// From the lowest bit: 3 bits each for the last, the cut and the joined axis; a flag; and the extents, each
/// as its width in 5 bits and then its digits after the leading one. If these do not fit, the flag is set and
/// a digest of them follows. Where the last axis is 0, a tag follows: a number that ranks must agree on.
class PackedShape {
 public:
  explicit constexpr PackedShape(std::uint64_t word) : word_{word} {}

  constexpr PackedShape(const Shape& shape, std::size_t cut, std::size_t joined) {
    if (shape.size() < 2) return;
    word_ = (shape.size() - 1) | cut << 3 | joined << 6;
    std::uint64_t extents = 0;
    std::uint64_t digest = 0;
    std::uint64_t used = 0;
    bool fits = true;
    for (const std::int64_t signed_extent : shape) {
      const auto extent = static_cast<std::uint64_t>(signed_extent);
      const std::uint64_t width = 64U - static_cast<unsigned>(std::countl_zero(extent));
      digest = mix(digest, extent);
      fits = fits && width < 32 && used + width_bits + digits_of(width) <= 63 - header_bits;
      if (fits) extents |= (width | (extent - std::bit_floor(extent)) << width_bits) << used;
      used += width_bits + digits_of(width);
    }
    word_ |= fits ? extents << header_bits : digest_flag | digest >> (header_bits + 1) << header_bits;
  }

  static constexpr PackedShape of_tag(std::uint64_t tag) { return PackedShape{tag << header_bits}; }

  /// 0 if it holds none.
  [[nodiscard]] constexpr std::uint64_t tag() const { return (word_ & 7) == 0 ? word_ >> header_bits : 0; }
  [[nodiscard]] constexpr std::uint64_t word() const { return word_; }
  [[nodiscard]] constexpr std::uint64_t cut() const { return word_ >> 3 & 7; }
  [[nodiscard]] constexpr std::uint64_t joined() const { return word_ >> 6 & 7; }

  /// Reads like "[6, 4]".
  [[nodiscard, gnu::cold]] std::string describe() const {
    const std::uint64_t dimensions = (word_ & 7) + 1;
    std::uint64_t rest = word_ >> header_bits;
    if ((word_ & digest_flag) != 0) return text({"[", dimensions, " extents with digest ", rest, "]"});
    std::string extents;
    for (std::uint64_t axis = 0; axis < dimensions; ++axis) {
      const std::uint64_t width = rest % (1U << width_bits);
      const std::uint64_t leading_one = std::uint64_t{1} << digits_of(width);
      rest >>= width_bits;
      append(extents, {axis == 0 ? "[" : ", ", width == 0 ? 0 : leading_one + rest % leading_one});
      rest >>= digits_of(width);
    }
    return extents + "]";
  }

 private:
  static constexpr std::uint64_t digest_flag = 1U << 9;
  static constexpr unsigned header_bits = 10;
  static constexpr unsigned width_bits = 5;

  static constexpr std::uint64_t digits_of(std::uint64_t width) { return width == 0 ? 0 : width - 1; }

  std::uint64_t word_ = 0;
};

}  // namespace tutti::detail
