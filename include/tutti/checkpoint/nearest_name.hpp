#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <numeric>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/checkpoint/errors.hpp>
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

/// Whether `name` is `end`, or `end` in some module.
inline bool ends_in(std::string_view name, std::string_view end) {
  return name.ends_with(end) && (name.size() == end.size() || name[name.size() - end.size() - 1] == '.');
}

/// The catalog's name with the least edit distance. A prefix like "transformer." counts as one edit.
inline std::string nearest_name(const Catalog& catalog, std::string_view wanted) {
  constexpr std::size_t compared = 200;
  std::string_view nearest;
  std::size_t least = SIZE_MAX;
  for (const auto& [name, tensor] : catalog) {
    const std::size_t distance =
        ends_in(name, wanted) || ends_in(wanted, name)
            ? 1
            : edit_distance(wanted.substr(0, compared), std::string_view{name}.substr(0, compared));
    if (distance < least) nearest = name;
    least = std::min(least, distance);
  }
  return std::string{nearest};
}

/// What to say after "it has no tensor". A model whose output layer is its embedding stores only one of them.
inline std::string hint_for_missing(const Catalog& catalog, std::string_view wanted) {
  if (catalog.empty()) return ", nor any other";
  const auto find = [&](std::string_view end) {
    return std::ranges::find_if(catalog, [&](const auto& named) { return ends_in(named.first, end); });
  };
  constexpr std::string_view tied_names[] = {"lm_head.weight",
                                             "embed_out.weight",
                                             "output_layer.weight",
                                             "proj_out.weight",
                                             "predictions.decoder.weight",
                                             "embed_tokens.weight",
                                             "wte.weight",
                                             "word_embeddings.weight",
                                             "tok_embeddings.weight",
                                             "embed_in.weight",
                                             "shared.weight"};
  const auto* own =
      std::ranges::find_if(tied_names, [&](std::string_view end) { return ends_in(wanted, end); });
  if (own != std::end(tied_names) && find(*own) == catalog.end()) {
    for (const std::string_view end : tied_names) {
      if (const auto other = find(end); other != catalog.end())
        return text({"; the model may be tied, so that ", excerpt(other->first), " is this weight too"});
    }
    if (own == tied_names) return "; the model may be tied, so that its embedding is this weight too";
  }
  return text({"; the nearest is ", excerpt(nearest_name(catalog, wanted))});
}

}  // namespace tutti::detail
