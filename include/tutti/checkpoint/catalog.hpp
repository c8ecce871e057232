#pragma once

#include <string>
#include <vector>

#include <tutti/checkpoint/atomic_replace.hpp>
#include <tutti/checkpoint/index.hpp>
#include <tutti/checkpoint/nanotron.hpp>

// Finds out what kind of checkpoint is at a path, and lists its tensors.
namespace tutti::detail {

inline Catalog read_single_file(const fs::path& path) {
  const ParsedFile file{File{path}};
  Catalog catalog;
  for (const auto& [name, tensor] : file.header.tensors) catalog.emplace(name, file.whole(tensor));
  return catalog;
}

inline Catalog read_file(const fs::path& path) {
  return path.extension() == ".json" ? read_index(path) : read_single_file(path);
}

inline Catalog read_folder(const fs::path& folder) {
  fs::path model = folder / nanotron::folder;
  if (!fs::exists(model)) model = AtomicReplace::backup_path(model);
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
      reject_file(folder, {"it has ", found.size(), " files that end in ", ending,
                           ", and no model.safetensors.index.json; give the path of one"});
    }
    if (!found.empty()) return read_file(found[0]);
  }
  reject_file(folder,
              {"it has no .safetensors file, no index of such files and no model folder of nanotron's"});
}

inline Catalog read_catalog(const fs::path& path) {
  return fs::is_directory(path) ? read_folder(path) : read_file(path);
}

}  // namespace tutti::detail
