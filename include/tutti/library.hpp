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
#include <tutti/collectives/reduce.hpp>
#include <tutti/collectives/reduce_scatter.hpp>
#include <tutti/collectives/refusals.hpp>
#include <tutti/collectives/scatter.hpp>
#include <tutti/collectives/send_recv.hpp>
#include <tutti/collectives/uneven.hpp>
#include <tutti/comm/communicator.hpp>
#include <tutti/comm/group.hpp>
#include <tutti/core/view.hpp>
#include <tutti/memory/array.hpp>
#include <tutti/memory/copy.hpp>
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
#include <tutti/sharding/shard_copy.hpp>
#include <tutti/sharding/split_config.hpp>
