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
#include <tutti/checkpoint/nanotron_save.hpp>
#include <tutti/checkpoint/save.hpp>
#include <tutti/checkpoint/save_plan.hpp>

namespace tutti::detail {

/// One save. The ranks agree on a plan, rank 0 creates a draft, the writers fill it, and
/// rank 0 renames it to the target. No step begins before all ranks have succeeded in the one before.
class Saver {
 public:
  /// Collective. Makes the plan.
  Saver(const SaveInput& input, const fs::path& path) : input_{input} {
    const std::vector<std::string> paths = input_.all_gather(path.lexically_normal());
    std::string items;
    step([&] {
      if (path.empty()) reject_file(path, {"the path is empty"});
      if (paths[input_.rank()] != paths[0]) reject_file(path, {"rank 0 saves to ", in_quotes(paths[0])});
      for (const ParameterInfo* parameter : input.parameters) {
        const SaveCandidate candidate{&input, parameter};
        if (!candidate.is_first_copy()) continue;
        own_.push_back(candidate);
        candidate.write_item().encode(items);
      }
    });
    std::vector<std::string> all = input_.all_gather(std::move(items));
    step([&] {
      plan_ = merge_write_items(std::exchange(all, {}));
      if (plan_.empty()) reject_file(path, {"no rank has a parameter to save"});
      for (const ParameterInfo* parameter : input.parameters)
        SaveCandidate{&input, parameter}.expect_in(plan_);
    });
    if (const std::string reason = input_.replica_error(); !reason.empty())
      input_.world.raise(ErrorKind::argument, input_.call.name(), input_.call.site, {reason});
  }

  void write_sharded(const fs::path& folder) {
    const fs::path target = folder / nanotron::folder_name;
    std::vector<std::pair<const SaveCandidate*, std::string>> files;
    std::string listed;
    step([&] {
      if (input_.rank() == 0) nanotron::expect_only_parameters(target);
      for (const SaveCandidate& own : own_) {
        const auto suffix = nanotron::rank_suffix(own, plan_.at(own.name()));
        if (!suffix) continue;
        files.emplace_back(&own, nanotron::path_of(own.name(), *suffix));
        listed += Manifest::line_for(files.back().second);
      }
    });
    const std::vector<std::string> manifest = input_.all_gather(std::move(listed));
    const fs::path draft = create_draft(target, fs::file_type::directory);
    write_step(draft, [&] {
      for (const auto& [own, file] : files) write_shard(*own, draft, file);
    });
    write_step(draft, [&] {
      if (input_.rank() != 0) return;
      write_manifest(draft / Manifest::file_name, manifest);
      nanotron::expect_only_parameters(target);  // again, as writing may have taken minutes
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
    const fs::path draft = create_draft(target, fs::file_type::regular);
    writers.insert(0);
    // One rank at a time: a network file system may lose writes that two machines make to one page at once.
    for (const std::uint64_t writer : writers) {
      write_step(draft, [&] {
        if (writer != input_.rank()) return;
        const File file{draft, O_WRONLY};
        if (writer == 0) file.write(0, prefix.data(), prefix.size());
        write_slices(file, header);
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
      const std::string reason = describe_foreign_exception();
      own = {ErrorKind::backend, reason.empty() ? error.what() : reason};
    }
    throw_first_failure(own);
  }

  template <std::invocable Action>
  void write_step(const fs::path& draft, Action action) {
    step([&] { use_draft(draft, action); });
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

  /// Collective. Rank 0 creates the draft, and all get its path.
  fs::path create_draft(const fs::path& target, fs::file_type type) {
    step([&] {
      if (input_.rank() == 0) replace_.emplace(target, type);
    });
    return input_.all_gather(replace_ ? replace_->draft().native() : "")[0];
  }

  void commit() {
    step([&] {
      if (replace_) replace_->commit();
      replace_.reset();
    });
  }

  static void write_manifest(const fs::path& path, const std::vector<std::string>& parts) {
    const File file{path, O_WRONLY | O_CREAT | O_EXCL};
    std::uint64_t offset = 0;
    for (const std::string& part : parts) {
      file.write(offset, part.data(), part.size());
      offset += part.size();
    }
    file.flush();
  }

  void write_shard(const SaveCandidate& own, const fs::path& draft, const fs::path& relative) {
    // One level at a time, so that a draft which another save has removed is not made again.
    fs::path folder = draft;
    for (const fs::path& part : relative.parent_path()) fs::create_directory(folder /= part);
    const File file{draft / relative, O_WRONLY | O_CREAT | O_EXCL};
    SafetensorsHeader header = nanotron::header_for(own, plan_);
    const std::string prefix = serialize_header(file.path(), header);
    file.write(0, prefix.data(), prefix.size());
    const std::size_t bytes = own.parameter->bytes.size();
    if (bytes != 0) write_rect(file, header.data_start, *own.parameter, {{0, bytes}, {0, bytes}, bytes});
    file.flush();
  }

  void write_slices(const File& file, const SafetensorsHeader& header) {
    for (const SaveCandidate& own : own_) {
      const StoredTensor& tensor = plan_.at(own.name());
      const std::uint64_t start = header.data_start + header.tensors.at(own.name()).begin;
      for (const StoredShard& shard : tensor.shards) {
        if (shard.writer != input_.rank()) continue;
        for (const SlicesPair& pair : shard.pairs) {
          for_each_rect({shard.shape, tensor.shape}, pair, [&](const CopyRect& rect) {
            write_rect(file, start, *own.parameter, *in_bytes(rect, *tensor.type));
          });
        }
      }
    }
    file.flush();
  }

  /// `rect` counts bytes.
  void write_rect(const File& file, std::uint64_t start, const ParameterInfo& parameter,
                  const CopyRect& rect) {
    for_each_piece(rect, staging_bytes, [&](const CopyRect& piece) {
      const std::byte* from = parameter.bytes.data() + piece.local.offset;
      const std::size_t width = piece.width;
      std::size_t pitch = piece.local.pitch;
      if (input_.backend_copy) {
        staging_.resize(staging_bytes);
        input_.backend_copy({staging_.data(), from, width, piece.rows, width, pitch});
        from = staging_.data();
        pitch = width;
      }
      for (std::size_t row = 0; row < piece.rows; ++row)
        file.write(start + piece.global.offset + row * piece.global.pitch, from + row * pitch, width);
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
