#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/checkpoint/file.hpp>
#include <tutti/checkpoint/json.hpp>
#include <tutti/checkpoint/stored_tensor.hpp>
#include <tutti/checkpoint/stored_type.hpp>
#include <tutti/sharding/boxes.hpp>

// A safetensors file is the length of a header in 8 bytes, that header in JSON, and the tensors' bytes.
namespace tutti::detail {

/// The limit of the format's own reader.
inline constexpr std::uint64_t max_header_bytes = 100'000'000;
inline constexpr std::size_t length_field_bytes = sizeof(std::uint64_t);
inline constexpr std::string_view metadata_key = "__metadata__";

struct SafetensorsHeader {
  struct Tensor {
    const StoredType* type = nullptr;
    Shape shape{};
    std::uint64_t begin = 0;  ///< from the start of the data
    std::uint64_t end = 0;
  };

  std::map<std::string, Tensor, std::less<>> tensors{};
  Metadata metadata{};
  std::uint64_t data_start = 0;
};

/// Whether such a tensor of 64-bit elements has fewer than 2^63 bits, even with its extents of 0 left out.
constexpr bool has_countable_bits(const Shape& shape) {
  std::int64_t bits = 64;
  for (const std::int64_t extent : shape) {
    if (extent > INT64_MAX / bits) return false;
    bits *= std::max<std::int64_t>(extent, 1);
  }
  return true;
}

/// Builds a header from JSON events. A tree would hide repeated keys, and take many times the memory.
class HeaderParser final : public JsonHandler {
 public:
  HeaderParser(const fs::path& path, SafetensorsHeader& header) : path_{path}, header_{header} {}

  bool null() override { return (depth_ == 1 && in_metadata()) || unexpected("null"); }
  bool boolean(bool /*value*/) override { return unexpected("a boolean"); }
  bool number_integer(std::int64_t value) override { return unexpected(std::to_string(value)); }
  bool number_float(double /*value*/, const std::string& digits) override {
    return unexpected(excerpt(digits));
  }
  bool binary(Json::binary_t& /*value*/) override { return unexpected("binary"); }

  bool number_unsigned(std::uint64_t value) override {
    if (depth_ != 3 || is_ignored()) return unexpected("a number");
    if (field_ == "data_offsets") {
      if (offsets_ == 2) fail({"has more than two data_offsets"});
      (offsets_++ == 0 ? tensor_.begin : tensor_.end) = value;
    } else {
      if (tensor_.shape.size() == max_dimensions) fail({"has more than ", max_dimensions, " dimensions"});
      tensor_.shape.push_back(std::min<std::uint64_t>(value, INT64_MAX));
    }
    return true;
  }

  bool string(std::string& value) override {
    if (depth_ == 2 && in_metadata()) {
      header_.metadata[field_] = std::move(value);
    } else if (depth_ == 2 && field_ == "dtype") {
      tensor_.type = stored_type(value);
      if (tensor_.type == nullptr) fail({"has the unknown dtype ", excerpt(value)});
    } else {
      unexpected("a string");
    }
    return true;
  }

  bool key(std::string& name) override {
    if (depth_ == 1) {
      name_ = std::move(name);
      if (in_metadata() ? std::exchange(has_metadata_, true) : header_.tensors.contains(name_))
        fail({"is listed twice"});
      tensor_ = {};
      offsets_ = 0;
      fields_.clear();
    } else if (depth_ == 2) {
      field_ = std::move(name);
      if (!fields_.insert(field_).second) fail({"has ", excerpt(field_), " twice"});
    }
    return true;
  }

  bool start_object(std::size_t /*size*/) override { return enter(depth_ < 2 || unexpected("an object")); }
  bool start_array(std::size_t /*size*/) override {
    return enter((depth_ == 2 && !in_metadata() && field_ != "dtype") || unexpected("a list"));
  }
  bool end_array() override { return --depth_ >= 0; }

  bool end_object() override {
    if (--depth_ != 1 || in_metadata()) return true;
    if (tensor_.type == nullptr) fail({"has no dtype"});
    if (!fields_.contains("shape")) fail({"has no shape"});
    if (offsets_ != 2) fail({"does not have two data_offsets"});
    if (!has_countable_bits(tensor_.shape)) fail({"is too large: ", to_string(tensor_.shape)});
    header_.tensors.emplace(name_, tensor_);
    return true;
  }

  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    reject_file(
        path_, {"its header is not valid JSON, at byte ", position + length_field_bytes - 1, " of the file"});
  }

 private:
  [[nodiscard]] bool in_metadata() const { return name_ == metadata_key; }

  /// Whether this is within a tensor's field that the format does not define.
  [[nodiscard]] bool is_ignored() const {
    return depth_ >= 2 && !in_metadata() && field_ != "dtype" && field_ != "shape" &&
           field_ != "data_offsets";
  }

  bool enter(bool allowed) {
    if (++depth_ > max_json_depth) fail({"is nested more than ", max_json_depth, " deep"});
    return allowed;
  }

  /// Rejects a value that the format does not allow here, unless it is in an ignored field.
  bool unexpected(const std::string& found) const {
    if (is_ignored()) return true;
    if (depth_ == 0) reject_file(path_, {"its header is ", found, ", not a JSON object"});
    if (depth_ == 1) fail({"is ", found, ", not an object"});
    fail({"has ", found, " in ", excerpt(field_), ", which must be ",
          in_metadata() || field_ == "dtype" ? "a string" : "a list of whole numbers from 0"});
  }

  [[noreturn]] void fail(TextParts reason) const {
    reject_file(path_, {in_metadata() ? "" : "tensor ", excerpt(name_), " ", text(reason)});
  }

  const fs::path& path_;
  SafetensorsHeader& header_;
  int depth_ = 0;
  bool has_metadata_ = false;
  std::string name_;
  std::string field_;
  std::set<std::string> fields_;
  SafetensorsHeader::Tensor tensor_;
  int offsets_ = 0;
};

/// Gives a clear error for what a failed download leaves in the place of a checkpoint's file.
inline void reject_common_wrong_files(const File& file) {
  const std::string start = file.read(0, std::min<std::size_t>(file.size(), 64));
  if (start.empty()) reject_file(file.path(), {"it is empty"});
  if (start.starts_with("version https://git-lfs"))
    reject_file(file.path(), {"it is a Git LFS pointer, not the file itself; `git lfs pull` fetches that"});
  if (start.starts_with("<!DOCTYPE") || start.starts_with("<!doctype") || start.starts_with("<html"))
    reject_file(file.path(), {"it is a web page; download the file itself"});
}

/// The tensors must fill the data exactly: no gap, no overlap and nothing after them.
inline void expect_tiling(const File& file, const SafetensorsHeader& header) {
  const std::uint64_t available = file.size() - header.data_start;
  std::vector<const std::pair<const std::string, SafetensorsHeader::Tensor>*> order;
  for (const auto& named : header.tensors) order.push_back(&named);
  std::sort(order.begin(), order.end(), [](const auto* left, const auto* right) {
    return std::pair{left->second.begin, left->second.end} <
           std::pair{right->second.begin, right->second.end};
  });
  std::uint64_t next = 0;
  for (const auto* named : order) {
    const SafetensorsHeader::Tensor& tensor = named->second;
    const auto fail = [&](TextParts reason) {
      reject_file(file.path(), {"tensor ", excerpt(named->first), " has the offsets [", tensor.begin, ", ",
                                tensor.end, "], ", text(reason)});
    };
    const std::uint64_t bits = element_count(tensor.shape) * tensor.type->bits;
    if (tensor.end < tensor.begin) fail({"which are in the wrong order"});
    if (tensor.end > available)
      fail({"outside the file's ", available, " bytes of data; the file is truncated or damaged"});
    if (bits % 8 != 0) fail({"but its ", bits, " bits are not whole bytes"});
    if (bits / 8 != tensor.end - tensor.begin)
      fail({"but its shape ", to_string(tensor.shape), " of ", tensor.type->name, " takes ", bits / 8,
            " bytes"});
    if (tensor.begin < next) fail({"which overlap the tensor that ends at ", next});
    if (tensor.begin > next) fail({"which leave a gap from ", next});
    next = tensor.end;
  }
  if (next != available)
    reject_file(file.path(), {"it has ", available - next, " bytes after its last tensor"});
}

/// Whether the file ends before its header does, as a writer that was killed leaves it.
inline bool ends_within_header(const File& file) {
  if (file.size() < length_field_bytes) return true;
  std::uint64_t length = 0;
  file.read(0, &length, length_field_bytes);
  return length <= max_header_bytes && length_field_bytes + length > file.size();
}

/// Whether it starts with a length and that much JSON, whatever the JSON says.
inline bool has_json_header(const File& file) {
  if (ends_within_header(file)) return false;
  std::uint64_t length = 0;
  file.read(0, &length, length_field_bytes);
  return length <= max_header_bytes && Json::accept(file.read(length_field_bytes, length));
}

/// It does not check the offsets.
inline SafetensorsHeader parse_header(const File& file) {
  reject_common_wrong_files(file);
  if (file.size() < length_field_bytes)
    reject_file(file.path(), {"it is truncated: it has ", file.size(), " bytes, too few for a header"});
  std::uint64_t length = 0;
  file.read(0, &length, length_field_bytes);
  if (length > max_header_bytes) {
    if (file.read(0, 4) == "PK\3\4")
      reject_file(file.path(), {"it is a zip archive, as torch.save writes, not a safetensors file"});
    reject_file(file.path(), {"its header would be too large, at ", length, " bytes against a limit of ",
                              max_header_bytes, "; it may not be a safetensors file"});
  }
  SafetensorsHeader header{.data_start = length_field_bytes + length};
  if (header.data_start > file.size()) {
    reject_file(file.path(), {"it is truncated: its header ends at byte ", header.data_start, ", but it has ",
                              file.size()});
  }
  HeaderParser parser{file.path(), header};
  parse_json(file.path(), file.read(length_field_bytes, length), parser);
  return header;
}

/// A safetensors file whose header has been read and checked.
struct ParsedFile {
  explicit ParsedFile(const File& file)
      : version{std::make_shared<FileVersion>(FileVersion{file.path(), file.stamp()})},
        header{parse_header(file)} {
    expect_tiling(file, header);
  }

  [[nodiscard]] StoredShard shard(const SafetensorsHeader::Tensor& tensor, const SlicesPairs& pairs) const {
    return {version, header.data_start + tensor.begin, tensor.shape, StoredPairs{pairs}};
  }

  [[nodiscard]] StoredTensor whole(const SafetensorsHeader::Tensor& tensor) const {
    return {tensor.type, tensor.shape, {shard(tensor, whole_as_shard(tensor.shape).slices_pairs)}};
  }

  /// Its tensors, and their twins: the metadata maps the name of each to that of the tensor that was kept.
  [[nodiscard]] Catalog catalog() const {
    version->metadata = header.metadata;
    Catalog all;
    for (const auto& [name, tensor] : header.tensors) all.emplace(name, whole(tensor));
    for (const auto& [name, kept_name] : header.metadata) {
      const auto kept = header.tensors.find(kept_name);
      if (kept == header.tensors.end() || kept_name.empty() || name == "format" || all.contains(name))
        continue;
      all.emplace(name, whole(kept->second)).first->second.kept_name = kept_name;
    }
    return all;
  }

  std::shared_ptr<FileVersion> version;
  SafetensorsHeader header;
};

/// Sets the tensors' offsets, the widest dtypes first so that all are aligned. Returns the bytes that precede
/// their data.
inline std::string serialize_header(const fs::path& path, SafetensorsHeader& header) {
  std::string json = text({std::string(length_field_bytes, ' '), "{", in_quotes(metadata_key), ":{"});
  for (const auto& [key, value] : header.metadata)
    append(json, {json.back() == '{' ? "" : ",", in_quotes(key), ":", in_quotes(value)});
  json += '}';
  std::uint64_t next = 0;
  for (const std::size_t bytes : {8U, 4U, 2U, 1U, 0U}) {
    for (auto& [name, tensor] : header.tensors) {
      if (tensor.type->bytes() != bytes) continue;
      const std::string quoted = in_quotes(name);
      if (name == metadata_key || !Json::accept(quoted))
        reject_file(path, {"a tensor cannot be named ", excerpt(name), ", which is reserved or not UTF-8"});
      tensor.begin = next;
      tensor.end = next += element_count(tensor.shape) * tensor.type->bits / 8;
      append(json, {",", quoted, R"(:{"dtype":")", tensor.type->name, R"(","shape":)",
                    to_string(tensor.shape), R"(,"data_offsets":[)", tensor.begin, ",", tensor.end, "]}"});
    }
  }
  json += '}';
  json.resize((json.size() + length_field_bytes - 1) / length_field_bytes * length_field_bytes, ' ');
  const std::uint64_t length = json.size() - length_field_bytes;
  if (length > max_header_bytes)
    reject_file(path, {"its header would take ", length, " bytes, but the limit is ", max_header_bytes});
  header.data_start = length_field_bytes + length;
  std::memcpy(json.data(), &length, length_field_bytes);
  return json;
}

}  // namespace tutti::detail
