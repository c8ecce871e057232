#pragma once

#include <cstddef>
#include <optional>
#include <utility>
#include <vector>

#include <tutti/comm/group.hpp>
#include <tutti/parameters/replicas.hpp>
#include <tutti/sharding/shard_copy.hpp>

namespace tutti::detail {

/// One launch on a communicator, of in-place calls on parameters or on their shared boxes.
template <Backend B>
class ReplicaLaunch {
 public:
  ReplicaLaunch(const ParameterSet<B>& set, const Communicator<B>& comm, const UserCall& call)
      : set_{set}, call_{call}, calls_{comm.on(set.stream), call.site} {}

  /// Without a reduction, it broadcasts. A `scaling` goes with a sum, and must outlive the call.
  void add(const Replica<B>& replica, const UntypedBuffer& buffer, std::optional<Reduction> reduction,
           const Scaling* scaling = nullptr) {
    Region region = buffer.region;
    if (replica.box != nullptr)
      region = copy_box(boxes_.emplace_back(replica, &buffer), CopyDirection::to_shard);
    Reducer kernel{buffer.kernel};
    kernel.scaling = scaling;
    submit(calls_, {.kind = reduction ? Kind::all_reduce : Kind::broadcast,
                    .origin = call_.origin,
                    .reduction = reduction.value_or(Reduction::sum),
                    .dtype = buffer.dtype,
                    .element_bytes = buffer.element_bytes,
                    .in = region,
                    .out = region,
                    .kernel = kernel,
                    .site = call_.site});
  }

  void run() {
    calls_.launch();
    for (const BoxOfBuffer& box : boxes_) static_cast<void>(copy_box(box, CopyDirection::to_whole));
  }

 private:
  using BoxOfBuffer = std::pair<Replica<B>, const UntypedBuffer*>;

  /// Copies a strided box to or from its scratch memory. Returns where the box is contiguous.
  [[nodiscard]] Region copy_box(const BoxOfBuffer& box, CopyDirection direction) const {
    const Replica<B>& replica = box.first;
    const ShardedInfo info = box_as_shard(replica.box->pair.local_slices, replica.parameter->shape);
    const std::size_t size = box.second->element_bytes;
    std::byte* const data = box.second->region.data;
    std::byte* const scratch = replica.box->scratch.get();
    Region packed{scratch, element_count(info.local_shape) * size};
    for_each_rect(info, info.slices_pairs[0], [&](const CopyRect& rect) {
      if (scratch == nullptr) {
        packed.data = data + rect.global.offset * size;
        return;
      }
      state_at(*set_.world, call_.site)
          .copy(copy_of(direction, rect, scratch, data, size), set_.stream, call_.name(), call_.site);
    });
    return packed;
  }

  const ParameterSet<B>& set_;
  const UserCall& call_;
  Group<B> calls_;
  std::vector<BoxOfBuffer> boxes_;
};

}  // namespace tutti::detail
