#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include <tutti/checkpoint/safetensors.hpp>

// Hugging Face's index is a JSON object, whose "weight_map" names the file of each tensor.
namespace tutti::detail {

using WeightMap = std::map<std::string, std::string, std::less<>>;

/// Picks the map out of the JSON events. A tree of the whole index could take 75 times its size.
class IndexParser final : public JsonHandler {
 public:
  IndexParser(const fs::path& path, std::optional<WeightMap>& map) : path_{path}, map_{map} {}

  bool null() override { return non_string(); }
  bool boolean(bool /*value*/) override { return non_string(); }
  bool number_integer(std::int64_t /*value*/) override { return non_string(); }
  bool number_unsigned(std::uint64_t /*value*/) override { return non_string(); }
  bool number_float(double /*value*/, const std::string& /*digits*/) override { return non_string(); }
  bool binary(Json::binary_t& /*value*/) override { return non_string(); }

  bool string(std::string& value) override {
    WeightMap* map = open_map();
    if (map != nullptr && map->try_emplace(key_, value).first->second != value)
      reject_file(path_, {"it puts tensor ", excerpt(key_), " in two files"});
    return true;
  }

  bool key(std::string& name) override {
    if (depth_ == 1) is_map_ = name == "weight_map";
    if (depth_ == 1 && is_map_) map_.reset();
    key_ = std::move(name);
    return true;
  }

  bool start_object(std::size_t size) override {
    if (depth_ == 1 && is_map_) map_.emplace();
    return start_array(size);
  }
  bool start_array(std::size_t /*size*/) override {
    non_string();
    if (++depth_ > max_json_depth) reject_file(path_, {"it is nested more than ", max_json_depth, " deep"});
    return true;
  }
  bool end_object() override { return end_array(); }
  bool end_array() override { return --depth_ >= 0; }

  bool parse_error(std::size_t /*position*/, const std::string& /*token*/,
                   const Json::exception& error) override {
    reject_file(path_, {"it is not valid JSON in UTF-8: ", excerpt(error.what())});
  }

 private:
  /// Null unless the next value is one of the map's.
  [[nodiscard]] WeightMap* open_map() const { return depth_ == 2 && is_map_ && map_ ? &*map_ : nullptr; }

  bool non_string() const {
    if (open_map() != nullptr) reject_file(path_, {"the file of tensor ", excerpt(key_), " is not a string"});
    return true;
  }

  const fs::path& path_;
  std::optional<WeightMap>& map_;
  int depth_ = 0;
  bool is_map_ = false;
  std::string key_;
};

inline WeightMap read_weight_map(const File& file) {
  reject_common_wrong_files(file);
  if (file.size() > max_header_bytes)
    reject_file(file.path(),
                {"it has ", file.size(), " bytes, but the limit of an index is ", max_header_bytes});
  std::optional<WeightMap> map;
  IndexParser parser{file.path(), map};
  parse_json(file.path(), file.read(0, file.size()), parser);
  if (!map) reject_file(file.path(), {"it has no object \"weight_map\""});
  return *std::move(map);
}

/// Whether a path stays in its folder. Links are not resolved, since those of Hugging Face's cache lead out.
inline bool stays_inside(const std::string& name) {
  const fs::path path{name};
  return !name.empty() && name.find('\0') == std::string::npos && path.is_relative() &&
         std::find(path.begin(), path.end(), "..") == path.end();
}

inline Catalog read_index(const File& index) {
  const fs::path& path = index.path();
  std::map<std::string, std::vector<std::string>> names_by_file;
  for (const auto& [name, file_name] : read_weight_map(index)) {
    if (!stays_inside(file_name))
      reject_file(path,
                  {"it puts tensor ", excerpt(name), " in ", excerpt(file_name), ", outside its folder"});
    names_by_file[file_name].push_back(name);
  }
  Catalog catalog;
  Catalog twins;
  for (const auto& [file_name, names] : names_by_file) {
    const fs::path shard_path = path.parent_path() / file_name;
    if (!fs::exists(shard_path))
      reject_file(path, {"it lists the shard ", excerpt(file_name), ", which is missing"});
    Catalog shard = ParsedFile{File{shard_path}}.catalog();
    for (const std::string& name : names) {
      auto tensor = shard.extract(name);
      if (!tensor)
        reject_file(
            path, {"it puts tensor ", excerpt(name), " in ", excerpt(file_name), ", which does not have it"});
      catalog.insert(std::move(tensor));
    }
    std::erase_if(shard, [](const auto& unlisted) { return !unlisted.second.is_twin(); });
    twins.merge(shard);
  }
  catalog.merge(twins);
  return catalog;
}

}  // namespace tutti::detail
