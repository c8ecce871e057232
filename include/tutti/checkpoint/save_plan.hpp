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

#include <tutti/checkpoint/stored_tensor.hpp>
#include <tutti/objects/codec.hpp>
#include <tutti/parameters/parameters.hpp>

// Which rank saves what.
namespace tutti::detail {

/// A parameter as one rank offers it: its name, its dtype and shapes, and its slice pairs.
struct OfferedTensor {
  Shape shape;
  Shape unsharded_shape;
  std::uint64_t dtype;
  std::uint64_t lineage;  ///< equal on the ranks whose shards are of one tensor
};
using Offer = std::tuple<std::string, OfferedTensor, std::vector<SlicesPair>>;

/// `type` is null if the rank's elements have no dtype.
inline void expect_same_form(const std::string& name, const StoredTensor& tensor, const StoredType* type,
                             const Shape& shape, std::size_t rank) {
  if (tensor.type == type && tensor.shape == shape) return;
  throw Failure{ErrorKind::argument,
                text({"parameter ", excerpt(name), " is ", to_string(tensor.shape), " of ", tensor.type->name,
                      " on rank ", tensor.shards[0].offset, ", but ", to_string(shape), " of ",
                      type != nullptr ? type->name : "no dtype", " on rank ", rank})};
}

/// This rank's view of one parameter that it might save.
template <Backend B>
struct Candidate {
  const Model<B>* model;
  const Entry<B>* entry;

  [[nodiscard]] const std::string& name() const { return entry->tie ? entry->tie->key : entry->name; }
  [[nodiscard]] ShardedInfo info() const {
    return entry->sharding ? ShardedInfo{*entry->sharding} : whole_as_shard(entry->shape);
  }

  /// Of the ranks with the same values, only the first saves them.
  [[nodiscard]] bool is_first_copy() const {
    for (const Axis axis : all_axes) {
      if (!is_cut_along(axis) && !is_unrelated_along(axis) && along(axis).rank() != 0) return false;
    }
    return !entry->tie ||
           std::ranges::min(entry->tie->global_ranks) == model->world->global_rank(model->world->rank());
  }

  [[nodiscard]] Offer offer() const {
    if (entry->dtype == DType::opaque || size_of(entry->dtype) != entry->values.element_bytes) {
      throw Failure{ErrorKind::argument,
                    text({"parameter ", excerpt(entry->name), " cannot be saved: its ",
                          entry->values.element_bytes, "-byte elements are not of a dtype"})};
    }
    std::uint64_t lineage = 0;
    for (const Axis axis : all_axes)
      lineage =
          mix(lineage, is_unrelated_along(axis) && !is_cut_along(axis) ? to_size(along(axis).rank()) : 0);
    const ShardedInfo own = info();
    return {name(),
            {own.local_shape, own.unsharded_shape, static_cast<std::uint64_t>(entry->dtype), lineage},
            {own.slices_pairs.begin(), own.slices_pairs.end()}};
  }

  /// A rank that takes its parameter for a copy must find the original in the plan, or it would be lost.
  void expect_saved_by(const Catalog& plan) const {
    const auto saved = plan.find(name());
    if (saved == plan.end()) {
      throw Failure{ErrorKind::argument,
                    text({"no rank would save ", excerpt(name()), ": it counts as replicated, but the first ",
                          "of its replicas lacks it; mark_distinct says along which axis it differs"})};
    }
    expect_same_form(name(), saved->second, stored_type(entry->dtype), entry->unsharded_shape(), rank());
  }

  /// The end of the name of its file, which is one shard of `tensor`. Empty if it needs no file.
  [[nodiscard]] std::optional<std::string> ranks_in(const StoredTensor& tensor) const {
    if (!entry->sharding) return "";
    const auto place = [](const char* axis, TextPart rank, TextPart size) {
      return text({"_", axis, "-rank-", rank, "-of-", size});
    };
    const auto place_along = [&](const char* word, Axis axis) {
      return place(word, along(axis).rank(), along(axis).size());
    };
    const std::string stage = place_along("pp", Axis::pp);
    if (!spans_data(tensor)) {
      return stage + place_along("tp", Axis::tp) +
             (is_cut_along(Axis::ep) ? place_along("exp", Axis::ep) : "");
    }
    // nanotron has no word for a cut along dp or cp, so the shards that add something count as tp.
    std::vector<std::uint64_t> writers;
    for (const StoredShard& shard : tensor.shards) {
      if (writers.empty() || !shard.pairs.empty()) writers.push_back(shard.offset);
    }
    const auto own = std::find(writers.begin(), writers.end(), rank());
    if (own == writers.end()) return std::nullopt;
    return stage + place("tp", own - writers.begin(), writers.size());
  }

  /// Whether the ranks that offer its shards differ along dp or cp.
  [[nodiscard]] bool spans_data(const StoredTensor& tensor) const {
    const std::size_t step = to_size(along(Axis::tp).size());
    const std::size_t places = to_size(along(Axis::dp).size() * along(Axis::cp).size());
    return std::ranges::any_of(tensor.shards, [&](const StoredShard& shard) {
      return shard.offset / step % places != rank() / step % places;
    });
  }

  [[nodiscard]] std::size_t rank() const { return to_size(model->world->rank()); }
  [[nodiscard]] const Communicator<B>& along(Axis axis) const { return model->copies.along(axis); }
  [[nodiscard]] bool is_cut_along(Axis axis) const { return share_a_peer(entry->shard_group, &along(axis)); }
  [[nodiscard]] bool is_unrelated_along(Axis axis) const {
    return axis == Axis::pp || entry->distinct_along[static_cast<std::size_t>(axis)];
  }
};

/// The tensors that all ranks' offers make up. A shard's `offset` is its rank, and it has no pair that an
/// earlier rank has too.
inline Catalog join_offers(const std::vector<std::string>& encoded) {
  Catalog catalog;
  std::map<std::string, std::uint64_t> lineages;
  for (std::size_t rank = 0; rank < encoded.size(); ++rank) {
    std::vector<Offer> offers;
    if (!decode(encoded[rank], offers))
      throw Failure{ErrorKind::backend, text({"the parameters of rank ", rank, " arrived malformed"})};
    const auto source = std::make_shared<KnownFile>(KnownFile{text({"rank ", rank})});
    for (auto& [name, offered, pairs] : offers) {
      const StoredType* type = stored_type(static_cast<DType>(offered.dtype));
      StoredTensor& tensor =
          catalog.try_emplace(name, StoredTensor{type, offered.unsharded_shape}).first->second;
      tensor.shards.push_back({source, rank, offered.shape, std::move(pairs)});
      const std::uint64_t first = tensor.shards[0].offset;
      const bool repeats = tensor.shards.size() > 1 && tensor.shards.end()[-2].offset == rank;
      if (repeats || lineages.emplace(name, offered.lineage).first->second != offered.lineage) {
        throw Failure{ErrorKind::argument,
                      text({"ranks ", first, " and ", rank, " have unrelated parameters named ",
                            excerpt(name), "; give them different names, or mark them as tied or sharded"})};
      }
      expect_same_form(name, tensor, type, offered.unsharded_shape, rank);
    }
  }
  for (auto& [name, tensor] : catalog) settle_shards(name, tensor);
  return catalog;
}

}  // namespace tutti::detail
