#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/checkpoint/deduplicate.hpp>
#include <tutti/checkpoint/packing.hpp>
#include <tutti/checkpoint/set_access.hpp>
#include <tutti/core/serialization.hpp>

// Which rank saves what. Each rank lists a write item for every parameter of which it holds the first copy.
// The lists are all-gathered, and every rank merges them into the same plan: a Catalog in which each shard
// names its writer, and each box of a tensor has exactly one.
namespace tutti::detail {

/// A name in the checkpoint, and the shard that one rank can write under it. Its encoding has only the
/// dimensions and pairs in use, as a model may have 100,000 tensors.
struct WriteItem {
  std::string_view name;
  const StoredType* type = nullptr;
  std::uint64_t tensor_id = 0;  ///< equal on the ranks whose shards of this name are of one tensor
  ShardedInfo info{};

  void encode(std::string& out) const {
    put_string(out, name);
    put_string(out, type->name);
    put(out, tensor_id);
    put(out, static_cast<std::uint8_t>(info.local_shape.size()));
    put(out, static_cast<std::uint8_t>(info.slices_pairs.size()));
    for (std::size_t axis = 0; axis < info.local_shape.size(); ++axis) {
      put(out, info.local_shape[axis]);
      put(out, info.unsharded_shape[axis]);
      for (const SlicesPair& pair : info.slices_pairs) {
        put(out, pair.local_slices[axis]);
        put(out, pair.global_slices[axis]);
      }
    }
  }

  /// nullopt if it is malformed.
  static std::optional<WriteItem> decode(ByteReader& reader) {
    WriteItem item{reader.take_string(SIZE_MAX), stored_type(reader.take_string(SIZE_MAX)),
                   reader.take<std::uint64_t>()};
    const std::size_t dimensions = reader.take<std::uint8_t>();
    const std::size_t pairs = reader.take<std::uint8_t>();
    if (item.type == nullptr || dimensions > max_dimensions || pairs > max_chunks) return std::nullopt;
    item.info.slices_pairs.count = pairs;
    for (std::size_t axis = 0; axis < dimensions; ++axis) {
      item.info.local_shape.push_back(reader.take<std::int64_t>());
      item.info.unsharded_shape.push_back(reader.take<std::int64_t>());
      for (SlicesPair& pair : item.info.slices_pairs) {
        pair.local_slices.push_back(reader.take<Slice>());
        pair.global_slices.push_back(reader.take<Slice>());
      }
    }
    return reader.ok() ? std::optional{item} : std::nullopt;
  }
};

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
  const SetAccess* set;
  const ParameterInfo* parameter;

  [[nodiscard]] const std::string& name() const {
    return parameter->tie ? parameter->tie->key : parameter->name;
  }

  /// Null if its elements have no dtype, nor a load has given them one.
  [[nodiscard]] const StoredType* type() const {
    const UntypedBuffer& values = parameter->values;
    if (parameter->dtype != DType::opaque)
      return size_of(parameter->dtype) == values.element_bytes ? stored_type(parameter->dtype) : nullptr;
    return stored_type(values.stored.declared != nullptr ? values.stored.declared : values.stored.loaded);
  }

  /// Its shard, in values of `type`.
  [[nodiscard]] ShardedInfo info(const StoredType& type) const {
    const std::optional<ShardedInfo> values =
        in_values(parameter->sharding ? ShardedInfo{*parameter->sharding} : whole_as_shard(parameter->shape),
                  parameter->values.element_bytes, type);
    if (!values) reject({"rows or slices do not hold whole values of ", type.name});
    return *values;
  }

  /// Of the ranks with the same values, only the first saves them.
  [[nodiscard]] bool is_first_copy() const {
    for (const Axis axis : all_axes) {
      if (!parameter->is_sharded_along(axis) && !is_unrelated_along(axis) && along(axis).rank != 0)
        return false;
    }
    return !parameter->tie ||
           std::ranges::min(parameter->tie->global_ranks) == set->world.world_ranks[rank()];
  }

  [[nodiscard]] WriteItem write_item() const {
    const StoredType* own_type = type();
    if (own_type == nullptr) {
      reject({parameter->values.element_bytes, "-byte elements are not of a dtype; they take one from ",
              "Checkpoint::load(parameters), or from the stored_dtype of their dtype_traits"});
    }
    std::uint64_t tensor_id = 0;
    for (const Axis axis : all_axes)
      tensor_id = mix(tensor_id, is_unrelated_along(axis) ? first_holder_along(axis) : 0);
    return {name(), own_type, tensor_id, info(*own_type)};
  }

  /// A parameter that this rank skips as a copy must be in the plan, or it would be lost.
  void expect_in(const Catalog& plan) const {
    const auto saved = plan.find(name());
    if (saved == plan.end()) {
      throw Failure{ErrorKind::argument,
                    text({"no rank would save ", excerpt(name()), ": it counts as replicated, but the first ",
                          "of its replicas lacks it; mark_distinct says along which axis it differs"})};
    }
    // A copy that was broadcast, not loaded, has the dtype of the first.
    const StoredType* own =
        type() == nullptr && parameter->dtype == DType::opaque ? saved->second.type : type();
    expect_same_type_and_shape(name(), saved->second, own,
                               own != nullptr ? info(*own).unsharded_shape : parameter->unsharded_shape(),
                               rank());
  }

  [[noreturn]] void reject(TextParts reason) const {
    throw Failure{ErrorKind::argument,
                  text({"parameter ", excerpt(parameter->name), " cannot be saved: its ", text(reason)})};
  }

  [[nodiscard]] std::size_t rank() const { return set->rank(); }
  [[nodiscard]] const CommInfo& along(Axis axis) const { return set->along(axis); }
  /// Whether this name means another tensor on the other ranks along `axis`, unless it is sharded there.
  [[nodiscard]] bool is_unrelated_along(Axis axis) const {
    return axis == Axis::pp || parameter->is_distinct_along(axis);
  }
  /// The first rank along `axis` that holds a shard of this rank's tensor.
  [[nodiscard]] std::size_t first_holder_along(Axis axis) const {
    if (!parameter->is_sharded_along(axis)) return to_size(along(axis).rank);
    const std::vector<int>& ranks = along(axis).world_ranks;
    return static_cast<std::size_t>(std::ranges::find_first_of(ranks, parameter->sharding->global_ranks) -
                                    ranks.begin());
  }
};

/// Takes from each pair what an earlier one holds too, as neighbours do a key/value head. A checkpoint's
/// boxes may be equal, but must not overlap in part.
inline void keep_first_copies(StoredTensor& tensor) {
  std::vector<Slices> boxes;
  for (const StoredShard& shard : tensor.shards) {
    for (const SlicesPair& pair : shard.pairs)
      boxes.push_back(with_explicit_stops(pair.global_slices, tensor.shape));
  }
  if (boxes.size() < 2) return;
  std::vector<std::vector<Slices>> first_held(boxes.size());
  std::vector<bool> is_cut(boxes.size());
  for (const Cell& cell : cells_of(boxes)) {
    first_held[cell.inside[0]].push_back(cell.box);
    for (const std::size_t later : std::span{cell.inside}.subspan(1)) is_cut[later] = true;
  }
  for (std::size_t index = 0; StoredShard & shard : tensor.shards) {
    std::vector<SlicesPair> kept;
    for (const SlicesPair& pair : shard.pairs) {
      if (!is_cut[index]) kept.push_back(pair);
      for (const Slices& box : is_cut[index] ? std::span{first_held[index]} : std::span<Slices>{})
        kept.push_back(*overlap_of(pair, {box, box}, tensor.shape));
      ++index;
    }
    shard.pairs = StoredPairs{kept};
  }
}

/// Merges every rank's encoded write items. Of the ranks that hold an element, the first writes it.
inline Catalog merge_write_items(const std::vector<std::string>& encoded) {
  Catalog catalog;
  std::map<const StoredTensor*, std::uint64_t> tensor_ids;
  for (std::size_t rank = 0; rank < encoded.size(); ++rank) {
    const auto source = std::make_shared<FileVersion>(FileVersion{text({"rank ", rank})});
    for (ByteReader reader{encoded[rank]}; !reader.rest().empty();) {
      const std::optional<WriteItem> item = WriteItem::decode(reader);
      if (!item)
        throw Failure{ErrorKind::backend, text({"the parameters of rank ", rank, " arrived malformed"})};
      const std::string name{item->name};
      const ShardedInfo& info = item->info;
      StoredTensor& tensor =
          catalog.try_emplace(name, StoredTensor{item->type, info.unsharded_shape}).first->second;
      tensor.shards.push_back({.file = source,
                               .shape = info.local_shape,
                               .pairs = StoredPairs{info.slices_pairs},
                               .writer = rank});
      const std::uint64_t first = tensor.shards[0].writer;
      const bool repeats = tensor.shards.size() > 1 && tensor.shards.end()[-2].writer == rank;
      if (repeats || tensor_ids.emplace(&tensor, item->tensor_id).first->second != item->tensor_id) {
        throw Failure{ErrorKind::argument,
                      text({"ranks ", first, " and ", rank, " have unrelated parameters named ",
                            excerpt(name), "; give them different names, or mark them as tied or sharded"})};
      }
      expect_same_type_and_shape(name, tensor, item->type, info.unsharded_shape, rank);
    }
  }
  for (auto& [name, tensor] : catalog) {
    keep_first_copies(tensor);
    deduplicate_shards(name, tensor);
  }
  return catalog;
}

}  // namespace tutti::detail
