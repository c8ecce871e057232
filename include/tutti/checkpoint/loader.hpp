#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include <tutti/checkpoint/file.hpp>
#include <tutti/checkpoint/load_request.hpp>
#include <tutti/checkpoint/packing.hpp>
#include <tutti/checkpoint/staging.hpp>
#include <tutti/checkpoint/stored_type.hpp>
#include <tutti/core/copy.hpp>
#include <tutti/sharding/overlap.hpp>

// A load reads only the bytes that its slices need. Where a wanted box overlaps a stored one, the overlap is
// cut into rectangles: rows of equal width at a fixed pitch, whose `global` side is in the file and whose
// `local` side is in the buffer. Rows are read straight into a host buffer of the stored dtype. They go
// through a staging buffer to be converted, to reach a device, or where short rows are read together with
// their gaps. A first pass over the same rectangles stores nothing, so that a refused load changes no buffer.
namespace tutti::detail {

/// Rectangles that lie side by side in the same rows of a file, like a rank's columns of a fused Q, K and V.
struct CoalescedRead {
  std::vector<CopyRect> rects;

  [[nodiscard]] bool can_add(const CopyRect& next) const {
    if (rects.empty()) return true;
    const CopyRect& last = rects.back();
    return next.rows == last.rows && next.global.pitch == last.global.pitch &&
           next.global.offset >= last.global.offset + last.width &&
           next.global.offset + next.width <= rects[0].global.offset + next.global.pitch;
  }

  /// Whether to read through the gaps. One of up to a page costs less than another system call.
  [[nodiscard]] bool is_dense(std::size_t element_bytes) const {
    constexpr std::size_t page = 4096;
    std::size_t gaps = rects[0].global.pitch;
    for (const CopyRect& rect : rects) gaps -= rect.width;
    return rects[0].rows > 1 && gaps * element_bytes <= page * rects.size();
  }
};

inline ShardedInfo wanted_shard(const LoadRequest& request) {
  return request.info != nullptr ? *request.info : whole_as_shard(request.tensor->shape);
}

/// How many bytes the wanted slices take in their files.
inline std::uint64_t stored_bytes(const LoadRequest& request) {
  const ShardedInfo wanted = wanted_shard(request);
  std::uint64_t count = 0;
  for (const SlicesPair& pair : wanted.slices_pairs)
    count += element_count(extents_of(pair.local_slices, wanted.local_shape));
  return count * request.tensor->type->bits / 8;
}

/// Visits the rectangles of a stored shard that a wanted one needs.
inline void for_each_wanted_rect(const StoredShard& shard, const ShardedInfo& wanted,
                                 const std::function<void(const CopyRect&)>& visit) {
  for (const SlicesPair& stored : shard.pairs) {
    for (const SlicesPair& pair : wanted.slices_pairs) {
      if (const auto common = overlap_of(pair, stored, wanted.unsharded_shape))
        for_each_rect({wanted.local_shape, shard.shape}, *common, visit);
    }
  }
}

/// Whether a shard can be loaded without taking a byte apart.
inline bool is_whole_bytes(const StoredTensor& tensor, const ShardedInfo& wanted) {
  if (tensor.type->bytes() != 0) return true;
  bool is_whole = element_count(wanted.local_shape) * tensor.type->bits % 8 == 0;
  for (const StoredShard& shard : tensor.shards) {
    for_each_wanted_rect(shard, wanted,
                         [&](const CopyRect& rect) { is_whole = is_whole && in_bytes(rect, *tensor.type); });
  }
  return is_whole;
}

[[noreturn]] inline void reject_changed(const FileVersion& version) {
  reject_file(version.path, {"it has changed since the checkpoint was opened; open that again"});
}

/// Runs the requests of one call of `Checkpoint::load`.
class Loader {
 public:
  using ProgressCallback = std::function<void(const LoadProgress&)>;

  Loader(BackendCopy backend_copy, const ProgressCallback& callback, std::uint64_t bytes_total)
      : backend_copy_{std::move(backend_copy)},
        callback_{callback},
        progress_{.tensor = {}, .bytes_total = bytes_total} {}

  /// Refuses a file that has changed, and a value outside the buffer's range. It writes to no buffer.
  void check(const LoadRequest& request) { run(request, Pass::check); }
  void load(const LoadRequest& request) { run(request, Pass::store); }

 private:
  enum class Pass { check, store };

  void run(const LoadRequest& request, Pass pass) {
    const StoredTensor& tensor = *request.tensor;
    progress_.tensor = request.name;
    const ShardedInfo info = wanted_shard(request);
    if (pass == Pass::store && has_padding(info))
      store({.to = request.region.data, .width = request.region.bytes});
    const bool reads = pass == Pass::store || may_be_out_of_range(*tensor.type, *request.type);
    // Values of less than a byte are read as bytes.
    const StoredType* byte = tensor.type->bytes() == 0 ? stored_type(DType::uint8) : nullptr;
    for (const StoredShard& shard : tensor.shards) {
      const ShardRead read{shard, byte != nullptr ? *byte : *tensor.type,
                           byte != nullptr ? *byte : *request.type, request.region.data, pass};
      CoalescedRead coalesced;
      for_each_wanted_rect(shard, info, [&](const CopyRect& values) {
        open(*shard.file);
        if (!reads) return;
        const CopyRect rect = byte != nullptr ? *in_bytes(values, *tensor.type) : values;
        if (!coalesced.can_add(rect)) load_coalesced(read, std::exchange(coalesced, {}));
        coalesced.rects.push_back(rect);
      });
      if (!coalesced.rects.empty()) load_coalesced(read, coalesced);
    }
  }

  /// A stored shard, the buffer that it is read into, and their dtypes.
  struct ShardRead {
    const StoredShard& shard;
    const StoredType& from;
    const StoredType& to;
    std::byte* data;
    Pass pass;

    [[nodiscard]] std::size_t staged_elements() const {
      return staging_bytes / std::max(from.bytes(), to.bytes());
    }
    [[nodiscard]] std::uint64_t file_offset(std::size_t element) const {
      return shard.offset + element * from.bytes();
    }
  };

  void load_coalesced(const ShardRead& read, const CoalescedRead& coalesced) {
    const CopyRect& first = coalesced.rects.front();
    const std::size_t pitch = first.global.pitch;
    // Few enough rows to stay in the cache.
    const std::size_t rows_per_read = read.staged_elements() / 8 / pitch;
    const std::size_t bytes = read.from.bytes();
    if (rows_per_read == 0 || !coalesced.is_dense(bytes)) {
      for (const CopyRect& rect : coalesced.rects) load_rows(read, rect);
      return;
    }
    const std::size_t width =
        coalesced.rects.back().global.offset + coalesced.rects.back().width - first.global.offset;
    std::byte* raw = staging(raw_);
    for (std::size_t row = 0; row < first.rows; row += rows_per_read) {
      const std::size_t rows = std::min(rows_per_read, first.rows - row);
      open(*read.shard.file)
          .read(read.file_offset(first.global.offset + row * pitch), raw,
                ((rows - 1) * pitch + width) * bytes);
      for (CopyRect piece : coalesced.rects) {
        piece.local.offset += row * piece.local.pitch;
        piece.rows = rows;
        store_piece(read, piece, raw + (piece.global.offset - first.global.offset) * bytes, pitch * bytes);
      }
    }
  }

  void load_rows(const ShardRead& read, const CopyRect& rect) {
    const File& file = open(*read.shard.file);
    const bool direct = &read.from == &read.to && !backend_copy_;
    const std::size_t bytes = read.from.bytes();
    for_each_piece(rect, read.staged_elements(), [&](const CopyRect& piece) {
      std::byte* into = direct ? read.data + piece.local.offset * bytes : staging(raw_);
      const std::size_t pitch = (direct ? piece.local.pitch : piece.width) * bytes;
      for (std::size_t row = 0; row < piece.rows; ++row)
        file.read(read.file_offset(piece.global.offset + row * piece.global.pitch), into + row * pitch,
                  piece.width * bytes);
      store_piece(read, piece, into, pitch);
    });
  }

  /// Copies a piece that has been read to its place in the buffer, unless it is there already.
  void store_piece(const ShardRead& read, const CopyRect& piece, const std::byte* from,
                   std::size_t from_pitch) {
    if (read.pass == Pass::check) return check_piece(read, piece, from, from_pitch);
    const std::size_t bytes = read.to.bytes();
    const Copy copy{read.data + piece.local.offset * bytes,
                    from,
                    piece.width * bytes,
                    piece.rows,
                    piece.local.pitch * bytes,
                    from_pitch};
    &read.from == &read.to ? store(copy) : store_converted(read, copy);
    progress_.bytes_done += piece.rows * piece.width * read.from.bytes();
    if (callback_) callback_(progress_);
  }

  void check_piece(const ShardRead& read, const CopyRect& piece, const std::byte* from,
                   std::size_t from_pitch) const {
    for (std::size_t row = 0; row < piece.rows; ++row) {
      const std::byte* values = from + row * from_pitch;
      const std::size_t in_range = count_in_range(read.from, values, read.to, piece.width);
      if (in_range != piece.width) reject_value(read, values + in_range * read.from.bytes());
    }
  }

  void store_converted(const ShardRead& read, const Copy& copy) {
    std::byte* into = backend_copy_ ? staging(converted_) : copy.to;
    const std::size_t pitch = backend_copy_ ? copy.width : copy.to_pitch;
    const std::size_t count = copy.width / read.to.bytes();
    for (std::size_t row = 0; row < copy.rows; ++row) {
      const std::byte* from = copy.from + row * copy.from_pitch;
      const std::size_t in_range = convert(read.from, from, read.to, into + row * pitch, count);
      if (in_range != count) reject_value(read, from + in_range * read.from.bytes());
    }
    if (backend_copy_) backend_copy_({copy.to, into, copy.width, copy.rows, copy.to_pitch, pitch});
  }

  [[noreturn]] void reject_value(const ShardRead& read, const std::byte* stored) const {
    double value = 0;
    if (const StoredType& wide = *stored_type(DType::float64); &read.from == &wide) {
      std::memcpy(&value, stored, sizeof value);
    } else {
      convert(read.from, stored, wide, reinterpret_cast<std::byte*>(&value), 1);
    }
    char digits[32];
    std::snprintf(digits, sizeof digits, "%.9g", value);
    reject_file(read.shard.file->path,
                {"tensor ", excerpt(progress_.tensor), " of ", read.from.name, " holds ", digits,
                 ", which is outside the range of ", read.to.name, "; load it into a wider dtype"});
  }

  void store(const Copy& copy) const { backend_copy_ ? backend_copy_(copy) : copy_on_host(copy); }

  static std::byte* staging(std::unique_ptr<std::byte[]>& buffer) {
    if (!buffer) buffer = std::make_unique_for_overwrite<std::byte[]>(staging_bytes);
    return buffer.get();
  }

  const File& open(const FileVersion& version) {
    if (open_ == &version) return *file_;
    if (file_.emplace(version.path).stamp() != version.stamp) reject_changed(version);
    open_ = &version;
    return *file_;
  }

  BackendCopy backend_copy_;
  const ProgressCallback& callback_;
  LoadProgress progress_;
  const FileVersion* open_ = nullptr;
  std::optional<File> file_;
  std::unique_ptr<std::byte[]> raw_;
  std::unique_ptr<std::byte[]> converted_;
};

}  // namespace tutti::detail
