#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include <tutti/memory/allocating_step.hpp>
#include <tutti/parallel/host_gather.hpp>
#include <tutti/parameters/parameter_gather.hpp>
#include <tutti/sharding/overlap.hpp>
#include <tutti/sharding/shard_copy.hpp>

namespace tutti::detail {

/// Moves a parameter's shards to or from its whole tensor, one at a time through scratch memory.
template <Backend B>
class ShardGatherScatter {
 public:
  ShardGatherScatter(const ParameterSet<B>& set, const ParameterState<B>& parameter,
                     const std::optional<WholeTensor>& whole, std::optional<int> root, const UserCall& call)
      : set_{set}, parameter_{parameter}, whole_{whole}, root_{root}, call_{call} {}

  void run(CopyDirection direction) {
    const auto body = [&] { direction == CopyDirection::to_whole ? gather() : scatter(); };
    parameter_.sharding ? allocating_step(comm(), call_.name(), call_.site, body)
                        : local_step(call_.name(), call_.site, body);
  }

 private:
  void gather() {
    if (!parameter_.sharding) {
      if (const std::string reason = whole_tensor_error(); !reason.empty()) refuse({reason});
      if (!parameter_.bytes.empty())
        copy({whole_->buffer.region.data, parameter_.bytes.data(), parameter_.bytes.size()});
      return finish();
    }
    check_and_gather_layouts();
    if (const std::string reason = coverage_error(shards_); !reason.empty()) refuse({reason});
    for (int rank = 0; rank < group().size(); ++rank) {
      const Region shard = rank == group().rank() ? parameter_.values.region : scratch_for(rank);
      if (!root_) {
        communicate(Kind::broadcast, shard, rank);
      } else if (rank != *root_ && (holds_whole() || rank == group().rank())) {
        communicate(holds_whole() ? Kind::recv : Kind::send, shard, holds_whole() ? rank : *root_);
      }
      if (holds_whole()) copy_shard(CopyDirection::to_whole, rank, shard);
    }
    finish();
  }

  void scatter() {
    if (!parameter_.sharding)
      refuse({"it is not sharded, so it has no group; copy into it, then call initial_sync"});
    check_and_gather_layouts();
    if (!holds_whole()) communicate(Kind::recv, parameter_.values.region, *root_);
    for (int rank = 0; holds_whole() && rank < group().size(); ++rank) {
      const Region shard = rank == *root_ ? parameter_.values.region : scratch_for(rank);
      copy_shard(CopyDirection::to_shard, rank, shard);
      if (rank != *root_) communicate(Kind::send, shard, rank);
    }
    finish();
  }

  [[nodiscard]] const Communicator<B>& group() const { return *parameter_.shard_group; }
  [[nodiscard]] bool holds_whole() const { return whole_.has_value(); }
  [[nodiscard]] CommState<B>& comm() const {
    return state_at(parameter_.sharding ? group() : *set_.world, call_.site);
  }

  [[noreturn]] void refuse(TextParts reason) const {
    set_.refuse(parameter_.name, call_.name(), call_.site, reason);
  }

  [[nodiscard]] std::string whole_tensor_error() const {
    const Shape& expected = parameter_.unsharded_shape();
    const UntypedBuffer& buffer = whole_->buffer;
    const Shape& shape = whole_->shape;
    const Region& region = buffer.region;
    if (buffer.dtype != parameter_.dtype || buffer.element_bytes != parameter_.values.element_bytes) {
      return text({"it has ", parameter_.values.element_bytes, "-byte elements of ",
                   name_of(parameter_.dtype), ", but the whole tensor has ", buffer.element_bytes,
                   "-byte elements of ", name_of(buffer.dtype)});
    }
    if (region.bytes / buffer.element_bytes != element_count(expected) ||
        (shape.size() > 1 && shape != expected))
      return text({"the whole tensor is ", to_string(shape), ", but must be ", to_string(expected)});
    if (!whole_->is_contiguous) return strided_buffer;
    if (region.bytes != 0 && region.data == nullptr) return "the whole tensor's pointer is null";
    return region.overlaps(parameter_.values.region) ? "the whole tensor overlaps the parameter" : "";
  }

  /// Collective. All ranks throw the first error of any, so that none waits for a root whose buffer is wrong.
  void check_and_gather_layouts() {
    std::string own_error = holds_whole() ? whole_tensor_error() : "";
    if (root_ && (*root_ < 0 || *root_ >= group().size()))
      own_error = text({"root ", *root_, " is not among the ", group().size(), " ranks of its group"});
    for (int rank = 0; const std::string& error : gather_texts(group(), own_error, call_)) {
      if (!error.empty()) refuse({"on rank ", rank, " of its group, ", error});
      ++rank;
    }
    expect_same_lines(group(),
                      text({in_quotes(parameter_.name), " ", to_string(parameter_.unsharded_shape()), " ",
                            name_of(parameter_.dtype), root_ ? text({" with root ", *root_}) : "", "\n"}),
                      "a parameter", call_);
    const ShardedInfo& own = *parameter_.sharding;
    shards_ = gather_lists(group(), std::span{&own, 1}, call_);
  }

  Region scratch_for(int rank) {
    const auto bytes_of = [&](const ShardedInfo& shard) {
      return element_count(shard.local_shape) * parameter_.values.element_bytes;
    };
    if (!scratch_ && holds_whole()) {
      std::size_t largest = 0;
      for (const ShardedInfo& shard : shards_) largest = std::max(largest, bytes_of(shard));
      scratch_ = B::Engine::allocate(largest, group().device());
    }
    return {scratch_.get(), bytes_of(shards_[to_size(rank)])};
  }

  void communicate(Kind kind, const Region& shard, int peer) const {
    submit(group().on(set_.stream), {.kind = kind,
                                     .origin = call_.origin,
                                     .dtype = parameter_.dtype,
                                     .root = peer,
                                     .element_bytes = parameter_.values.element_bytes,
                                     .in = kind == Kind::recv ? Region{} : shard,
                                     .out = kind == Kind::send ? Region{} : shard,
                                     .site = call_.site});
  }

  /// Copies between the shard of `rank`, which is at `shard`, and its place in the whole tensor.
  void copy_shard(CopyDirection direction, int rank, const Region& shard) const {
    const ShardedInfo& info = shards_[to_size(rank)];
    if (direction == CopyDirection::to_shard && has_padding(info))
      copy({.to = shard.data, .width = shard.bytes});
    for (const SlicesPair& pair : info.slices_pairs) {
      for_each_rect(info, pair, [&](const CopyRect& rect) {
        copy(copy_of(direction, rect, shard.data, whole_->buffer.region.data,
                     parameter_.values.element_bytes));
      });
    }
  }

  void copy(const Copy& strided) const {
    // CUDA's copies of pageable memory wait for the stream with no deadline.
    comm().await_unwaited(footprint_of(strided), call_.name(), call_.site);
    finish();
    comm().engine().copy(strided, set_.stream, call_.name(), call_.site);
  }

  void finish() const { comm().engine().finish(set_.stream, call_.name(), call_.site); }

  const ParameterSet<B>& set_;
  const ParameterState<B>& parameter_;
  const std::optional<WholeTensor>& whole_;
  std::optional<int> root_;
  UserCall call_;
  std::vector<ShardedInfo> shards_;
  Allocation scratch_;
};

template <Backend B>
void gather_shards(const ParameterSet<B>& set, const ParameterState<B>& parameter,
                   const std::optional<WholeTensor>& whole, std::optional<int> root, const Site& site) {
  ShardGatherScatter<B>{set, parameter, whole, root, {origin_named<"gather_parameter">(), site}}.run(
      CopyDirection::to_whole);
}

template <Backend B>
void scatter_shards(const ParameterSet<B>& set, const ParameterState<B>& parameter,
                    const std::optional<WholeTensor>& whole, int root, const Site& site) {
  ShardGatherScatter<B>{set, parameter, whole, root, {origin_named<"scatter_parameter">(), site}}.run(
      CopyDirection::to_shard);
}

}  // namespace tutti::detail
