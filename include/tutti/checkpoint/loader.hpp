#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/checkpoint/staging.hpp>
#include <tutti/checkpoint/stored_tensor.hpp>
#include <tutti/core/copy.hpp>

namespace tutti {

/// How far one call of `Checkpoint::load` has come. The bytes are those of this rank's slices, as stored.
struct LoadProgress {
  std::string_view tensor;        ///< the name of the one being read
  std::uint64_t bytes_done = 0;   ///< of all tensors of the call
  std::uint64_t bytes_total = 0;  ///< what `bytes_done` ends at
};

namespace detail {

/// Patches that lie side by side in the same rows of a file, like a rank's columns of a fused Q, K and V.
struct Band {
  std::vector<Patch> patches;

  [[nodiscard]] bool takes(const Patch& next) const {
    if (patches.empty()) return true;
    const Patch& last = patches.back();
    return next.rows == last.rows && next.global.pitch == last.global.pitch &&
           next.global.offset >= last.global.offset + last.width &&
           next.global.offset + next.width <= patches[0].global.offset + next.global.pitch;
  }

  /// Whether to read through the gaps. One of up to a page costs less than another system call.
  [[nodiscard]] bool is_dense(std::size_t element_bytes) const {
    constexpr std::size_t page = 4096;
    std::size_t gaps = patches[0].global.pitch;
    for (const Patch& patch : patches) gaps -= patch.width;
    return patches[0].rows > 1 && gaps * element_bytes <= page * patches.size();
  }
};

/// A load whose arguments have been checked.
struct Request {
  std::string_view name;
  const StoredTensor* tensor;
  const ShardedInfo* info;  ///< null for the whole tensor
  std::byte* data;
  const StoredType* type;  ///< the buffer's

  [[nodiscard]] ShardedInfo shard() const { return info != nullptr ? *info : whole_as_shard(tensor->shape); }

  [[nodiscard]] std::uint64_t stored_bytes() const {
    const ShardedInfo wanted = shard();
    std::uint64_t count = 0;
    for (const SlicesPair& pair : wanted.slices_pairs)
      count += element_count(extents_of(pair.local_slices, wanted.local_shape));
    return count * tensor->type->bits / 8;
  }
};

/// Reads slices into buffers: straight into host memory if it can, and otherwise through staging.
class Loader {
 public:
  using Report = std::function<void(const LoadProgress&)>;

  Loader(Transfer transfer, const Report& report, std::uint64_t bytes_total)
      : transfer_{std::move(transfer)},
        report_{report},
        progress_{.tensor = {}, .bytes_total = bytes_total} {}

  void load(const Request& request) {
    const StoredTensor& tensor = *request.tensor;
    progress_.tensor = request.name;
    if (tensor.type->bytes() == 0) return load_packed(request);
    const ShardedInfo info = request.shard();
    if (has_padding(info))
      place({.to = request.data, .width = element_count(info.local_shape) * request.type->bytes()});
    for (const StoredShard& shard : tensor.shards) {
      const Job job{shard, *tensor.type, *request.type, request.data};
      Band band;
      const auto add = [&](const Patch& patch) {
        if (!band.takes(patch)) load_band(job, std::exchange(band, {}));
        band.patches.push_back(patch);
      };
      for (const SlicesPair& stored : shard.pairs) {
        for (const SlicesPair& wanted : info.slices_pairs) {
          if (const auto common = overlap_of(wanted, stored, tensor.shape))
            for_each_patch({info.local_shape, shard.shape}, *common, add);
        }
      }
      if (!band.patches.empty()) load_band(job, band);
    }
  }

 private:
  /// One stored shard on its way into one buffer.
  struct Job {
    const StoredShard& shard;
    const StoredType& from;
    const StoredType& to;
    std::byte* data;

    [[nodiscard]] std::size_t staged_elements() const {
      return staging_bytes / std::max(from.bytes(), to.bytes());
    }
    [[nodiscard]] std::uint64_t position(std::size_t element) const {
      return shard.offset + element * from.bytes();
    }
  };

  /// Values of less than a byte are read whole, as bytes.
  void load_packed(const Request& request) {
    const std::size_t bytes = request.stored_bytes();
    const StoredType& byte = *stored_type(DType::uint8);
    if (bytes != 0)
      load_rows({request.tensor->shards[0], byte, byte, request.data}, {{0, bytes}, {0, bytes}, bytes});
  }

  void load_band(const Job& job, const Band& band) {
    const Patch& first = band.patches.front();
    const std::size_t pitch = first.global.pitch;
    const std::size_t step = job.staged_elements() / 8 / pitch;  // little enough to stay in the cache
    const std::size_t bytes = job.from.bytes();
    if (step == 0 || !band.is_dense(bytes)) {
      for (const Patch& patch : band.patches) load_rows(job, patch);
      return;
    }
    const std::size_t width =
        band.patches.back().global.offset + band.patches.back().width - first.global.offset;
    std::byte* raw = staging(raw_);
    for (std::size_t row = 0; row < first.rows; row += step) {
      const std::size_t rows = std::min(step, first.rows - row);
      open(*job.shard.file)
          .read(job.position(first.global.offset + row * pitch), raw, ((rows - 1) * pitch + width) * bytes);
      for (Patch piece : band.patches) {
        piece.local.offset += row * piece.local.pitch;
        piece.rows = rows;
        deliver(job, piece, raw + (piece.global.offset - first.global.offset) * bytes, pitch * bytes);
      }
    }
  }

  void load_rows(const Job& job, const Patch& patch) {
    const File& file = open(*job.shard.file);
    const bool direct = &job.from == &job.to && !transfer_;
    const std::size_t bytes = job.from.bytes();
    for_each_piece(patch, job.staged_elements(), [&](const Patch& piece) {
      std::byte* into = direct ? job.data + piece.local.offset * bytes : staging(raw_);
      const std::size_t pitch = (direct ? piece.local.pitch : piece.width) * bytes;
      for (std::size_t row = 0; row < piece.rows; ++row)
        file.read(job.position(piece.global.offset + row * piece.global.pitch), into + row * pitch,
                  piece.width * bytes);
      deliver(job, piece, into, pitch);
    });
  }

  /// Puts a piece that has been read in its place, unless it is there already.
  void deliver(const Job& job, const Patch& piece, const std::byte* from, std::size_t from_pitch) {
    const std::size_t bytes = job.to.bytes();
    const Copy copy{job.data + piece.local.offset * bytes,
                    from,
                    piece.width * bytes,
                    piece.rows,
                    piece.local.pitch * bytes,
                    from_pitch};
    &job.from == &job.to ? place(copy) : place_converted(copy, job.from, job.to);
    progress_.bytes_done += piece.rows * piece.width * job.from.bytes();
    if (report_) report_(progress_);
  }

  void place_converted(const Copy& copy, const StoredType& from, const StoredType& to) {
    std::byte* into = transfer_ ? staging(converted_) : copy.to;
    const std::size_t pitch = transfer_ ? copy.width : copy.to_pitch;
    for (std::size_t row = 0; row < copy.rows; ++row)
      convert(from, copy.from + row * copy.from_pitch, to, into + row * pitch, copy.width / to.bytes());
    if (transfer_) transfer_({copy.to, into, copy.width, copy.rows, copy.to_pitch, pitch});
  }

  void place(const Copy& copy) const { transfer_ ? transfer_(copy) : copy_on_host(copy); }

  static std::byte* staging(std::unique_ptr<std::byte[]>& buffer) {
    if (!buffer) buffer = std::make_unique_for_overwrite<std::byte[]>(staging_bytes);
    return buffer.get();
  }

  const File& open(const KnownFile& known) {
    if (open_ == &known) return *file_;
    if (file_.emplace(known.path).version() != known.version)
      reject(known.path, {"it has changed since the checkpoint was opened; open that again"});
    open_ = &known;
    return *file_;
  }

  Transfer transfer_;
  const Report& report_;
  LoadProgress progress_;
  const KnownFile* open_ = nullptr;
  std::optional<File> file_;
  std::unique_ptr<std::byte[]> raw_;
  std::unique_ptr<std::byte[]> converted_;
};

}  // namespace detail
}  // namespace tutti
