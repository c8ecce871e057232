#pragma once

#include <algorithm>
#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include <tutti/checkpoint/atomic_replace.hpp>
#include <tutti/checkpoint/deduplicate.hpp>
#include <tutti/checkpoint/hugging_face.hpp>
#include <tutti/checkpoint/manifest.hpp>
#include <tutti/checkpoint/nanotron.hpp>
#include <tutti/checkpoint/training_files.hpp>

// Finding and reading a folder in nanotron's layout.
namespace tutti::detail::nanotron {

/// A model's folder, and the parameters' files under it.
struct ModelFolder {
  explicit ModelFolder(fs::path folder) : path{std::move(folder)} {
    Visits visits;
    if (fs::is_directory(path)) add_files(path, visits);
  }

  /// The name of a file's parameter, and the ranks that follow it in a shard's.
  [[nodiscard]] std::pair<std::string, std::string> name_and_ranks(const fs::path& file) const {
    const std::string stem = file.stem().native().substr(prefix.size());
    const std::size_t split = std::min(stem.rfind(rank_suffix_start), stem.size());
    std::string name = (file.lexically_relative(path).parent_path() / stem.substr(0, split)).native();
    std::replace(name.begin(), name.end(), '/', '.');
    return {name, stem.substr(split)};
  }

  fs::path path;
  std::set<fs::path> files;

 private:
  struct Visit {
    int count = 0;
    bool is_open = false;
  };
  using Visits = std::map<fs::path, Visit>;

  /// Links are followed, except to a folder that they are in.
  void add_files(const fs::path& folder, Visits& visits) {
    Visit& visit = visits[fs::canonical(folder)];
    if (visit.is_open) return;
    // Links to folders of links multiply without bound.
    if (++visit.count > 1000) reject_file(folder, {"more than 1000 paths lead to this folder"});
    visit.is_open = true;
    for (const fs::path& entry : entries_of(folder)) {
      if (fs::is_directory(entry)) {
        add_files(entry, visits);
      } else if (is_parameter_file(entry)) {
        files.insert(entry);
      }
    }
    visit.is_open = false;
  }
};

/// Whether `outer` has a parameter of its own, and not only those of checkpoints within it.
inline bool has_own_parameter(const ModelFolder& outer) {
  return std::ranges::any_of(outer.files, [&](const fs::path& file) {
    for (const fs::path& part : file.lexically_relative(outer.path)) {
      if (part == folder_name || part.native().starts_with('.')) return false;
    }
    SafetensorsHeader header;
    failure_of([&] { header = parse_header(File{file}); });
    return holds_one_parameter(header);
  });
}

/// Whether a file beside `outer` is another version of it, by the name of a parameter.
inline bool has_version_beside(const ModelFolder& outer) {
  if (outer.files.empty()) return false;
  hugging_face::Models beside;
  failure_of([&] { beside = hugging_face::models_in(fs::canonical(outer.path).parent_path()); });
  for (const auto& model : beside) {
    Catalog version;
    failure_of([&] { version = hugging_face::read(model.second[0]); });
    for (const fs::path& file : outer.files) {
      if (version.contains(outer.name_and_ranks(file).first)) return true;
    }
  }
  return false;
}

/// The model's folder, which is `path` or is in it. Parameters' names often start with "model.", so a folder
/// of that name may be either. `models` are those in `path`.
inline std::optional<ModelFolder> find_model_folder(const fs::path& path,
                                                    const hugging_face::Models& models) {
  if (Manifest::is_in(path)) return ModelFolder{path};
  ModelFolder inner{latest_version(path / folder_name)};
  if (fs::is_directory(inner.path) && Manifest::is_in(inner.path)) return inner;
  if (!models.contains(hugging_face::default_model) && fs::canonical(path).filename() == folder_name) {
    ModelFolder outer{path};
    const bool is_only_choice = inner.files.empty() && models.empty() && !outer.files.empty();
    if (is_only_choice || has_own_parameter(outer) || has_version_beside(outer)) return outer;
  }
  if (inner.files.empty()) return std::nullopt;
  return inner;
}

/// What the files of one save have in common: "_pp-rank-0-of-1_tp-rank-1-of-2" gives "_1_2".
inline std::string sizes_in(std::string_view rank_suffix) {
  std::string sizes;
  for (std::size_t at = 0; (at = rank_suffix.find("-of-", at)) != std::string_view::npos;) {
    at += 4;
    append(sizes, {"_", rank_suffix.substr(at, rank_suffix.find('_', at) - at)});
  }
  return sizes;
}

/// Before saves had a manifest, a parameter could be marked with pairs that overlap in its shard. Such a file
/// has tutti's own spelling of the metadata, and each of its pairs holds on its own.
inline bool has_earlier_pairs(const ModelFolder& model, const ParsedFile& file, const ShardedInfo& info) {
  return !Manifest::is_in(model.path) && file.header.metadata == metadata_of(info) &&
         std::ranges::all_of(info.slices_pairs, [&](const SlicesPair& pair) {
           return slices_error({info.local_shape, info.unsharded_shape, pair}).empty();
         });
}

inline void add_shard(const ModelFolder& model, const ParsedFile& file, bool is_sharded,
                      StoredTensor& tensor) {
  const fs::path path = file.version->path;
  const auto data = file.header.tensors.find(tensor_key);
  if (data == file.header.tensors.end()) reject_file(path, {"it has no tensor ", in_quotes(tensor_key)});
  ShardedInfo info = whole_as_shard(data->second.shape);
  if (is_sharded) {
    info.unsharded_shape = MetadataParser{path, file.header.metadata, shape_key}.shape();
    info.slices_pairs =
        MetadataParser{path, file.header.metadata, pairs_key}.pairs(info.unsharded_shape.size());
    if (const std::string reason = slices_error(info);
        !reason.empty() && !has_earlier_pairs(model, file, info))
      reject_file(path, {reason});
  }
  if (!tensor.shards.empty() && (tensor.type != data->second.type || tensor.shape != info.unsharded_shape)) {
    reject_file(path, {"it is a shard of ", to_string(info.unsharded_shape), " of ", data->second.type->name,
                       ", but ", in_quotes(tensor.shards[0].file->path), " is one of ",
                       to_string(tensor.shape), " of ", tensor.type->name});
  }
  tensor.type = data->second.type;
  tensor.shape = info.unsharded_shape;
  tensor.shards.push_back(file.shard(data->second, info.slices_pairs));
}

/// Only a resume needs the optimizer's and the random states, so people delete them, or their whole folder.
/// Returns why it could not resume; empty if no file is missing.
inline std::string expect_complete(const ModelFolder& model) {
  std::set<fs::path> files = model.files;
  for (const fs::path& path : training::files_in(model.path)) files.insert(path);
  Manifest manifest{model.path};
  std::string obstacle = manifest.find_missing(files);
  if (obstacle.empty()) return obstacle;
  manifest.forget(training::path_of(training::optimizer_prefix));
  manifest.forget(
      training::path_of(fs::exists(model.path / training::folder_name) ? training::random_file : ""));
  if (const std::string reason = manifest.find_missing(files); !reason.empty())
    reject_file(model.path, {reason});
  return obstacle;
}

inline Catalog read(const ModelFolder& model) {
  Catalog catalog;
  std::map<std::string, std::string, std::less<>> sizes;
  for (const fs::path& path : model.files) {
    const auto [name, ranks] = model.name_and_ranks(path);
    StoredTensor& tensor = catalog[name];
    const std::string own_sizes = sizes_in(ranks);
    if (sizes.emplace(name, own_sizes).first->second != own_sizes) {
      reject_file(path, {"it overlaps ", in_quotes(tensor.shards[0].file->path),
                         ", which was saved on another number of ranks; remove the older shards"});
    }
    add_shard(model, ParsedFile{File{path}}, !ranks.empty(), tensor);
  }
  for (auto& [name, tensor] : catalog) deduplicate_shards(name, tensor);
  return catalog;
}

}  // namespace tutti::detail::nanotron
