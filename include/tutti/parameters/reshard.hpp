#pragma once

#include <cstddef>

#include <tutti/comm/communicator.hpp>
#include <tutti/memory/allocating_step.hpp>
#include <tutti/sharding/shard_copy.hpp>

namespace tutti {
namespace detail {

struct ReshardBuffers {
  Region in;
  Region out;
  std::size_t element_bytes;
};

template <Buffer In, Buffer Out>
ReshardBuffers checked_buffers(const ShardedInfo& from, In& in, const ShardedInfo& into, Out& out,
                               const Site& site) {
  expect_shape("reshard", "input", in, from.local_shape, site);
  expect_shape("reshard", "output", out, into.local_shape, site);
  if (region_of(in).overlaps(region_of(out))) refuse("reshard", site, {"the input and the output overlap"});
  return {region_of(in), region_of(out), sizeof(ElementOf<In>)};
}

template <Backend B>
void reshard_splits(const OnStream<B>& route, const Shape& whole, const SplitConfig& from,
                    const SplitConfig& into, const ReshardBuffers& buffers, const Site& site);

template <Backend B>
void reshard_slices(const OnStream<B>& route, const ShardedInfo& from, const ShardedInfo& into,
                    const ReshardBuffers& buffers, const Site& site);

}  // namespace detail

/// Collective, with the same shape and splits on all ranks. `in` is this rank's shard under `from`, and `out`
/// becomes its shard under `into`, with zeros as padding. It takes one launch, and blocks the host.
template <OrderedTarget To, ReadableOn<To> In, WritableOn<To> Out>
  requires SameElement<In, Out>
void reshard(To&& to, const Shape& unsharded_shape, const SplitConfig& from, In&& in, const SplitConfig& into,
             Out&& out, Site site = Site::current()) {
  using namespace detail;
  const auto route = Access::route(to, site);
  const ShardedInfo before = shard_of(from, unsharded_shape, route.rank(), route.size(), site);
  const ShardedInfo after = shard_of(into, unsharded_shape, route.rank(), route.size(), site);
  const ReshardBuffers buffers = checked_buffers(before, in, after, out, site);
  allocating_step(state_of(route), "reshard", site,
                  [&] { reshard_splits(route, unsharded_shape, from, into, buffers, site); });
}

/// The same between explicit slice pairs, which the ranks first tell each other. The old shards must make up
/// the tensor; ranks whose boxes overlap hold copies of the overlap.
template <OrderedTarget To, ReadableOn<To> In, WritableOn<To> Out>
  requires SameElement<In, Out>
void reshard(To&& to, const ShardedInfo& from, In&& in, const ShardedInfo& into, Out&& out,
             Site site = Site::current()) {
  using namespace detail;
  const auto route = Access::route(to, site);
  const ReshardBuffers buffers = checked_buffers(from, in, into, out, site);
  allocating_step(state_of(route), "reshard", site,
                  [&] { reshard_slices(route, from, into, buffers, site); });
}

}  // namespace tutti

#if TUTTI_DEFINITIONS
#include <tutti/parameters/reshard_impl.hpp>
#endif
