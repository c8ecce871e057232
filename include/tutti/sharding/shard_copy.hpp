#pragma once

#include <concepts>
#include <cstddef>
#include <string>

#include <tutti/core/copy.hpp>
#include <tutti/core/layout.hpp>
#include <tutti/core/region.hpp>
#include <tutti/sharding/boxes.hpp>

namespace tutti {
namespace detail {

template <Buffer T>
void expect_shape(const char* call, const char* role, T& buffer, const Shape& expected, const Site& site) {
  if (!is_contiguous(buffer)) refuse(call, site, {strided_buffer});
  const Shape shape = shape_of(buffer);
  if (count_of(buffer) != element_count(expected, site) || (shape.size() > 1 && shape != expected)) {
    refuse(call, site,
           {"the ", role, " is ", to_string(shape), ", but must be ", to_string(expected), " (",
            element_count(expected), " elements)"});
  }
  if (count_of(buffer) != 0 && region_of(buffer).data == nullptr)
    refuse(call, site, {"the ", role, " has elements, but its pointer is null"});
}

enum class CopyDirection { to_shard, to_whole };

/// The copy of one rectangle between a shard at `local` and its whole at `global`, in elements of `bytes`.
inline Copy copy_of(CopyDirection direction, const CopyRect& rect, std::byte* local, std::byte* global,
                    std::size_t bytes) {
  std::byte* const in_shard = local + rect.local.offset * bytes;
  std::byte* const in_whole = global + rect.global.offset * bytes;
  const std::size_t shard_pitch = rect.local.pitch * bytes;
  const std::size_t whole_pitch = rect.global.pitch * bytes;
  return direction == CopyDirection::to_shard
             ? Copy{in_shard, in_whole, rect.width * bytes, rect.rows, shard_pitch, whole_pitch}
             : Copy{in_whole, in_shard, rect.width * bytes, rect.rows, whole_pitch, shard_pitch};
}

/// Checks the arguments, then hands `perform` the copies between a shard and its whole tensor.
template <Buffer Whole, Buffer Shard, std::invocable<const Copy&> Perform>
void copy_shard(CopyDirection direction, const ShardedInfo& info, Whole& whole, Shard& shard,
                const Site& site, Perform perform) {
  const char* call = direction == CopyDirection::to_shard ? "extract_shard" : "insert_shard";
  expect_shape(call, "whole tensor", whole, info.unsharded_shape, site);
  expect_shape(call, "shard", shard, info.local_shape, site);
  if (const std::string reason = slices_error(info); !reason.empty()) refuse(call, site, {reason});
  const Region global = region_of(whole);
  const Region local = region_of(shard);
  if (global.overlaps(local)) refuse(call, site, {"the shard and the whole tensor overlap"});

  if (direction == CopyDirection::to_shard && has_padding(info))
    perform(Copy{.to = local.data, .width = local.bytes});
  for (const SlicesPair& pair : info.slices_pairs) {
    for_each_rect(info, pair, [&](const CopyRect& rect) {
      perform(copy_of(direction, rect, local.data, global.data, sizeof(ElementOf<Whole>)));
    });
  }
}

template <class T>
concept HostBuffer = Buffer<T> && Transferable<ElementOf<T>> && memory_of<T>() != Memory::device;

}  // namespace detail

/// Copies the shard that `info` describes out of the whole tensor, in host memory. Padding becomes zero.
template <detail::HostBuffer Whole, detail::HostBuffer Shard>
  requires Writable<Shard> && SameElement<Whole, Shard>
void extract_shard(const ShardedInfo& info, Whole&& whole, Shard&& shard, Site site = Site::current()) {
  detail::copy_shard(detail::CopyDirection::to_shard, info, whole, shard, site, detail::copy_on_host);
}

/// Copies a shard back to its place in the whole tensor, in host memory.
template <detail::HostBuffer Shard, detail::HostBuffer Whole>
  requires Writable<Whole> && SameElement<Whole, Shard>
void insert_shard(const ShardedInfo& info, Shard&& shard, Whole&& whole, Site site = Site::current()) {
  detail::copy_shard(detail::CopyDirection::to_whole, info, whole, shard, site, detail::copy_on_host);
}

}  // namespace tutti
