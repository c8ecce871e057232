#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

#include <tutti/checkpoint/file.hpp>
#include <tutti/checkpoint/staging.hpp>

namespace tutti::detail {

/// Writes from the back end's memory to files, through a bounded buffer.
class RectWriter {
 public:
  explicit RectWriter(BackendCopy backend_copy) : backend_copy_{std::move(backend_copy)} {}

  /// `rect` counts bytes. Its local side is in `data`, and its global side in the file from `start` on.
  void write(const File& file, std::uint64_t start, const std::byte* data, const CopyRect& rect) {
    for_each_piece(rect, staging_bytes, [&](const CopyRect& piece) {
      const std::byte* from = data + piece.local.offset;
      const std::size_t width = piece.width;
      std::size_t pitch = piece.local.pitch;
      if (backend_copy_) {
        staging_.resize(staging_bytes);
        backend_copy_({staging_.data(), from, width, piece.rows, width, pitch});
        from = staging_.data();
        pitch = width;
      }
      for (std::size_t row = 0; row < piece.rows; ++row)
        file.write(start + piece.global.offset + row * piece.global.pitch, from + row * pitch, width);
    });
  }

 private:
  BackendCopy backend_copy_;
  std::vector<std::byte> staging_;
};

/// A file that one rank writes into a folder: some bytes of its own, and then the contents of buffers.
struct OutputFile {
  std::string relative_path;
  std::string prefix;
  std::vector<Region> data{};

  void write_into(const fs::path& draft, RectWriter& writer) const {
    // One level at a time, so that a draft which another save has removed is not made again.
    fs::path folder = draft;
    for (const fs::path& part : fs::path{relative_path}.parent_path()) fs::create_directory(folder /= part);
    const File file{draft / relative_path, O_WRONLY | O_CREAT | O_EXCL};
    file.write(0, prefix.data(), prefix.size());
    for (std::uint64_t offset = prefix.size(); const auto& [from, bytes, rows] : data) {
      if (bytes != 0) writer.write(file, offset, from, {{0, bytes}, {0, bytes}, bytes});
      offset += bytes;
    }
    file.flush();
  }
};

}  // namespace tutti::detail
