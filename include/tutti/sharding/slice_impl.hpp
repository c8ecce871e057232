#pragma once

#include <string>

#include <tutti/sharding/slice.hpp>

namespace tutti {

TUTTI_INLINE std::string to_string(const Slices& slices) {
  std::string out;
  for (const Slice& slice : slices) {
    if (!out.empty()) out += '|';
    out += slice == Slice{} ? "None" : detail::text({slice.start});
    out += slice.stop == Slice::to_end ? ",None,None" : detail::text({",", slice.stop, ",None"});
  }
  return out;
}

TUTTI_INLINE std::string to_string(const SlicesPairs& pairs) {
  std::string out;
  for (const SlicesPair& pair : pairs) {
    detail::append(
        out, {out.empty() ? "" : ";", to_string(pair.local_slices), "#", to_string(pair.global_slices)});
  }
  return out;
}

}  // namespace tutti
