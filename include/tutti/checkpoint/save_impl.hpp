#pragma once

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <tutti/checkpoint/atomic_replace.hpp>
#include <tutti/checkpoint/nanotron.hpp>
#include <tutti/checkpoint/save.hpp>
#include <tutti/checkpoint/save_plan.hpp>

namespace tutti::detail {

/// One save. The ranks agree on a plan, rank 0 creates a temporary file or folder, the writers fill it, and
/// rank 0 renames it to the target. No step begins before all ranks have succeeded in the one before.
class Saver {
 public:
  /// Collective. Makes the plan.
  Saver(const SaveInput& input, const fs::path& path) : input_{input} {
    const std::vector<std::string> paths = input_.all_gather(path.lexically_normal());
    std::vector<WriteItem> items;
    step([&] {
      if (path.empty()) reject_file(path, {"the path is empty"});
      if (paths[input_.rank()] != paths[0]) reject_file(path, {"rank 0 saves to ", in_quotes(paths[0])});
      for (const ParameterInfo* parameter : input.parameters) {
        const SaveCandidate candidate{&input, parameter};
        if (!candidate.is_first_copy()) continue;
        own_.push_back(candidate);
        items.push_back(candidate.write_item());
      }
    });
    const auto all = input_.all_gather(encode<std::vector<WriteItem>>(items));
    step([&] {
      plan_ = merge_write_items(all);
      if (plan_.empty()) reject_file(path, {"no rank has a parameter to save"});
      for (const ParameterInfo* parameter : input.parameters)
        SaveCandidate{&input, parameter}.expect_in(plan_);
    });
  }

  void write_sharded(const fs::path& folder) {
    const fs::path target = folder / nanotron::folder;
    std::vector<std::pair<const ParameterInfo*, fs::path>> files;
    step([&] {
      if (input_.rank() == 0) expect_only_parameters(target);
      for (const SaveCandidate& own : own_) {
        if (const auto suffix = own.rank_suffix(plan_.at(own.name())))
          files.emplace_back(own.parameter, nanotron::path_of(own.name(), *suffix));
      }
    });
    const fs::path temp = create_temp(target, [](const fs::path& path) { fs::create_directory(path); });
    step([&] {
      if (!fs::exists(temp)) reject_file(folder, {"it is not on a file system that rank 0 shares"});
      for (const auto& [parameter, file] : files) write_shard(*parameter, temp / file);
    });
    commit();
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
    const fs::path temp = create_temp(target, [&](const fs::path& path) {
      const File file{path, O_WRONLY | O_CREAT | O_EXCL};
      file.write(0, prefix.data(), prefix.size());
      file.flush();
    });
    // One rank at a time: a network file system may lose writes that two machines make to one page at once.
    for (const std::uint64_t writer : writers) {
      step([&] {
        if (writer == input_.rank()) write_slices(File{temp, O_WRONLY}, header);
      });
    }
    commit();
  }

 private:
  /// Collective. If `action` fails on any rank, all throw the first such rank's error.
  template <std::invocable Action>
  void step(Action action) {
    Failure own;
    try {
      own = failure_of(action);
    } catch (const std::exception& error) {  // from a copy or an allocation, of which no other rank knows
      own = {ErrorKind::backend, error.what()};
    }
    throw_first_failure(own);
  }

  void throw_first_failure(const Failure& own) const {
    const auto reports =
        input_.all_gather(own.message.empty() ? "" : static_cast<char>(own.kind) + own.message);
    for (std::size_t rank = 0; rank < reports.size(); ++rank) {
      if (reports[rank].empty()) continue;
      input_.world.raise(static_cast<ErrorKind>(reports[rank][0]), input_.call.name(), input_.call.site,
                         {"the save failed on rank ", rank, ": ", reports[rank].substr(1)});
    }
  }

  /// Collective. Rank 0 creates the temporary file or folder, and all get its path.
  template <std::invocable<const fs::path&> Create>
  fs::path create_temp(const fs::path& target, Create create) {
    step([&] {
      if (input_.rank() == 0) create(replace_.emplace(target).new_path());
    });
    return input_.all_gather(replace_ ? replace_->new_path().native() : "")[0];
  }

  void commit() {
    step([&] {
      if (replace_) replace_->commit();
      replace_.reset();
    });
  }

  static void expect_only_parameters(const fs::path& target) {
    if (!fs::exists(target)) return;
    for (const auto& entry : fs::recursive_directory_iterator{target}) {
      if (!entry.is_directory() && !nanotron::is_replaceable(entry.path()))
        reject_file(entry.path(),
                    {"it is not a part of a checkpoint, and saving would delete it; move it away"});
    }
  }

  void write_shard(const ParameterInfo& parameter, const fs::path& path) {
    SafetensorsHeader header{
        .tensors = {{nanotron::tensor_key, {stored_type(parameter.dtype), parameter.shape}}},
        .metadata = parameter.sharding ? nanotron::metadata_of(*parameter.sharding) : Metadata{}};
    const std::string prefix = serialize_header(path, header);
    fs::create_directories(path.parent_path());
    const File file{path, O_WRONLY | O_CREAT | O_EXCL};
    file.write(0, prefix.data(), prefix.size());
    const std::size_t count = element_count(parameter.shape);
    if (count != 0) write_rect(file, header.data_start, parameter, {{0, count}, {0, count}, count});
    file.flush();
  }

  void write_slices(const File& file, const SafetensorsHeader& header) {
    for (const SaveCandidate& own : own_) {
      const StoredTensor& tensor = plan_.at(own.name());
      const std::uint64_t start = header.data_start + header.tensors.at(own.name()).begin;
      for (const StoredShard& shard : tensor.shards) {
        if (shard.writer != input_.rank()) continue;
        for (const SlicesPair& pair : shard.pairs) {
          for_each_rect({shard.shape, tensor.shape}, pair,
                        [&](const CopyRect& rect) { write_rect(file, start, *own.parameter, rect); });
        }
      }
    }
    file.flush();
  }

  void write_rect(const File& file, std::uint64_t start, const ParameterInfo& parameter,
                  const CopyRect& rect) {
    const std::size_t bytes = parameter.values.element_bytes;
    for_each_piece(rect, staging_bytes / bytes, [&](const CopyRect& piece) {
      const std::byte* from = parameter.bytes.data() + piece.local.offset * bytes;
      const std::size_t width = piece.width * bytes;
      std::size_t pitch = piece.local.pitch * bytes;
      if (input_.backend_copy) {
        staging_.resize(staging_bytes);
        input_.backend_copy({staging_.data(), from, width, piece.rows, width, pitch});
        from = staging_.data();
        pitch = width;
      }
      for (std::size_t row = 0; row < piece.rows; ++row)
        file.write(start + (piece.global.offset + row * piece.global.pitch) * bytes, from + row * pitch,
                   width);
    });
  }

  const SaveInput& input_;
  std::vector<SaveCandidate> own_;  // those of which this rank holds the first copy
  Catalog plan_;
  std::vector<std::byte> staging_;
  std::optional<AtomicReplace> replace_;
};

TUTTI_INLINE void save_sharded(const SaveInput& input, const fs::path& folder) {
  Saver{input, folder}.write_sharded(folder);
}

TUTTI_INLINE void save_merged(const SaveInput& input, const fs::path& file) {
  Saver{input, file}.write_merged(file);
}

}  // namespace tutti::detail
