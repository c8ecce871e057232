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

/// Cuts a rectangle into pieces of at most `max_elements`.
template <std::invocable<const CopyRect&> Visit>
void for_each_piece(const CopyRect& rect, std::size_t max_elements, Visit&& visit) {
  const std::size_t rows = std::max<std::size_t>(max_elements / rect.width, 1);
  for (std::size_t row = 0; row < rect.rows; row += rows) {
    for (std::size_t column = 0; column < rect.width; column += max_elements) {
      CopyRect piece = rect;
      piece.local.offset += row * rect.local.pitch + column;
      piece.global.offset += row * rect.global.pitch + column;
      piece.width = std::min(max_elements, rect.width - column);
      piece.rows = std::min(rows, rect.rows - row);
      visit(piece);
    }
  }
}

}  // namespace tutti::detail
