#pragma once

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include <tutti/checkpoint/safetensors.hpp>

// nanotron's layout. The parameter "a.b.weight" is the tensor "data" in model/a/b/model_weight.safetensors.
// A shard's file has its ranks at the end of its name, and its slice pairs in its metadata.
namespace tutti::detail::nanotron {

inline constexpr std::string_view folder_name = "model";
inline constexpr std::string_view prefix = "model_";
inline constexpr std::string_view extension = ".safetensors";
inline constexpr std::string_view rank_suffix_start = "_pp-rank-";
inline constexpr const char* tensor_key = "data";
inline constexpr const char* pairs_key = "local_global_slices_pairs";
inline constexpr const char* shape_key = "unsharded_shape";

/// Reads the Python values in a shard's metadata.
class MetadataParser {
 public:
  MetadataParser(const fs::path& path, const Metadata& metadata, const char* key) : path_{path}, key_{key} {
    const auto found = metadata.find(key);
    if (found == metadata.end()) reject_file(path, {"it is a shard, but its metadata has no ", key});
    all_ = rest_ = found->second;
  }

  MetadataParser(const fs::path& path, const char* subject, std::string_view value)
      : path_{path}, key_{subject}, all_{value}, rest_{value} {}

  /// Reads like "(np.int64(48), 24)" or "(48,)".
  Shape shape(std::string_view open = "(", std::string_view close = ")") {
    Shape shape;
    expect(open);
    while (!take(close)) {
      if (shape.size() == max_dimensions) fail({"at most ", max_dimensions, " dimensions"});
      shape.push_back(number());
      if (!rest_.starts_with(close)) expect(",");
    }
    if (!rest_.empty()) fail({"its end"});
    if (!has_countable_bits(shape)) fail({"a smaller shape"});
    return shape;
  }

  /// The inverse of `to_string`.
  SlicesPairs pairs(std::size_t dimensions) {
    SlicesPairs pairs;
    while (!rest_.empty()) {
      if (!pairs.empty()) expect(";");
      if (pairs.size() == max_chunks) fail({"at most ", max_chunks, " pairs"});
      const Slices local = slices(dimensions);
      expect("#");
      pairs.push_back({local, slices(dimensions)});
    }
    return pairs;
  }

 private:
  /// As in Python, the dimensions that are left out are whole.
  Slices slices(std::size_t dimensions) {
    Slices box;
    box.count = dimensions;
    for (std::size_t axis = 0; axis < dimensions && (axis == 0 || take("|")); ++axis) {
      if (!take("None")) box[axis].start = number();
      expect(",");
      if (!take("None")) box[axis].stop = number();
      expect(",");
      if (!take("None") && number() != 1) fail({"a step of 1"});
    }
    return box;
  }

  std::int64_t number() {
    const bool wrapped = take("np.int64(") || take("np.int32(");
    std::int64_t value = 0;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    if (error != std::errc{} || value < 0) fail({"a whole number from 0"});
    rest_.remove_prefix(static_cast<std::size_t>(end - rest_.data()));
    if (wrapped) expect(")");
    return value;
  }

  bool take(std::string_view word) {
    while (rest_.starts_with(' ')) rest_.remove_prefix(1);
    if (!rest_.starts_with(word)) return false;
    rest_.remove_prefix(std::min(rest_.size(), rest_.find_first_not_of(' ', word.size())));
    return true;
  }

  void expect(std::string_view word) {
    if (!take(word)) fail({in_quotes(word)});
  }

  [[noreturn]] void fail(TextParts expected) const {
    reject_file(path_, {"its ", key_, " is ", excerpt(all_), ", where ", text(expected),
                        " is expected at character ", all_.size() - rest_.size()});
  }

  const fs::path& path_;
  const char* key_;
  std::string_view all_;
  std::string_view rest_;
};

inline Metadata metadata_of(const ShardedInfo& info) {
  const std::string list = to_string(info.unsharded_shape);
  const std::string_view extents = std::string_view{list}.substr(1, list.size() - 2);
  return {{"version", "1.5"},
          {pairs_key, to_string(info.slices_pairs)},
          {shape_key, text({"(", extents, info.unsharded_shape.size() == 1 ? ",)" : ")"})}};
}

/// Where a parameter goes within the model's folder. `rank_suffix` is empty unless it is sharded.
inline std::string path_of(std::string name, std::string_view rank_suffix) {
  if (name.find_first_of(std::string_view{"/\0", 2}) != std::string::npos ||
      ("." + name + ".").find("..") != std::string::npos ||
      name.find(rank_suffix_start) != std::string::npos) {
    throw Failure{ErrorKind::argument,
                  text({"the name ", excerpt(name), " cannot be a path: it has a slash, a null, ",
                        "an empty part or ", in_quotes(rank_suffix_start)})};
  }
  std::replace(name.begin(), name.end(), '.', '/');
  name.insert(name.rfind('/') + 1, prefix);
  return text({name, rank_suffix, extension});
}

inline bool is_parameter_file(const fs::path& path) {
  return path.filename().native().starts_with(prefix) && path.native().ends_with(extension);
}

inline bool holds_one_parameter(const SafetensorsHeader& header) {
  return header.tensors.size() == 1 && header.tensors.contains(tensor_key);
}

}  // namespace tutti::detail::nanotron
