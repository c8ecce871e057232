#pragma once

#include <cstddef>
#include <optional>
#include <string_view>

#include <tutti/memory/copy.hpp>
#include <tutti/parameters/parameters.hpp>

namespace tutti {
namespace detail {

/// The user's buffer for an unsharded tensor, without its type.
struct WholeTensor {
  UntypedBuffer buffer;
  Shape shape;
  bool is_contiguous;
};

/// Empty on the ranks that do not use `whole`, where it is not even read.
template <Backend B, Buffer Whole>
std::optional<WholeTensor> describe_whole(const ParameterState<B>& parameter, std::optional<int> root,
                                          Whole& whole) {
  if (parameter.sharding && root && *root != parameter.shard_group->rank()) return std::nullopt;
  return WholeTensor{{region_of(whole), dtype_v<ElementOf<Whole>>, sizeof(ElementOf<Whole>)},
                     shape_of(whole),
                     is_contiguous(whole)};
}

template <Backend B>
void gather_shards(const ParameterSet<B>& set, const ParameterState<B>& parameter,
                   const std::optional<WholeTensor>& whole, std::optional<int> root, const Site& site);

template <Backend B>
void scatter_shards(const ParameterSet<B>& set, const ParameterState<B>& parameter,
                    const std::optional<WholeTensor>& whole, int root, const Site& site);

}  // namespace detail

/// Collective over the group that the parameter is cut among, and blocks the host. Joins its shards, without
/// padding, into `whole`, in host memory or the back end's: on all ranks, or only on `root`, a rank of that
/// group. Every rank gets any rank's ArgumentError about `whole`. One that is not sharded is copied, locally.
template <Backend B, detail::CopyableOn<Communicator<B>> Whole>
  requires Writable<Whole>
void gather_parameter(const Parameters<B>& parameters, std::string_view name, Whole&& whole,
                      std::optional<int> root = {}, Site site = Site::current()) {
  using namespace detail;
  const ParameterState<B>& parameter = set_of(parameters).at(name, "gather_parameter", site);
  gather_shards(set_of(parameters), parameter, describe_whole(parameter, root, whole), root, site);
}

/// The reverse: fills every rank's shard from `whole` on `root`. Padding becomes zero. Elsewhere `whole` may
/// be empty.
template <Backend B, detail::CopyableOn<Communicator<B>> Whole>
void scatter_parameter(Parameters<B>& parameters, std::string_view name, Whole&& whole, int root,
                       Site site = Site::current()) {
  using namespace detail;
  const ParameterState<B>& parameter = set_of(parameters).at(name, "scatter_parameter", site);
  scatter_shards(set_of(parameters), parameter, describe_whole(parameter, root, whole), root, site);
}

}  // namespace tutti

#if TUTTI_DEFINITIONS
#include <tutti/parameters/parameter_gather_impl.hpp>
#endif
