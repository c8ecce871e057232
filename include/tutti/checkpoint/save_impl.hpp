#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <tutti/checkpoint/background_save.hpp>
#include <tutti/checkpoint/save.hpp>
#include <tutti/checkpoint/save_plan.hpp>
#include <tutti/checkpoint/training_save.hpp>

namespace tutti {
namespace detail {

/// One save. The ranks agree on a plan, rank 0 creates a draft, the writers fill it, and
/// rank 0 renames it to the target.
class Saver {
 public:
  /// Collective. Makes the plan.
  Saver(const SetAccess& set, const fs::path& path) : set_{set} {
    throw_first_failure(set_, last_save, set_.of_last_save);
    const std::vector<std::string> paths = set_.all_gather(path.lexically_normal());
    std::string items;
    step([&] {
      if (path.empty()) reject_file(path, {"the path is empty"});
      if (paths[set_.rank()] != paths[0]) reject_file(path, {"rank 0 saves to ", in_quotes(paths[0])});
      for (const ParameterInfo* parameter : set.parameters) {
        const SaveCandidate candidate{&set, parameter};
        if (!candidate.is_first_copy()) continue;
        own_.push_back(candidate);
        candidate.write_item().encode(items);
      }
    });
    std::vector<std::string> all = set_.all_gather(std::move(items));
    step([&] {
      plan_ = merge_write_items(std::exchange(all, {}));
      if (plan_.empty()) reject_file(path, {"no rank has a parameter to save"});
      for (const ParameterInfo* parameter : set.parameters) SaveCandidate{&set, parameter}.expect_in(plan_);
    });
    if (const std::string reason = set_.replica_error(); !reason.empty())
      set_.world.raise(ErrorKind::argument, set_.call.name(), set_.call.site, {reason});
  }

  /// Collective. Lists this rank's files, and makes the draft for them.
  FolderDraft begin_folder(const fs::path& folder, const SaveOptions& options) {
    FolderDraft result{folder / nanotron::folder_name};
    const std::vector<std::string> metadata = training::gather_metadata(set_, options.metadata);
    const std::vector<std::string> states =
        set_.all_gather(options.rng != nullptr ? to_string(options.rng->save()) : "");
    const std::vector<std::string> has_shares = set_.all_gather(set_.shares != nullptr ? "yes" : "");
    std::string listed;
    step([&] {
      if (has_shares[set_.rank()] != has_shares[0])
        throw Failure{ErrorKind::argument, "only some ranks still have the OptimizerState"};
      const auto add = [&](std::optional<OutputFile> file) {
        if (!file) return;
        listed += Manifest::line_for(file->relative_path);
        result.files.push_back(*std::move(file));
      };
      for (const SaveCandidate& own : own_) add(shard_output(own));
      if (set_.shares != nullptr) add(training::optimizer_output(*set_.shares, set_.rank()));
      if (set_.rank() != 0) return;
      add(training::metadata_output(metadata));
      if (!std::ranges::all_of(states, &std::string::empty)) add(training::random_output(states, set_.mesh));
    });
    const std::vector<std::string> manifest = set_.all_gather(std::move(listed));
    result.draft = create_draft(result.replace, result.target, fs::file_type::directory);
    if (set_.rank() == 0) result.files.push_back({std::string{Manifest::file_name}, {}});
    for (std::size_t rank = 0; set_.rank() == 0 && rank < manifest.size(); ++rank)
      result.files.back().prefix += manifest[rank];
    return result;
  }

  void write_sharded(const fs::path& folder, const SaveOptions& options) {
    step([&] {
      if (set_.rank() == 0) nanotron::expect_only_parameters(folder / nanotron::folder_name);
    });
    FolderDraft draft = begin_folder(folder, options);
    step([&] { draft.write(set_.backend_copy); });
    step([&] { draft.commit(); });
  }

  void write_merged(const fs::path& target) {
    SafetensorsHeader header{.metadata = {{"format", "pt"}}};  // transformers refuses a file without it
    std::set<std::uint64_t> writers;
    for (const auto& [name, tensor] : plan_) {
      header.tensors[name] = {tensor.type, tensor.shape};
      for (const StoredShard& shard : tensor.shards) writers.insert(shard.writer);
    }
    std::string prefix;
    step([&] {
      if (!target.has_filename() || (fs::exists(target) && !fs::is_regular_file(target)))
        reject_file(target, {"it is not a regular file; give a name like model.safetensors"});
      prefix = serialize_header(target, header);
    });
    std::unique_ptr<AtomicReplace> replace;
    const fs::path draft = create_draft(replace, target, fs::file_type::regular);
    writers.insert(0);
    // One rank at a time: a network file system may lose writes that two machines make to one page at once.
    for (const std::uint64_t writer : writers) {
      write_step(draft, [&] {
        if (writer != set_.rank()) return;
        const File file{draft, O_WRONLY};
        if (writer == 0) file.write(0, prefix.data(), prefix.size());
        write_slices(file, header);
      });
    }
    step([&] {
      if (replace) std::exchange(replace, nullptr)->commit();
    });
  }

 private:
  /// Collective. If `action` fails on any rank, all throw the first such rank's error.
  template <std::invocable Action>
  void step(Action action) {
    throw_first_failure(set_, "the save", any_failure_of(action));
  }

  template <std::invocable Action>
  void write_step(const fs::path& draft, Action action) {
    step([&] { use_draft(draft, action); });
  }

  /// Collective. Rank 0 creates the draft, and all get its path.
  fs::path create_draft(std::unique_ptr<AtomicReplace>& replace, const fs::path& target, fs::file_type type) {
    step([&] {
      if (set_.rank() == 0) replace = std::make_unique<AtomicReplace>(target, type);
    });
    return set_.all_gather(replace ? replace->draft().native() : "")[0];
  }

  [[nodiscard]] std::optional<OutputFile> shard_output(const SaveCandidate& own) const {
    const auto suffix = nanotron::rank_suffix(own, plan_.at(own.name()));
    if (!suffix) return std::nullopt;
    const std::string path = nanotron::path_of(own.name(), *suffix);
    SafetensorsHeader header = nanotron::header_for(own, plan_);
    return OutputFile{path, serialize_header(path, header), {own.parameter->values.region}};
  }

  void write_slices(const File& file, const SafetensorsHeader& header) const {
    RectWriter writer{set_.backend_copy};
    for (const SaveCandidate& own : own_) {
      const StoredTensor& tensor = plan_.at(own.name());
      const std::uint64_t start = header.data_start + header.tensors.at(own.name()).begin;
      for (const StoredShard& shard : tensor.shards) {
        if (shard.writer != set_.rank()) continue;
        for (const SlicesPair& pair : shard.pairs) {
          for_each_rect({shard.shape, tensor.shape}, pair, [&](const CopyRect& rect) {
            writer.write(file, start, own.parameter->bytes.data(), *in_bytes(rect, *tensor.type));
          });
        }
      }
    }
    file.flush();
  }

  const SetAccess& set_;
  std::vector<SaveCandidate> own_;  // those of which this rank holds the first copy
  Catalog plan_;
};

TUTTI_INLINE void save_sharded(const SetAccess& set, const fs::path& folder, const SaveOptions& options) {
  Saver{set, folder}.write_sharded(folder, options);
}

TUTTI_INLINE void save_merged(const SetAccess& set, const fs::path& file) {
  Saver{set, file}.write_merged(file);
}

TUTTI_INLINE std::shared_ptr<BackgroundSave> begin_save(const SetAccess& set, const fs::path& folder,
                                                        const SaveOptions& options) {
  FolderDraft draft = Saver{set, folder}.begin_folder(fs::absolute(folder), options);
  std::shared_ptr<BackgroundSave> save;
  const Failure failure =
      any_failure_of([&] { save = process_owned(std::make_shared<BackgroundSave>(set, std::move(draft))); });
  save ? save->start() : throw_first_failure(set, "the save", failure);
  return save;
}

TUTTI_INLINE Failure finish_locally(BackgroundSave& save) { return save.finish(); }

}  // namespace detail

TUTTI_INLINE bool has_checkpoint(const std::filesystem::path& folder, Site site) {
  using namespace detail;
  bool exists = false;
  run_as("has_checkpoint", site,
         [&] { exists = !folder.empty() && fs::exists(latest_version(folder / nanotron::folder_name)); });
  return exists;
}

TUTTI_INLINE void PendingSave::wait(Site site) {
  if (save_) std::exchange(save_, nullptr)->wait(site);
}

}  // namespace tutti
