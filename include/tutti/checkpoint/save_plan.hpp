#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include <tutti/checkpoint/deduplicate.hpp>
#include <tutti/checkpoint/save_input.hpp>
#include <tutti/checkpoint/stored_type.hpp>
#include <tutti/objects/codec.hpp>

// Which rank saves what. Each rank lists a write item for every parameter of which it holds the first copy.
// The lists are all-gathered, and every rank merges them into the same plan: a Catalog in which each shard
// names its writer, and each box of a tensor has exactly one.
namespace tutti::detail {

struct ShardMetadata {
  Shape shape;
  Shape unsharded_shape;
  std::uint64_t dtype;
  std::uint64_t tensor_id;  ///< equal on the ranks whose shards of this name are of one tensor
};

/// A name in the checkpoint, and the shard that one rank can write under it.
using WriteItem = std::tuple<std::string, ShardMetadata, std::vector<SlicesPair>>;

/// `type` is null if the rank's elements have no dtype.
inline void expect_same_type_and_shape(const std::string& name, const StoredTensor& tensor,
                                       const StoredType* type, const Shape& shape, std::size_t rank) {
  if (tensor.type == type && tensor.shape == shape) return;
  throw Failure{ErrorKind::argument,
                text({"parameter ", excerpt(name), " is ", to_string(tensor.shape), " of ", tensor.type->name,
                      " on rank ", tensor.shards[0].writer, ", but ", to_string(shape), " of ",
                      type != nullptr ? type->name : "no dtype", " on rank ", rank})};
}

/// One parameter of this rank, which it may have to write.
struct SaveCandidate {
  const SaveInput* input;
  const ParameterInfo* parameter;

  [[nodiscard]] const std::string& name() const {
    return parameter->tie ? parameter->tie->key : parameter->name;
  }
  [[nodiscard]] ShardedInfo info() const {
    return parameter->sharding ? ShardedInfo{*parameter->sharding} : whole_as_shard(parameter->shape);
  }

  /// Of the ranks with the same values, only the first saves them.
  [[nodiscard]] bool is_first_copy() const {
    for (const Axis axis : all_axes) {
      if (!parameter->is_sharded_along(axis) && !is_unrelated_along(axis) && along(axis).rank != 0)
        return false;
    }
    return !parameter->tie ||
           std::ranges::min(parameter->tie->global_ranks) == input->world.world_ranks[rank()];
  }

  [[nodiscard]] WriteItem write_item() const {
    if (parameter->dtype == DType::opaque || size_of(parameter->dtype) != parameter->values.element_bytes) {
      throw Failure{ErrorKind::argument,
                    text({"parameter ", excerpt(parameter->name), " cannot be saved: its ",
                          parameter->values.element_bytes, "-byte elements are not of a dtype"})};
    }
    std::uint64_t tensor_id = 0;
    for (const Axis axis : all_axes)
      tensor_id =
          mix(tensor_id,
              is_unrelated_along(axis) && !parameter->is_sharded_along(axis) ? to_size(along(axis).rank) : 0);
    const ShardedInfo own = info();
    return {name(),
            {own.local_shape, own.unsharded_shape, static_cast<std::uint64_t>(parameter->dtype), tensor_id},
            {own.slices_pairs.begin(), own.slices_pairs.end()}};
  }

  /// A parameter that this rank skips as a copy must be in the plan, or it would be lost.
  void expect_in(const Catalog& plan) const {
    const auto saved = plan.find(name());
    if (saved == plan.end()) {
      throw Failure{ErrorKind::argument,
                    text({"no rank would save ", excerpt(name()), ": it counts as replicated, but the first ",
                          "of its replicas lacks it; mark_distinct says along which axis it differs"})};
    }
    expect_same_type_and_shape(name(), saved->second, stored_type(parameter->dtype),
                               parameter->unsharded_shape(), rank());
  }

  /// The ranks in the name of its file, which is one shard of `tensor`; nullopt if it needs no file.
  [[nodiscard]] std::optional<std::string> rank_suffix(const StoredTensor& tensor) const {
    if (!parameter->sharding) return "";
    const auto place = [](const char* axis, TextPart rank, TextPart size) {
      return text({"_", axis, "-rank-", rank, "-of-", size});
    };
    const auto place_along = [&](const char* word, Axis axis) {
      return place(word, along(axis).rank, along(axis).size);
    };
    const std::string stage = place_along("pp", Axis::pp);
    if (!spans_data_axes(tensor)) {
      return stage + place_along("tp", Axis::tp) +
             (parameter->is_sharded_along(Axis::ep) ? place_along("exp", Axis::ep) : "");
    }
    // nanotron's names cannot express a cut along dp or cp, so the non-empty shards are numbered as tp ranks.
    std::vector<std::uint64_t> writers;
    for (const StoredShard& shard : tensor.shards) {
      if (writers.empty() || !shard.pairs.empty()) writers.push_back(shard.writer);
    }
    const auto own = std::find(writers.begin(), writers.end(), rank());
    if (own == writers.end()) return std::nullopt;
    return stage + place("tp", own - writers.begin(), writers.size());
  }

  /// Whether the ranks that hold its shards differ along dp or cp.
  [[nodiscard]] bool spans_data_axes(const StoredTensor& tensor) const {
    const std::size_t step = to_size(along(Axis::tp).size);
    const std::size_t places = to_size(along(Axis::dp).size * along(Axis::cp).size);
    return std::ranges::any_of(tensor.shards, [&](const StoredShard& shard) {
      return shard.writer / step % places != rank() / step % places;
    });
  }

  [[nodiscard]] std::size_t rank() const { return input->rank(); }
  [[nodiscard]] const CommInfo& along(Axis axis) const { return input->along(axis); }
  /// Whether this name means another tensor on the other ranks along `axis`, unless it is sharded there.
  [[nodiscard]] bool is_unrelated_along(Axis axis) const {
    return axis == Axis::pp || parameter->is_distinct_along(axis);
  }
};

/// Merges every rank's encoded write items. Of the ranks that hold the same box, the first writes it.
inline Catalog merge_write_items(const std::vector<std::string>& encoded) {
  Catalog catalog;
  std::map<std::string, std::uint64_t> tensor_ids;
  for (std::size_t rank = 0; rank < encoded.size(); ++rank) {
    std::vector<WriteItem> items;
    if (!decode(encoded[rank], items))
      throw Failure{ErrorKind::backend, text({"the parameters of rank ", rank, " arrived malformed"})};
    const auto source = std::make_shared<FileVersion>(FileVersion{text({"rank ", rank})});
    for (auto& [name, metadata, pairs] : items) {
      const StoredType* type = stored_type(static_cast<DType>(metadata.dtype));
      StoredTensor& tensor =
          catalog.try_emplace(name, StoredTensor{type, metadata.unsharded_shape}).first->second;
      tensor.shards.push_back(
          {.file = source, .shape = metadata.shape, .pairs = std::move(pairs), .writer = rank});
      const std::uint64_t first = tensor.shards[0].writer;
      const bool repeats = tensor.shards.size() > 1 && tensor.shards.end()[-2].writer == rank;
      if (repeats || tensor_ids.emplace(name, metadata.tensor_id).first->second != metadata.tensor_id) {
        throw Failure{ErrorKind::argument,
                      text({"ranks ", first, " and ", rank, " have unrelated parameters named ",
                            excerpt(name), "; give them different names, or mark them as tied or sharded"})};
      }
      expect_same_type_and_shape(name, tensor, type, metadata.unsharded_shape, rank);
    }
  }
  for (auto& [name, tensor] : catalog) deduplicate_shards(name, tensor);
  return catalog;
}

}  // namespace tutti::detail
