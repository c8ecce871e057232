#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <tutti/memory/copy.hpp>
#include <tutti/parameters/parameters.hpp>
#include <tutti/sharding/overlap.hpp>

namespace tutti {
namespace detail {

/// Moves a parameter's shards to or from its whole tensor, one at a time through scratch memory.
template <Backend B>
class Assembly {
 public:
  Assembly(const Model<B>& model, std::string_view name, std::optional<int> root, const Cause& cause)
      : model_{model}, entry_{model.at(name, cause.name(), cause.site)}, root_{root}, cause_{cause} {}

  template <Buffer Whole>
  void gather(Whole& whole) {
    if (!entry_.sharding) {
      if (const std::string flaw = flaw_in_whole(whole); !flaw.empty()) refuse({flaw});
      if (region_of(whole).bytes != 0)
        copy({region_of(whole).data, entry_.bytes.data(), entry_.bytes.size()});
      return finish();
    }
    agree(holds_whole() ? flaw_in_whole(whole) : "");
    if (const std::string flaw = flaw_in_cover(shards_); !flaw.empty()) refuse({flaw});
    for (int rank = 0; rank < group().size(); ++rank) {
      const Region shard = rank == group().rank() ? entry_.values.region : scratch_for(rank);
      if (!root_) {
        move(Kind::broadcast, shard, rank);
      } else if (rank != *root_ && (holds_whole() || rank == group().rank())) {
        move(holds_whole() ? Kind::recv : Kind::send, shard, holds_whole() ? rank : *root_);
      }
      if (holds_whole()) place(Toward::whole, rank, whole, shard);
    }
    finish();
  }

  template <Buffer Whole>
  void scatter(Whole& whole) {
    if (!entry_.sharding)
      refuse({"it is not sharded, so it has no group; copy into it, then call initial_sync"});
    agree(holds_whole() ? flaw_in_whole(whole) : "");
    if (!holds_whole()) move(Kind::recv, entry_.values.region, *root_);
    for (int rank = 0; holds_whole() && rank < group().size(); ++rank) {
      const Region shard = rank == *root_ ? entry_.values.region : scratch_for(rank);
      place(Toward::shard, rank, whole, shard);
      if (rank != *root_) move(Kind::send, shard, rank);
    }
    finish();
  }

 private:
  [[nodiscard]] const Communicator<B>& group() const { return *entry_.shard_group; }
  [[nodiscard]] bool holds_whole() const { return !root_ || *root_ == group().rank(); }
  [[nodiscard]] typename B::Engine& engine() const {
    return state_at(entry_.sharding ? group() : *model_.world, cause_.site).engine();
  }

  [[noreturn]] void refuse(TextParts reason) const {
    model_.refuse(entry_.name, cause_.name(), cause_.site, reason);
  }

  template <Buffer Whole>
  std::string flaw_in_whole(Whole& whole) const {
    const Shape& expected = entry_.unsharded_shape();
    const Shape shape = shape_of(whole);
    const Region region = region_of(whole);
    if (dtype_v<ElementOf<Whole>> != entry_.dtype ||
        sizeof(ElementOf<Whole>) != entry_.values.element_bytes) {
      return text({"it has ", entry_.values.element_bytes, "-byte elements of ", name_of(entry_.dtype),
                   ", but the whole tensor has ", sizeof(ElementOf<Whole>), "-byte elements of ",
                   name_of(dtype_v<ElementOf<Whole>>)});
    }
    if (count_of(whole) != element_count(expected) || (shape.size() > 1 && shape != expected))
      return text({"the whole tensor is ", to_string(shape), ", but must be ", to_string(expected)});
    if (!is_contiguous(whole)) return strided_buffer;
    if (region.bytes != 0 && region.data == nullptr) return "the whole tensor's pointer is null";
    return region.overlaps(entry_.values.region) ? "the whole tensor overlaps the parameter" : "";
  }

  /// Gives every rank the first complaint of any, so that none waits for a root whose buffer is wrong.
  void agree(std::string complaint) {
    if (root_ && (*root_ < 0 || *root_ >= group().size()))
      complaint = text({"root ", *root_, " is not among the ", group().size(), " ranks of its group"});
    for (int rank = 0; const std::string& words : gather_texts(group(), complaint, cause_)) {
      if (!words.empty()) refuse({"on rank ", rank, " of its group, ", words});
      ++rank;
    }
    expect_same_lines(group(),
                      text({in_quotes(entry_.name), " ", to_string(entry_.unsharded_shape()), " ",
                            name_of(entry_.dtype), root_ ? text({" with root ", *root_}) : "", "\n"}),
                      "a parameter", cause_);
    const ShardedInfo& own = *entry_.sharding;
    shards_ = gather_lists(group(), std::span{&own, 1}, cause_);
  }

  Region scratch_for(int rank) {
    const auto bytes_of = [&](const ShardedInfo& shard) {
      return element_count(shard.local_shape) * entry_.values.element_bytes;
    };
    if (!scratch_ && holds_whole()) {
      std::size_t largest = 0;
      for (const ShardedInfo& shard : shards_) largest = std::max(largest, bytes_of(shard));
      scratch_ = B::Engine::allocate(largest, group().device());
    }
    return {scratch_.get(), bytes_of(shards_[to_size(rank)])};
  }

  void move(Kind kind, const Region& shard, int peer) const {
    submit(group().on(model_.stream), {.kind = kind,
                                       .origin = cause_.origin,
                                       .dtype = entry_.dtype,
                                       .root = peer,
                                       .element_bytes = entry_.values.element_bytes,
                                       .in = kind == Kind::recv ? Region{} : shard,
                                       .out = kind == Kind::send ? Region{} : shard,
                                       .site = cause_.site});
  }

  template <Buffer Whole>
  void place(Toward toward, int rank, Whole& whole, const Region& shard) const {
    const ShardedInfo& info = shards_[to_size(rank)];
    const std::span typed{reinterpret_cast<ElementOf<Whole>*>(shard.data), element_count(info.local_shape)};
    copy_shard(toward, info, whole, typed, cause_.site, [this](const Copy& patch) { copy(patch); });
  }

  void copy(const Copy& patch) const {
    finish();  // CUDA's copies of pageable memory wait for the stream with no deadline
    engine().copy(patch, model_.stream, cause_.name(), cause_.site);
  }

  void finish() const { engine().finish(model_.stream, cause_.name(), cause_.site); }

  const Model<B>& model_;
  const Entry<B>& entry_;
  std::optional<int> root_;
  Cause cause_;
  std::vector<ShardedInfo> shards_;
  Allocation scratch_;
};

}  // namespace detail

/// Collective over the group that the parameter is cut among, and blocks the host. Joins its shards, without
/// padding, into `whole`, in host memory or the back end's: on all ranks, or only on `root`, a rank of that
/// group. Every rank gets any rank's ArgumentError about `whole`. One that is not sharded is copied, locally.
template <Backend B, detail::CopyableOn<Communicator<B>> Whole>
  requires Writable<Whole>
void gather_parameter(const Parameters<B>& parameters, std::string_view name, Whole&& whole,
                      std::optional<int> root = {}, Site site = Site::current()) {
  detail::Assembly<B>{model_of(parameters), name, root, {detail::origin_named<"gather_parameter">(), site}}
      .gather(whole);
}

/// The reverse: fills every rank's shard from `whole` on `root`. Padding becomes zero. Elsewhere `whole` may
/// be empty.
template <Backend B, detail::CopyableOn<Communicator<B>> Whole>
void scatter_parameter(Parameters<B>& parameters, std::string_view name, Whole&& whole, int root,
                       Site site = Site::current()) {
  detail::Assembly<B>{model_of(parameters), name, root, {detail::origin_named<"scatter_parameter">(), site}}
      .scatter(whole);
}

}  // namespace tutti
