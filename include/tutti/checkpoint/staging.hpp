#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <functional>

#include <tutti/comm/submit.hpp>
#include <tutti/core/copy.hpp>
#include <tutti/sharding/boxes.hpp>

// How loads and saves move a tensor between a file and a buffer, in pieces of bounded size.
namespace tutti::detail {

/// The most that passes through host memory at a time, on its way between a file and a buffer.
inline constexpr std::size_t staging_bytes = std::size_t{1} << 20;

/// Performs a copy that involves the back end's memory, and waits for it. Empty for host memory.
using BackendCopy = std::function<void(const Copy&)>;

/// Waits for the target's stream, and returns the copy for a buffer in `memory`.
template <Target To>
BackendCopy backend_copy_on(const To& to, Memory memory, const char* call, const Site& site) {
  const auto route = Access::route(to, site);
  // Earlier calls may still use the buffer, and CUDA's copies of pageable memory would wait with no deadline.
  state_of(route).engine().finish(route.stream(), call, site);
  if (memory == Memory::host || BackendOf<To>::memory == Memory::host) return {};
  return [route, call, site](const Copy& copy) {
    state_of(route).engine().copy(copy, route.stream(), call, site);
    state_of(route).engine().finish(route.stream(), call, site);
  };
}

/// Cuts a patch into pieces of at most `max_elements`.
template <std::invocable<const Patch&> Visit>
void for_each_piece(const Patch& patch, std::size_t max_elements, Visit&& visit) {
  const std::size_t rows = std::max<std::size_t>(max_elements / patch.width, 1);
  for (std::size_t row = 0; row < patch.rows; row += rows) {
    for (std::size_t column = 0; column < patch.width; column += max_elements) {
      Patch piece = patch;
      piece.local.offset += row * patch.local.pitch + column;
      piece.global.offset += row * patch.global.pitch + column;
      piece.width = std::min(max_elements, patch.width - column);
      piece.rows = std::min(rows, patch.rows - row);
      visit(piece);
    }
  }
}

}  // namespace tutti::detail
