#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string>

#include <tutti/core/shape.hpp>
#include <tutti/sharding/split_config.hpp>

// A box is a Slice for each dimension. A shard consists of boxes of the whole tensor, and of padding.
namespace tutti::detail {

/// `rows` runs of `width` elements that a shard and the whole tensor share: one two-dimensional copy.
struct CopyRect {
  struct Side {
    std::size_t offset = 0;
    std::size_t pitch = 0;
  };
  Side local{}, global{};
  std::size_t width = 1;
  std::size_t rows = 1;
};

constexpr bool fits(const Slices& box, const Shape& shape) {
  bool inside = box.size() == shape.size();
  for (std::size_t axis = 0; inside && axis < box.size(); ++axis) {
    const Slice slice = box[axis];
    const std::int64_t stop = slice.stop == Slice::to_end ? shape[axis] : slice.stop;
    inside = 0 <= slice.start && slice.start <= stop && stop <= shape[axis];
  }
  return inside;
}

/// The lengths of a box that fits in `shape`.
constexpr Shape extents_of(const Slices& box, Shape shape) {
  for (std::size_t axis = 0; axis < shape.size(); ++axis) shape[axis] = box[axis].length(shape[axis]);
  return shape;
}

/// The box with every stop spelled out, so that equal boxes compare equal.
constexpr Slices with_explicit_stops(Slices box, const Shape& shape) {
  for (std::size_t axis = 0; axis < box.size(); ++axis)
    box[axis].stop = box[axis].start + box[axis].length(shape[axis]);
  return box;
}

/// The box that is all of a tensor.
constexpr Slices full_box(const Shape& shape) {
  Slices all;
  all.count = shape.size();
  return all;
}

/// A tensor as its own only shard.
constexpr ShardedInfo whole_as_shard(const Shape& shape) {
  return {shape, shape, SlicesPair{full_box(shape), full_box(shape)}};
}

/// A box of a tensor of `shape` as a shard of its own.
constexpr ShardedInfo box_as_shard(const Slices& box, const Shape& shape) {
  return {extents_of(box, shape), shape, SlicesPair{full_box(shape), box}};
}

constexpr bool has_padding(const ShardedInfo& info) {
  std::size_t covered = 0;
  for (const SlicesPair& pair : info.slices_pairs)
    covered += element_count(extents_of(pair.local_slices, info.local_shape));
  return covered < element_count(info.local_shape);
}

/// Whether two boxes that fit in `shape` have an element in common.
constexpr bool intersect(const Slices& left, const Slices& right, const Shape& shape) {
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (std::max(left[axis].start, right[axis].start) >=
        std::min({left[axis].stop, right[axis].stop, shape[axis]}))
      return false;
  }
  return true;
}

/// What is wrong with slice pairs that a user wrote; empty if they are valid.
inline std::string slices_error(const ShardedInfo& info) {
  for (const SlicesPair& pair : info.slices_pairs) {
    if (!fits(pair.local_slices, info.local_shape)) {
      return text({"the slices ", to_string(pair.local_slices), " do not fit the shard ",
                   to_string(info.local_shape)});
    }
    if (!fits(pair.global_slices, info.unsharded_shape)) {
      return text({"the slices ", to_string(pair.global_slices), " do not fit the tensor ",
                   to_string(info.unsharded_shape)});
    }
    const Shape local = extents_of(pair.local_slices, info.local_shape);
    const Shape global = extents_of(pair.global_slices, info.unsharded_shape);
    if (local != global)
      return text({"a pair joins a box of ", to_string(local), " to one of ", to_string(global)});
    for (const SlicesPair* earlier = info.slices_pairs.begin(); earlier != &pair; ++earlier) {
      if (intersect(earlier->local_slices, pair.local_slices, info.local_shape)) {
        return text({"the slices ", to_string(earlier->local_slices), " and ", to_string(pair.local_slices),
                     " overlap in the shard"});
      }
    }
  }
  return {};
}

/// Visits the fewest rectangles that cover one pair of a valid `info`.
template <std::invocable<const CopyRect&> Visitor>
constexpr void for_each_rect(const ShardedInfo& info, const SlicesPair& pair, Visitor&& visit) {
  const Shape box = extents_of(pair.local_slices, info.local_shape);
  if (element_count(box) == 0) return;

  // From the inside out, a dimension widens the run, else adds rows, else becomes an outer loop.
  struct Loop {
    std::size_t count, local_step, global_step;
  };
  Loop loops[max_dimensions]{};
  std::size_t depth = 0;
  std::size_t rects = 1;
  CopyRect first;
  std::size_t local_step = 1;
  std::size_t global_step = 1;
  for (std::size_t axis = box.size(); axis-- > 0;) {
    const auto count = static_cast<std::size_t>(box[axis]);
    first.local.offset += static_cast<std::size_t>(pair.local_slices[axis].start) * local_step;
    first.global.offset += static_cast<std::size_t>(pair.global_slices[axis].start) * global_step;
    if (first.rows == 1 && local_step == first.width && global_step == first.width) {
      first.width *= count;
    } else if (first.rows == 1) {
      first.rows = count;
      first.local.pitch = local_step;
      first.global.pitch = global_step;
    } else if (local_step == first.rows * first.local.pitch &&
               global_step == first.rows * first.global.pitch) {
      first.rows *= count;
    } else {
      loops[depth++] = {count, local_step, global_step};
      rects *= count;
    }
    local_step *= static_cast<std::size_t>(info.local_shape[axis]);
    global_step *= static_cast<std::size_t>(info.unsharded_shape[axis]);
  }
  if (first.rows == 1) first.local.pitch = first.global.pitch = first.width;

  for (std::size_t number = 0; number < rects; ++number) {
    CopyRect rect = first;
    for (std::size_t level = 0, rest = number; level < depth; rest /= loops[level++].count) {
      rect.local.offset += rest % loops[level].count * loops[level].local_step;
      rect.global.offset += rest % loops[level].count * loops[level].global_step;
    }
    visit(rect);
  }
}

}  // namespace tutti::detail
