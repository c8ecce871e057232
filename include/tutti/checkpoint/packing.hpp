#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include <tutti/checkpoint/stored_type.hpp>
#include <tutti/sharding/boxes.hpp>

// A file's shapes count values, which may be smaller than a byte. A buffer's count elements, which may each
// hold several values, or as `std::byte` a part of one. The two differ only in the last dimension.
namespace tutti::detail {

/// A shard of elements as one of values; nullopt if a row or a slice would end within a value.
inline std::optional<ShardedInfo> in_values(ShardedInfo info, std::size_t element_bytes,
                                            const StoredType& type) {
  if (8 * element_bytes == type.bits) return info;
  if (info.local_shape.empty()) return std::nullopt;
  bool is_exact = true;
  const auto scale = [&](std::int64_t& count) {
    if (count == Slice::to_end) return;
    const std::uint64_t bits = static_cast<std::uint64_t>(count) * 8 * element_bytes;
    is_exact = is_exact && bits % type.bits == 0;
    count = static_cast<std::int64_t>(bits / type.bits);
  };
  const std::size_t last = info.local_shape.size() - 1;
  scale(info.local_shape[last]);
  scale(info.unsharded_shape[last]);
  for (SlicesPair& pair : info.slices_pairs) {
    for (Slice* slice : {&pair.local_slices[last], &pair.global_slices[last]}) {
      scale(slice->start);
      scale(slice->stop);
    }
  }
  return is_exact ? std::optional{info} : std::nullopt;
}

/// A rectangle of values as one of bytes; nullopt if it starts or ends within a byte.
inline std::optional<CopyRect> in_bytes(CopyRect rect, const StoredType& type) {
  for (std::size_t* count :
       {&rect.local.offset, &rect.local.pitch, &rect.global.offset, &rect.global.pitch, &rect.width}) {
    if (*count * type.bits % 8 != 0) return std::nullopt;
    *count = *count * type.bits / 8;
  }
  return rect;
}

}  // namespace tutti::detail
