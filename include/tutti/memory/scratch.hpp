#pragma once

#include <cstddef>
#include <memory>
#include <utility>

#include <tutti/core/view.hpp>

namespace tutti {

/// A shaped view of pooled memory, which it keeps alive. Its copies show the same elements.
template <Transferable T, Memory memory>
class Scratch : public View<T, memory> {
 public:
  Scratch() = default;
  Scratch(std::shared_ptr<void> owner, const View<T, memory>& elements)
      : View<T, memory>{elements}, owner_{std::move(owner)} {}

  /// `count` elements from `offset` on, as a flat view. That of a temporary keeps the memory alive too.
  [[nodiscard]] View<T, memory> subview(std::size_t offset, std::size_t count,
                                        Site site = Site::current()) const& {
    return View<T, memory>::subview(offset, count, site);
  }
  [[nodiscard]] Scratch subview(std::size_t offset, std::size_t count, Site site = Site::current()) && {
    return {owner_, View<T, memory>::subview(offset, count, site)};
  }

 private:
  friend const std::shared_ptr<void>& block_of(const Scratch& scratch) { return scratch.owner_; }

  std::shared_ptr<void> owner_;
};

// A temporary one will do for a deferred call, because the call holds the block.
template <Transferable T, Memory memory>
struct buffer_traits<Scratch<T, memory>> : detail::OwnBufferTraits<memory, true> {};

/// A temporary Scratch under a shape, which must have as many elements. It keeps the memory alive.
template <Transferable T, Memory memory>
Scratch<T, memory> view(Scratch<T, memory>&& scratch, const Shape& shape, Site site = Site::current()) {
  return {block_of(scratch), view(scratch, shape, site)};
}

/// A temporary Scratch as it is.
template <Transferable T, Memory memory>
Scratch<T, memory> view(Scratch<T, memory>&& scratch, Site /*site*/ = Site::current()) {
  return std::move(scratch);
}

}  // namespace tutti
