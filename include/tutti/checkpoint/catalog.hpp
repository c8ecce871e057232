#pragma once

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <string>
#include <string_view>
#include <vector>

#include <tutti/checkpoint/index.hpp>
#include <tutti/checkpoint/nanotron.hpp>
#include <tutti/checkpoint/replacement.hpp>

// Finds out what kind of checkpoint is at a path, and lists its tensors.
namespace tutti::detail {

inline Catalog read_single_file(const fs::path& path) {
  const OpenedFile file{File{path}};
  Catalog catalog;
  for (const auto& [name, tensor] : file.header.tensors) catalog.emplace(name, file.whole(tensor));
  return catalog;
}

inline Catalog read_file(const fs::path& path) {
  return path.extension() == ".json" ? read_index(path) : read_single_file(path);
}

inline Catalog read_folder(const fs::path& folder) {
  fs::path model = folder / nanotron::folder;
  if (!fs::exists(model)) model = Replacement::set_aside(model);
  if (const auto files = nanotron::files_in(model); !files.empty()) return nanotron::read(model, files);

  for (const char* name : {"model.safetensors", "model.safetensors.index.json"}) {
    if (fs::exists(fs::symlink_status(folder / name))) return read_file(folder / name);
  }
  if (fs::canonical(folder).filename() == nanotron::folder) {
    if (const auto files = nanotron::files_in(folder); !files.empty()) return nanotron::read(folder, files);
  }
  for (const char* ending : {".safetensors.index.json", ".safetensors"}) {
    std::vector<fs::path> found;
    for (const auto& entry : fs::directory_iterator{folder}) {
      const std::string name = entry.path().filename();
      if (name.ends_with(ending) && !name.starts_with('.')) found.push_back(entry.path());
    }
    if (found.size() > 1) {
      reject(folder, {"it has ", found.size(), " files that end in ", ending,
                      ", and no model.safetensors.index.json; give the path of one"});
    }
    if (!found.empty()) return read_file(found[0]);
  }
  reject(folder, {"it has no .safetensors file, no index of such files and no model folder of nanotron's"});
}

inline Catalog read_catalog(const fs::path& path) {
  return fs::is_directory(path) ? read_folder(path) : read_file(path);
}

inline std::size_t edit_distance(std::string_view left, std::string_view right) {
  std::vector<std::size_t> row(right.size() + 1);
  std::iota(row.begin(), row.end(), std::size_t{0});
  for (const char letter : left) {
    std::size_t diagonal = row[0]++;
    for (std::size_t at = 1; at < row.size(); ++at) {
      const std::size_t best = std::min({row[at] + 1, row[at - 1] + 1, diagonal + (letter != right[at - 1])});
      diagonal = std::exchange(row[at], best);
    }
  }
  return row.back();
}

/// The likeliest meaning of a name that is not there. A prefix like "transformer." counts as one edit.
inline std::string nearest_name(const Catalog& catalog, std::string_view wanted) {
  constexpr std::size_t compared = 200;
  const auto extends = [](std::string_view longer, std::string_view shorter) {
    return longer.ends_with(shorter) && longer.substr(0, longer.size() - shorter.size()).ends_with('.');
  };
  std::string_view nearest;
  std::size_t least = SIZE_MAX;
  for (const auto& [name, tensor] : catalog) {
    const std::size_t distance =
        extends(name, wanted) || extends(wanted, name)
            ? 1
            : edit_distance(wanted.substr(0, compared), std::string_view{name}.substr(0, compared));
    if (distance < least) nearest = name;
    least = std::min(least, distance);
  }
  return std::string{nearest};
}

}  // namespace tutti::detail
