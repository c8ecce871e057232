#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <tutti/checkpoint/folder.hpp>
#include <tutti/checkpoint/manifest.hpp>
#include <tutti/checkpoint/nanotron.hpp>
#include <tutti/checkpoint/save_plan.hpp>
#include <tutti/checkpoint/training_files.hpp>

// What a save in nanotron's layout writes, and what it may replace. nanotron's loader takes a file that has
// the name it would itself have written as its shard, and never looks at the slice pairs. Otherwise it merges
// all files that start with the parameter's name, by their slice pairs.
namespace tutti::detail::nanotron {

/// Whether shard `index` is what nanotron gives that rank: its equal part of each chunk, in order.
inline bool is_equal_part(const StoredTensor& tensor, std::size_t index) {
  const StoredShard& shard = tensor.shards[index];
  if (element_count(shard.shape) * tensor.shards.size() != element_count(tensor.shape)) return false;
  const auto parts = static_cast<std::int64_t>(tensor.shards.size());
  for (const SlicesPair& pair : shard.pairs) {
    for (std::size_t axis = 0; axis < tensor.shape.size(); ++axis) {
      const Slice local = pair.local_slices[axis];
      const std::int64_t start =
          shard.shape[axis] == tensor.shape[axis]
              ? local.start
              : parts * local.start + static_cast<std::int64_t>(index) * local.length(shard.shape[axis]);
      if (pair.global_slices[axis].start != start) return false;
    }
  }
  return true;
}

/// Whether nanotron would have cut it so, among the ranks along an axis, which are `stride` apart.
inline bool is_cut_along(const StoredTensor& tensor, const CommInfo& axis, std::size_t stride) {
  if (tensor.shards.size() != to_size(axis.size)) return false;
  const std::size_t first = tensor.shards[0].writer;
  for (std::size_t index = 0; index < tensor.shards.size(); ++index) {
    if (tensor.shards[index].writer != first + index * stride || !is_equal_part(tensor, index)) return false;
  }
  return first / stride % tensor.shards.size() == 0;
}

/// The ranks in the name of a rank's file of `tensor`; nullopt if it needs no file.
inline std::optional<std::string> rank_suffix(const SaveCandidate& own, const StoredTensor& tensor) {
  if (!own.parameter->sharding) return "";
  const auto place = [&](const char* word, Axis axis) {
    return text({"_", word, "-rank-", own.along(axis).rank, "-of-", own.along(axis).size});
  };
  std::string ranks = place("pp", Axis::pp) + place("tp", Axis::tp);
  if (is_cut_along(tensor, own.along(Axis::tp), 1)) return ranks;
  const CommInfo& ep = own.along(Axis::ep);
  if (ep.size > 1 && is_cut_along(tensor, ep, to_size(own.set->world.size / ep.size)))
    return ranks + place("exp", Axis::ep);

  // Any other cut gets a name that nanotron never writes.
  std::vector<std::size_t> writers;
  for (const StoredShard& shard : tensor.shards) {
    if (!shard.pairs.empty()) writers.push_back(shard.writer);
  }
  if (writers.empty()) writers.push_back(tensor.shards[0].writer);
  const auto found = std::find(writers.begin(), writers.end(), own.rank());
  if (found == writers.end()) return std::nullopt;
  return text({ranks, "_part-", found - writers.begin(), "-of-", writers.size()});
}

/// Whether nanotron would merge this tensor into another, as "w10" into a "w1" of the same shape.
inline bool extends_another(const Catalog& plan, const std::string& name) {
  for (std::size_t length = name.rfind('.') + 2; length < name.size(); ++length) {
    const auto other = plan.find(std::string_view{name}.substr(0, length));
    if (other != plan.end() && other->second.shape == plan.at(name).shape) return true;
  }
  return false;
}

/// A whole tensor has slice pairs too, without which nanotron cannot shard it as it loads.
inline SafetensorsHeader header_for(const SaveCandidate& own, const Catalog& plan) {
  const StoredTensor& tensor = plan.at(own.name());
  const StoredType* type = tensor.type;
  ShardedInfo info = own.info(*type);
  // What an earlier rank writes too is padding in this file.
  const StoredPairs& planned = std::ranges::find(tensor.shards, own.rank(), &StoredShard::writer)->pairs;
  if (std::ranges::size(planned) > max_chunks)
    own.reject({"overlaps with other ranks' shards cut it into more than ", max_chunks, " boxes"});
  if (!planned.empty()) info.slices_pairs = {};
  for (const SlicesPair& pair : planned) info.slices_pairs.push_back(pair);
  const bool has_pairs =
      own.parameter->sharding || !(info.local_shape.empty() || extends_another(plan, own.name()));
  return {.tensors = {{tensor_key, {type, info.local_shape}}},
          .metadata = has_pairs ? metadata_of(info) : Metadata{}};
}

/// Why a save must not delete this file; empty if it is a parameter's, even a damaged one.
inline std::string reason_to_keep(const fs::path& path, const Manifest& manifest) {
  constexpr const char* foreign = "it is not a part of a checkpoint";
  if (!is_parameter_file(path)) return foreign;
  bool is_ours = false;
  const Failure failure = failure_of([&] {
    const File file{path};
    const bool is_damaged = ends_within_header(file) || (manifest.lists(path) && !has_json_header(file));
    is_ours = is_damaged || holds_one_parameter(parse_header(file));
  });
  if (failure.message.empty()) return is_ours ? "" : foreign;
  if (!fs::exists(path)) return {};  // what is gone has been replaced by another save
  return text({"it may not be a part of a checkpoint (", failure.message, ")"});
}

inline void expect_only_parameters(const fs::path& model) {
  if (!fs::exists(model)) return;
  if (!fs::is_directory(model)) reject_file(model, {"it is not a folder, and saving would delete it"});
  const Manifest manifest{model};
  for_each_under(model, [&](const fs::path& entry) {
    if (fs::is_directory(entry) || entry == model / Manifest::file_name ||
        training::is_own_file(model, entry))
      return;
    if (const std::string reason = reason_to_keep(entry, manifest); !reason.empty())
      reject_file(entry, {reason, ", and saving would delete it; move it away"});
  });
}

}  // namespace tutti::detail::nanotron
