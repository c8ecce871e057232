#pragma once

#include <tutti/comm/communicator.hpp>
#include <tutti/sharding/shard_copy.hpp>

namespace tutti {
namespace detail {

/// A buffer in host memory or in the back end's.
template <class T, class To>
concept CopyableOn =
    Buffer<T> && Transferable<ElementOf<T>> && (memory_of<T>() == Memory::host || InMemoryOf<T, To>);

/// Enqueues copies on a target's stream, and waits for them if the target blocks.
template <OrderedTarget To>
class Copier {
 public:
  Copier(const To& to, const char* what, const Site& site)
      : route_{Access::route(to, site)}, what_{what}, site_{site} {
    // CUDA's copies of pageable memory wait for the stream with no deadline, so it is idle first.
    finish();
  }

  void operator()(const Copy& copy) const {
    if constexpr (Blocking<To>) state_of(route_).await_unwaited(footprint_of(copy), what_, site_);
    state_of(route_).copy(copy, route_.stream(), what_, site_);
  }

  void finish() const {
    state_of(route_).check(what_, site_);
    if constexpr (Blocking<To>) state_of(route_).engine().finish(route_.stream(), what_, site_);
  }

 private:
  OnStream<BackendOf<To>> route_;
  const char* what_;
  Site site_;
};

}  // namespace detail

/// Copies between buffers of one size, each in host memory or in the back end's.
/// On a communicator it blocks the host; on `comm.on(stream)` it only orders that stream.
template <OrderedTarget To, detail::CopyableOn<To> From, detail::CopyableOn<To> Into>
  requires Writable<Into> && SameElement<From, Into>
void copy(To&& to, From&& from, Into&& into, Site site = Site::current()) {
  const detail::CommInfo& info = detail::state_at(to, site).info();
  if (!detail::is_contiguous(from) || !detail::is_contiguous(into))
    info.refuse("copy", site, {detail::strided_buffer});
  const detail::Region source = detail::region_of(from);
  const detail::Region destination = detail::region_of(into);
  if (source.bytes != destination.bytes) {
    info.refuse("copy", site,
                {"the source has ", detail::count_of(from), " elements and the destination ",
                 detail::count_of(into), ", but they must be equal"});
  }
  if (source.bytes != 0 && (source.data == nullptr || destination.data == nullptr)) {
    info.refuse("copy", site, {"a buffer has elements, but its pointer is null"});
  }
  if (source.data != destination.data && source.overlaps(destination))
    info.refuse("copy", site, {"the buffers overlap"});
  const detail::Copier copier{to, "copy", site};
  copier({destination.data, source.data, source.bytes});
  copier.finish();
}

/// Copies the shard that `info` describes out of the whole tensor, as `copy` would. Padding becomes zero.
template <OrderedTarget To, detail::CopyableOn<To> Whole, WritableOn<To> Shard>
  requires SameElement<Whole, Shard>
void extract_shard(To&& to, const ShardedInfo& info, Whole&& whole, Shard&& shard,
                   Site site = Site::current()) {
  const detail::Copier copier{to, "extract_shard", site};
  detail::copy_shard(detail::CopyDirection::to_shard, info, whole, shard, site, copier);
  copier.finish();
}

/// Copies a shard back to its place in the whole tensor, as `copy` would.
template <OrderedTarget To, detail::CopyableOn<To> Shard, detail::CopyableOn<To> Whole>
  requires Writable<Whole> && SameElement<Whole, Shard>
void insert_shard(To&& to, const ShardedInfo& info, Shard&& shard, Whole&& whole,
                  Site site = Site::current()) {
  const detail::Copier copier{to, "insert_shard", site};
  detail::copy_shard(detail::CopyDirection::to_whole, info, whole, shard, site, copier);
  copier.finish();
}

}  // namespace tutti
