#pragma once

#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <string>
#include <vector>

#include <tutti/checkpoint.hpp>

#include "support/suite.hpp"

namespace support {

namespace fs = std::filesystem;

/// A temporary folder.
class Folder {
 public:
  Folder() { REQUIRE(mkdtemp(path_.data()) != nullptr); }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;
  ~Folder() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  [[nodiscard]] fs::path path() const { return path_; }
  fs::path operator/(const std::string& name) const { return path() / name; }

 private:
  std::string path_ = fs::temp_directory_path() / "tutti-checkpoint-XXXXXX";
};

inline fs::path write_file(const fs::path& path, const std::string& content) {
  fs::create_directories(path.parent_path());
  std::ofstream{path, std::ios::binary} << content;
  return path;
}

inline std::string content_of(const fs::path& path) {
  std::string content(fs::file_size(path), '\0');
  std::ifstream{path, std::ios::binary}.read(content.data(), std::ssize(content));
  return content;
}

template <tutti::Transferable T>
std::string bytes_of(const std::vector<T>& values) {
  return {reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T)};
}

inline std::string safetensors(const std::string& header, const std::string& data = {}) {
  return bytes_of<std::uint64_t>({header.size()}) + header + data;
}

inline std::string header_entry(const std::string& name, const std::string& dtype, const std::string& shape,
                                std::size_t begin, std::size_t end) {
  return tutti::detail::text({"\"", name, R"(":{"dtype":")", dtype, R"(","shape":)", shape,
                              R"(,"data_offsets":[)", begin, ",", end, "]}"});
}

struct FileTensor {
  std::string name;
  std::string dtype;
  tutti::Shape shape;
  std::string data;
};

inline std::string tensors_file(const std::vector<FileTensor>& tensors, const std::string& metadata = {}) {
  std::string header = metadata.empty() ? "" : "\"__metadata__\":" + metadata;
  std::string all;
  for (const auto& [name, dtype, shape, data] : tensors) {
    if (!header.empty()) header += ',';
    header += header_entry(name, dtype, to_string(shape), all.size(), all.size() + data.size());
    all += data;
  }
  return safetensors("{" + header + "}", all);
}

inline std::string one_tensor(const std::string& name, const std::string& dtype, const tutti::Shape& shape,
                              const std::string& data) {
  return tensors_file({{name, dtype, shape, data}});
}

inline FileTensor one_float(const std::string& name, float value) {
  return {name, "F32", {1}, bytes_of<float>({value})};
}

inline void check_does_not_open(const fs::path& path, std::initializer_list<std::string_view> parts,
                                tutti::Site site = tutti::Site::current()) {
  check_throws<tutti::ArgumentError>([&] { tutti::Checkpoint{path}; }, parts, site);
}

/// A shard of the tensor whose every element is its own flat index plus `first`, by a plain loop.
inline std::vector<float> numbered_shard(const tutti::ShardedInfo& info, float first = 1) {
  std::vector<float> values(tutti::element_count(info.local_shape));
  for (std::int64_t local = 0; local < std::ssize(values); ++local) {
    for (const tutti::SlicesPair& pair : info.slices_pairs) {
      bool inside = true;
      std::int64_t global = 0;
      std::int64_t step = 1;
      std::int64_t rest = local;
      for (std::size_t axis = info.local_shape.size(); axis-- > 0; rest /= info.local_shape[axis]) {
        const std::int64_t index = rest % info.local_shape[axis];
        inside = inside && pair.local_slices[axis].start <= index && index < pair.local_slices[axis].stop;
        global += (index - pair.local_slices[axis].start + pair.global_slices[axis].start) * step;
        step *= info.unsharded_shape[axis];
      }
      if (inside) values[static_cast<std::size_t>(local)] = first + static_cast<float>(global);
    }
  }
  return values;
}

template <tutti::Transferable T = float>
std::vector<T> whole_of(const tutti::Checkpoint& checkpoint, const std::string& name) {
  std::vector<T> values(tutti::element_count(checkpoint.shape(name)));
  checkpoint.load(name, values);
  return values;
}

inline std::size_t status_bytes(const std::string& field) {
  std::ifstream status{"/proc/self/status"};
  std::size_t kibibytes = 0;
  for (std::string word; status >> word && word != field;) continue;
  status >> kibibytes;
  return kibibytes << 10;
}

/// A sanitizer reserves terabytes, pads allocations, and ends the process when one fails.
inline bool has_plain_allocator() { return status_bytes("VmSize:") < std::size_t{1} << 40; }

inline constexpr const char* nanotron_reference = "tests/data/nanotron-tp2";

struct TwoF4 {
  std::uint8_t bits;
};

}  // namespace support

template <>
struct tutti::dtype_traits<support::TwoF4> {
  static constexpr DType value = DType::opaque;
  static constexpr const char* stored_dtype = "F4";
};
