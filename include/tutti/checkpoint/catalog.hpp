#pragma once

#include <algorithm>
#include <cstddef>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <tutti/checkpoint/compare.hpp>
#include <tutti/checkpoint/hugging_face.hpp>
#include <tutti/checkpoint/nanotron_folder.hpp>

// Finds out what kind of checkpoint is at a path, and lists its tensors. A folder may hold several versions
// of its model, of which one is usually left from an earlier save. Nothing says which, so they must agree.
namespace tutti::detail {

struct ModelVersion {
  fs::path path;
  Catalog catalog;

  [[nodiscard]] bool has_all_of(const ModelVersion& other) const {
    return std::ranges::all_of(other.catalog, [&](const auto& named) {
      return named.second.is_twin() || catalog.contains(named.first);
    });
  }

  void expect_same_values(const ModelVersion& other) const {
    for (const auto& [name, tensor] : other.catalog) {
      const auto own = catalog.find(name);
      if (own != catalog.end() && !have_same_values(own->second, tensor))
        reject(other, text({"tensor ", excerpt(name)}));
    }
  }

  /// Becomes the other, if that has more tensors.
  void reconcile(ModelVersion other) {
    expect_same_values(other);
    if (has_all_of(other)) return;
    if (!other.has_all_of(*this)) reject(other, "the names of their tensors");
    *this = std::move(other);
  }

  [[noreturn]] void reject(const ModelVersion& other, const std::string& difference) const {
    reject_file(path.parent_path(),
                {"it holds two checkpoints, ", in_quotes(path.native()), " and ",
                 in_quotes(other.path.native()), ", which differ in ", difference, "; give the path of one"});
  }
};

inline ModelVersion read_version(const hugging_face::Form& form) {
  return {form.files[0], hugging_face::read(form)};
}

/// Whether a word of a file's name says that it holds other values under the weights' names.
inline bool is_named_as_companion(std::string name) {
  const auto is_separator = [](char letter) { return letter == '.' || letter == '-'; };
  std::ranges::replace_if(name, is_separator, '_');
  name = text({"_", name, "_"});
  for (const char* word :
       {"_optim_", "_optimizer_", "_adam_", "_adamw_", "_moments_", "_momentum_", "_exp_avg_", "_ema_",
        "_grad_", "_grads_", "_gradients_", "_fp16_", "_bf16_", "_fp8_"}) {
    if (name.find(word) != std::string::npos) return true;
  }
  return false;
}

/// Any other file beside nanotron's folder is a version of the model if their tensors' names meet.
inline Catalog read_sharded(const nanotron::ModelFolder& sharded, const hugging_face::Models& beside) {
  ModelVersion chosen{sharded.path, nanotron::read(sharded)};
  for (const auto& [name, forms] : beside) {
    for (const hugging_face::Form& form : forms) {
      if (name == hugging_face::default_model) {
        chosen.reconcile(read_version(form));
      } else if (!is_named_as_companion(name) && !sharded.files.contains(form.files[0])) {
        ModelVersion other;
        failure_of([&] { other = read_version(form); });
        chosen.expect_same_values(other);
      }
    }
  }
  return std::move(chosen.catalog);
}

[[noreturn]] inline void reject_folder(const fs::path& folder) {
  std::string hint;
  for (const fs::path& entry : entries_of(folder)) {
    const std::string name = excerpt(entry.filename().native());
    for (const char* extension : {".bin", ".ckpt", ".gguf", ".h5", ".msgpack", ".onnx", ".pt", ".pth"}) {
      if (entry.extension() == extension) hint = text({"; ", name, " is in another format"});
    }
    if (entry.filename() == "model_index.json") {
      hint = text({"; ", name, " is that of a pipeline, so give the folder of one of its models"});
      break;
    }
  }
  reject_file(
      folder,
      {"it has no .safetensors file, no index of such files and no model folder of nanotron's", hint});
}

/// Its metadata is that of its files, where the first to have a key counts.
inline CheckpointContents contents_of_files(Catalog catalog) {
  CheckpointContents contents{std::move(catalog)};
  std::set<const FileVersion*> seen;
  for (const auto& [name, tensor] : contents.catalog) {
    const FileVersion* file = tensor.shards[0].file.get();
    if (seen.insert(file).second) contents.metadata.insert(file->metadata.begin(), file->metadata.end());
  }
  return contents;
}

/// The training files are looked at after the weights'. If a save has come in between, those have changed,
/// and no longer load.
inline CheckpointContents contents_of_folder(const nanotron::ModelFolder& model,
                                             const hugging_face::Models& beside) {
  CheckpointContents contents{.obstacle_to_resume = nanotron::expect_complete(model)};
  contents.catalog = read_sharded(model, beside);
  for (const fs::path& path : training::files_in(model.path)) {
    const File file{path};
    if (path.filename() == training::metadata_file) contents.metadata = ParsedFile{file}.header.metadata;
    contents.training_files.push_back({path, file.stamp()});
  }
  return contents;
}

/// nullopt if the folder holds no checkpoint.
inline std::optional<CheckpointContents> read_folder(const fs::path& folder) {
  hugging_face::Models models = hugging_face::models_in(folder);
  if (const auto sharded = nanotron::find_model_folder(folder, models))
    return contents_of_folder(*sharded, models);
  if (models.empty()) return std::nullopt;
  const std::vector<hugging_face::Form> forms = hugging_face::main_model(folder, std::move(models));
  ModelVersion chosen = read_version(forms[0]);
  for (std::size_t next = 1; next < forms.size(); ++next) chosen.reconcile(read_version(forms[next]));
  return contents_of_files(std::move(chosen.catalog));
}

inline CheckpointContents read_contents(const fs::path& path) {
  if (!fs::is_directory(path)) return contents_of_files(hugging_face::read_file(path));
  if (auto contents = read_folder(path)) return *std::move(contents);
  const fs::path snapshot = hugging_face::snapshot_in(path);
  if (snapshot.empty()) reject_folder(path);
  if (auto contents = read_folder(snapshot)) return *std::move(contents);
  reject_folder(snapshot);
}

}  // namespace tutti::detail
