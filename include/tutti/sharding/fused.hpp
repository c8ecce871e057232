#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include <tutti/sharding/split_config.hpp>

namespace tutti {

/// One of the shards that a fused buffer holds, one under the other.
struct FusedPart {
  std::string name;  ///< of the whole tensor
  ShardedInfo info;  ///< what this rank holds of it
};

/// The shape of the buffer that holds these shards. They may differ only in their first dimension.
inline Shape fused_shape(const std::vector<FusedPart>& parts, Site site = Site::current()) {
  constexpr const char* call = "a fused buffer";
  if (parts.empty()) detail::refuse(call, site, {"it has no parts"});
  Shape fused = parts[0].info.local_shape;
  fused[0] = 0;
  for (const auto& [name, info] : parts) {
    element_count(info.local_shape, site);
    Shape joined = info.local_shape;
    joined[0] = fused[0];
    if (joined.empty() || joined != fused || info.local_shape[0] > INT64_MAX - fused[0]) {
      detail::refuse(call, site,
                     {"the shard ", to_string(info.local_shape), " of ", detail::in_quotes(name),
                      " does not fit under the shard ", to_string(parts[0].info.local_shape), " of ",
                      detail::in_quotes(parts[0].name)});
    }
    fused[0] += info.local_shape[0];
  }
  return fused;
}

namespace detail {

/// Where each part starts in a buffer of `count` elements, and then its end. The buffer may be flat.
inline std::vector<std::size_t> fused_offsets(const char* call, const std::vector<FusedPart>& parts,
                                              const Shape& shape, std::size_t count, const Site& site) {
  const Shape expected = fused_shape(parts, site);
  if (count != element_count(expected, site) || (shape.size() > 1 && shape != expected)) {
    refuse(call, site,
           {"the buffer is ", to_string(shape), ", but the shards from ", in_quotes(parts[0].name),
            " on need ", to_string(expected)});
  }
  std::vector<std::size_t> offsets{0};
  for (const FusedPart& part : parts)
    offsets.push_back(offsets.back() + element_count(part.info.local_shape));
  return offsets;
}

}  // namespace detail
}  // namespace tutti
