#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include <tutti/comm/group.hpp>
#include <tutti/parameters/replicas.hpp>
#include <tutti/sharding/shard_copy.hpp>

namespace tutti::detail {

/// A replica as contiguous bytes. A strided box is copied to its scratch memory and back.
template <Backend B>
class PackedReplica {
 public:
  PackedReplica(const ParameterSet<B>& set, const Replica<B>& replica, const UntypedBuffer& buffer,
                const UserCall& call)
      : set_{&set}, replica_{&replica}, buffer_{&buffer}, call_{&call} {}

  [[nodiscard]] Region pack() const {
    if (replica_->box == nullptr) return buffer_->region;
    return copy(CopyDirection::to_shard);
  }

  void unpack() const {
    if (replica_->box != nullptr) static_cast<void>(copy(CopyDirection::to_whole));
  }

 private:
  [[nodiscard]] Region copy(CopyDirection direction) const {
    const ShardedInfo info = box_as_shard(replica_->box->pair.local_slices, replica_->parameter->shape);
    const std::size_t size = buffer_->element_bytes;
    std::byte* const scratch = replica_->box->scratch.get();
    Region packed{scratch, element_count(info.local_shape) * size};
    for_each_rect(info, info.slices_pairs[0], [&](const CopyRect& rect) {
      if (scratch == nullptr) {
        packed.data = buffer_->region.data + rect.global.offset * size;
        return;
      }
      state_at(*set_->world, call_->site)
          .engine()
          .copy(copy_of(direction, rect, scratch, buffer_->region.data, size), set_->stream, call_->name(),
                call_->site);
    });
    return packed;
  }

  const ParameterSet<B>* set_;
  const Replica<B>* replica_;
  const UntypedBuffer* buffer_;
  const UserCall* call_;
};

/// One launch on a replica group, of an in-place call for each replica.
template <Backend B>
class ReplicaLaunch {
 public:
  ReplicaLaunch(const ParameterSet<B>& set, const ReplicaGroup<B>& group, const UserCall& call)
      : set_{set}, call_{call}, calls_{group.comm->on(set.stream), call.site} {}

  /// Without a reduction, it broadcasts.
  void add(const Replica<B>& replica, const UntypedBuffer& buffer, std::optional<Reduction> reduction) {
    const Region region = packed_.emplace_back(set_, replica, buffer, call_).pack();
    submit(calls_, {.kind = reduction ? Kind::all_reduce : Kind::broadcast,
                    .origin = call_.origin,
                    .reduction = reduction.value_or(Reduction::sum),
                    .dtype = buffer.dtype,
                    .element_bytes = buffer.element_bytes,
                    .in = region,
                    .out = region,
                    .kernel = buffer.kernel,
                    .site = call_.site});
  }

  void run() {
    calls_.launch();
    for (const PackedReplica<B>& packed : packed_) packed.unpack();
  }

 private:
  const ParameterSet<B>& set_;
  const UserCall& call_;
  Group<B> calls_;
  std::vector<PackedReplica<B>> packed_;
};

}  // namespace tutti::detail
