#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <tutti/checkpoint/nanotron.hpp>
#include <tutti/checkpoint/replacement.hpp>
#include <tutti/checkpoint/save_plan.hpp>
#include <tutti/checkpoint/staging.hpp>

namespace tutti {
namespace detail {

/// A save is a series of steps, and none begins before all ranks have succeeded in the one before.
template <Backend B>
class Saver {
 public:
  Saver(const Model<B>& model, const fs::path& path, const Cause& cause) : model_{model}, cause_{cause} {
    const std::vector<std::string> paths = gather_texts(world(), path.lexically_normal(), cause_);
    std::vector<Offer> offers;
    step([&] {
      if (path.empty()) reject(path, {"the path is empty"});
      if (paths[to_size(world().rank())] != paths[0]) reject(path, {"rank 0 saves to ", in_quotes(paths[0])});
      for (const Entry<B>& entry : model.entries) {
        const Candidate<B> candidate{&model, &entry};
        if (!candidate.is_first_copy()) continue;
        own_.push_back(candidate);
        offers.push_back(candidate.offer());
      }
    });
    const auto all = gather_texts(world(), encode<std::vector<Offer>>(offers), cause_);
    step([&] {
      plan_ = join_offers(all);
      if (plan_.empty()) reject(path, {"no rank has a parameter to save"});
      for (const Entry<B>& entry : model.entries) Candidate<B>{&model, &entry}.expect_saved_by(plan_);
    });
    transfer_ = transfer_on(world().on(model.stream), B::memory, cause_.name(), cause_.site);
  }

  void write_shards(const fs::path& folder) {
    const fs::path target = folder / nanotron::folder;
    std::vector<std::pair<const Entry<B>*, fs::path>> files;
    step([&] {
      if (world().rank() == 0) expect_only_parameters(target);
      for (const Candidate<B>& own : own_) {
        if (const auto ranks = own.ranks_in(plan_.at(own.name())))
          files.emplace_back(own.entry, nanotron::path_of(own.name(), *ranks));
      }
    });
    const fs::path draft = begin(target, [](const fs::path& path) { fs::create_directory(path); });
    step([&] {
      if (!fs::exists(draft)) reject(folder, {"it is not on a file system that rank 0 shares"});
      for (const auto& [entry, file] : files) write_shard(*entry, draft / file);
    });
    commit();
  }

  void write_merged(const fs::path& target) {
    Header header{.metadata = {{"format", "pt"}}};  // transformers refuses a file without it
    std::set<std::uint64_t> writers;
    for (const auto& [name, tensor] : plan_) {
      header.tensors[name] = {tensor.type, tensor.shape};
      for (const StoredShard& shard : tensor.shards) writers.insert(shard.offset);
    }
    std::string start;
    step([&] {
      if (!target.has_filename() || (fs::exists(target) && !fs::is_regular_file(target)))
        reject(target, {"it is not a regular file; give a name like model.safetensors"});
      start = lay_out(target, header);
    });
    const fs::path draft = begin(target, [&](const fs::path& path) {
      const File file{path, O_WRONLY | O_CREAT | O_EXCL};
      file.write(0, start.data(), start.size());
      file.flush();
    });
    // In turns: a network file system may lose writes that two machines make to one page at once.
    for (const std::uint64_t writer : writers) {
      step([&] {
        if (writer == to_size(world().rank())) write_slices(File{draft, O_WRONLY}, header);
      });
    }
    commit();
  }

 private:
  [[nodiscard]] const Communicator<B>& world() const { return *model_.world; }

  /// Collective. If `action` fails on any rank, all throw the first such rank's error.
  template <std::invocable Action>
  void step(Action action) {
    Failure own;
    try {
      own = failure_of(action);
    } catch (const std::exception& error) {  // from a copy or an allocation, of which no other rank knows
      own = {ErrorKind::backend, error.what()};
    }
    const auto reports =
        gather_texts(world(), own.message.empty() ? "" : static_cast<char>(own.kind) + own.message, cause_);
    for (std::size_t rank = 0; rank < reports.size(); ++rank) {
      if (reports[rank].empty()) continue;
      state_at(world(), cause_.site)
          .info()
          .raise(static_cast<ErrorKind>(reports[rank][0]), cause_.name(), cause_.site,
                 {"the save failed on rank ", rank, ": ", reports[rank].substr(1)});
    }
  }

  /// Collective. Rank 0 makes the draft, and all get its path.
  template <std::invocable<const fs::path&> Create>
  fs::path begin(const fs::path& target, Create create) {
    step([&] {
      if (world().rank() == 0) create(replacement_.emplace(target).draft());
    });
    return gather_texts(world(), replacement_ ? replacement_->draft().native() : "", cause_)[0];
  }

  void commit() {
    step([&] {
      if (replacement_) replacement_->commit();
      replacement_.reset();
    });
  }

  static void expect_only_parameters(const fs::path& target) {
    if (!fs::exists(target)) return;
    for (const auto& entry : fs::recursive_directory_iterator{target}) {
      if (!entry.is_directory() && !nanotron::is_replaceable(entry.path()))
        reject(entry.path(), {"it is not a part of a checkpoint, and saving would delete it; move it away"});
    }
  }

  void write_shard(const Entry<B>& entry, const fs::path& path) {
    Header header{.tensors = {{nanotron::tensor_key, {stored_type(entry.dtype), entry.shape}}},
                  .metadata = entry.sharding ? nanotron::metadata_of(*entry.sharding) : Metadata{}};
    const std::string start = lay_out(path, header);
    fs::create_directories(path.parent_path());
    const File file{path, O_WRONLY | O_CREAT | O_EXCL};
    file.write(0, start.data(), start.size());
    const std::size_t count = element_count(entry.shape);
    if (count != 0) write_patch(file, header.data_start, entry, {{0, count}, {0, count}, count});
    file.flush();
  }

  void write_slices(const File& file, const Header& header) {
    for (const Candidate<B>& own : own_) {
      const StoredTensor& tensor = plan_.at(own.name());
      const std::uint64_t start = header.data_start + header.tensors.at(own.name()).begin;
      for (const StoredShard& shard : tensor.shards) {
        if (shard.offset != to_size(world().rank())) continue;
        for (const SlicesPair& pair : shard.pairs) {
          for_each_patch({shard.shape, tensor.shape}, pair,
                         [&](const Patch& patch) { write_patch(file, start, *own.entry, patch); });
        }
      }
    }
    file.flush();
  }

  void write_patch(const File& file, std::uint64_t start, const Entry<B>& entry, const Patch& patch) {
    const std::size_t bytes = entry.values.element_bytes;
    for_each_piece(patch, staging_bytes / bytes, [&](const Patch& piece) {
      const std::byte* from = entry.bytes.data() + piece.local.offset * bytes;
      const std::size_t width = piece.width * bytes;
      std::size_t pitch = piece.local.pitch * bytes;
      if (transfer_) {
        staging_.resize(staging_bytes);
        transfer_({staging_.data(), from, width, piece.rows, width, pitch});
        from = staging_.data();
        pitch = width;
      }
      for (std::size_t row = 0; row < piece.rows; ++row)
        file.write(start + (piece.global.offset + row * piece.global.pitch) * bytes, from + row * pitch,
                   width);
    });
  }

  const Model<B>& model_;
  Cause cause_;
  std::vector<Candidate<B>> own_;
  Catalog plan_;
  Transfer transfer_;
  std::vector<std::byte> staging_;
  std::optional<Replacement> replacement_;
};

}  // namespace detail

/// Collective over the context's world, with one path on a file system that all ranks share. Saves the
/// parameters in nanotron's layout, each rank its own shards, and replaces `folder`/model with them in one
/// step. If any rank fails before that, all get an error and the previous checkpoint stays.
template <Backend B>
void save_checkpoint(const Parameters<B>& parameters, const std::filesystem::path& folder,
                     Site site = Site::current()) {
  detail::Saver<B>{model_of(parameters), folder, {detail::origin_named<"save_checkpoint">(), site}}
      .write_shards(folder);
}

/// The same as one safetensors file of whole tensors, which no rank has to hold.
template <Backend B>
void save_safetensors(const Parameters<B>& parameters, const std::filesystem::path& file,
                      Site site = Site::current()) {
  detail::Saver<B>{model_of(parameters), file, {detail::origin_named<"save_safetensors">(), site}}
      .write_merged(file);
}

}  // namespace tutti
