#pragma once

#include <cstddef>
#include <span>
#include <string>

#include <tutti/core/text.hpp>

namespace tutti::detail {

/// A rank or a number of ranks as an index or a factor.
constexpr std::size_t to_size(int value) { return static_cast<std::size_t>(value); }

/// Reads like "0,2,4-9".
inline std::string list_ranks(std::span<const int> ranks) {
  std::string out;
  for (std::size_t first = 0, last = 0; first < ranks.size(); first = ++last) {
    while (last + 1 < ranks.size() && ranks[last + 1] == ranks[last] + 1) ++last;
    append(out, {first == 0 ? "" : ",", ranks[first]});
    if (last != first) append(out, {last == first + 1 ? "," : "-", ranks[last]});
  }
  return out;
}

}  // namespace tutti::detail
