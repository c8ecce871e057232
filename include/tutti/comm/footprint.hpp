#pragma once

#include <cstddef>

#include <tutti/core/copy.hpp>
#include <tutti/core/op.hpp>

namespace tutti::detail {

/// The memory that a call reads and writes.
struct Footprint {
  Region read{};
  Region written{};
  Region also_written{};  ///< a gather in place writes on both sides of this rank's part
  /// Where its pitch is not 0, a region is used only in rows of `width` bytes that start so far apart.
  std::size_t width = 0, read_pitch = 0, written_pitch = 0;
};

/// Of a validated Op. A call that only moves data does not write the part that is already in place.
TUTTI_FORCE_INLINE inline Footprint footprint_of(const Op& op) {
  if (reduces(op.kind) || op.kind == Kind::all_to_all || !op.in.overlaps(op.out)) return {op.in, op.out};
  if (op.out.bytes <= op.in.bytes) return {op.in};
  return {op.in,
          {op.out.data, op.in.first() - op.out.first()},
          {op.in.data + op.in.bytes, op.out.last() - op.in.last()}};
}

inline Footprint footprint_of(const Copy& copy) {
  if (copy.is_noop()) return {};
  const auto extent = [&](std::size_t pitch) { return (copy.rows - 1) * pitch + copy.width; };
  return {{const_cast<std::byte*>(copy.from), copy.from == nullptr ? 0 : extent(copy.from_pitch)},
          {copy.to, extent(copy.to_pitch)},
          {},
          copy.width,
          copy.from_pitch,
          copy.to_pitch};
}

}  // namespace tutti::detail
