#pragma once

// Everything that is the same on all back ends. Include tutti.hpp or nccl.hpp, which add one.

#include <tutti/bootstrap/spawn.hpp>
#include <tutti/collectives/all_gather.hpp>
#include <tutti/collectives/all_reduce.hpp>
#include <tutti/collectives/all_to_all.hpp>
#include <tutti/collectives/barrier.hpp>
#include <tutti/collectives/broadcast.hpp>
#include <tutti/collectives/coalesced.hpp>
#include <tutti/collectives/gather.hpp>
#include <tutti/collectives/probe.hpp>
#include <tutti/collectives/reduce.hpp>
#include <tutti/collectives/reduce_scatter.hpp>
#include <tutti/collectives/refusals.hpp>
#include <tutti/collectives/scatter.hpp>
#include <tutti/collectives/send_recv.hpp>
#include <tutti/collectives/uneven_along.hpp>
#include <tutti/comm/communicator.hpp>
#include <tutti/comm/embedding.hpp>
#include <tutti/comm/group.hpp>
#include <tutti/core/view.hpp>
#include <tutti/memory/array.hpp>
#include <tutti/memory/copy.hpp>
#include <tutti/memory/elementwise.hpp>
#include <tutti/memory/memory_buffer.hpp>
#include <tutti/memory/registration.hpp>
#include <tutti/objects/objects.hpp>
#include <tutti/objects/tensor_dict.hpp>
#include <tutti/parallel/context.hpp>
#include <tutti/parallel/mappings.hpp>
#include <tutti/parallel/max_connections.hpp>
#include <tutti/parallel/rng.hpp>
#include <tutti/parameters/buckets.hpp>
#include <tutti/parameters/parameter_gather.hpp>
#include <tutti/parameters/parameter_sync.hpp>
#include <tutti/parameters/reshard.hpp>
#include <tutti/sharding/heads.hpp>
#include <tutti/sharding/shard_copy.hpp>
#include <tutti/sharding/split_config.hpp>

// Contexts, parameters, resharding and tensor dictionaries have large parts that are templates on the back
// end alone. With separate compilation, only the implementation file sees their definitions, so each back
// end's header instantiates them there with this macro, in namespace tutti.
#ifdef TUTTI_IMPLEMENTATION
#define TUTTI_INSTANTIATE(B)                                                                             \
  template class ParallelContext<B>;                                                                     \
  template class Parameters<B>;                                                                          \
  template void initial_sync(Parameters<B>&, Sync, Site);                                                \
  template void reduce_gradients(Parameters<B>&, GradientOptions, Site);                                 \
  template std::vector<std::string> unequal_parameters(Parameters<B>&, Site);                            \
  template void check_in_sync(Parameters<B>&, Site);                                                     \
  template void detail::gather_shards(const detail::ParameterSet<B>&, const detail::ParameterState<B>&,  \
                                      const std::optional<detail::WholeTensor>&, std::optional<int>,     \
                                      const Site&);                                                      \
  template void detail::scatter_shards(const detail::ParameterSet<B>&, const detail::ParameterState<B>&, \
                                       const std::optional<detail::WholeTensor>&, int, const Site&);     \
  template void detail::reshard_splits(const OnStream<B>&, const Shape&, const SplitConfig&,             \
                                       const SplitConfig&, const detail::ReshardBuffers&, const Site&);  \
  template void detail::reshard_slices(const OnStream<B>&, const ShardedInfo&, const ShardedInfo&,       \
                                       const detail::ReshardBuffers&, const Site&);                      \
  template void detail::broadcast_dict(const OnStream<B>&, TensorDict<B>&, int, const Site&)
#else
#define TUTTI_INSTANTIATE(B) static_assert(true)
#endif
