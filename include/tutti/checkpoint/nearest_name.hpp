#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/checkpoint/stored_tensor.hpp>

namespace tutti::detail {

inline std::size_t edit_distance(std::string_view left, std::string_view right) {
  std::vector<std::size_t> row(right.size() + 1);
  std::iota(row.begin(), row.end(), std::size_t{0});
  for (const char letter : left) {
    std::size_t diagonal = row[0]++;
    for (std::size_t at = 1; at < row.size(); ++at) {
      const std::size_t best = std::min({row[at] + 1, row[at - 1] + 1, diagonal + (letter != right[at - 1])});
      diagonal = std::exchange(row[at], best);
    }
  }
  return row.back();
}

/// The catalog's name with the least edit distance. A prefix like "transformer." counts as one edit.
inline std::string nearest_name(const Catalog& catalog, std::string_view wanted) {
  constexpr std::size_t compared = 200;
  const auto extends = [](std::string_view longer, std::string_view shorter) {
    return longer.ends_with(shorter) && longer.substr(0, longer.size() - shorter.size()).ends_with('.');
  };
  std::string_view nearest;
  std::size_t least = SIZE_MAX;
  for (const auto& [name, tensor] : catalog) {
    const std::size_t distance =
        extends(name, wanted) || extends(wanted, name)
            ? 1
            : edit_distance(wanted.substr(0, compared), std::string_view{name}.substr(0, compared));
    if (distance < least) nearest = name;
    least = std::min(least, distance);
  }
  return std::string{nearest};
}

}  // namespace tutti::detail
