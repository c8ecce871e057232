#pragma once

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <iterator>
#include <map>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/checkpoint/folder.hpp>
#include <tutti/checkpoint/index.hpp>

// Hugging Face's folders. A *model* is stored in one or more *forms*: a single file, an index, or numbered
// files. Its name is what their names have in common, so "model.fp16", a *variant* of "model", may be
// model.fp16.safetensors, model.safetensors.index.fp16.json or model-00001-of-00002.fp16.safetensors.
namespace tutti::detail::hugging_face {

inline constexpr std::string_view extension = ".safetensors";
inline constexpr const char* default_model = "model";

struct Form {
  enum class Kind { single, index, numbered };

  Kind kind = Kind::single;
  std::vector<fs::path> files{};
  std::set<std::uint64_t> numbers{};  ///< of the numbered files that are there
  std::uint64_t total = 0;            ///< what their names say there are
};

using Models = std::map<std::string, std::vector<Form>>;

inline std::string lower_case(std::string name) {
  for (char& letter : name) {
    if ('A' <= letter && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return name;
}

/// Removes the last `part` of a name. False if it has none.
inline bool remove_part(std::string& name, std::string_view part) {
  const std::size_t at = name.rfind(part);
  if (at != std::string::npos) name.erase(at, part.size());
  return at != std::string::npos;
}

/// Removes "-00001-of-00002" from a name. False if it has no such part.
inline bool remove_numbers(std::string& name, std::uint64_t& number, std::uint64_t& total) {
  constexpr std::string_view of = "-of-";
  const std::size_t middle = name.rfind(of);
  if (middle == std::string::npos || middle == 0) return false;
  const std::size_t start = name.find_last_not_of("0123456789", middle - 1) + 1;
  const char* const first = name.data();
  const auto after = std::from_chars(first + middle + of.size(), first + name.size(), total);
  if (after.ec != std::errc{} || std::from_chars(first + start, first + middle, number).ec != std::errc{})
    return false;
  name.erase(start, static_cast<std::size_t>(after.ptr - first) - start);
  if (start != 0 && (name[start - 1] == '-' || name[start - 1] == '_')) name.erase(start - 1, 1);
  return true;
}

inline void add_file(Models& models, const fs::path& path) {
  std::string name = lower_case(path.filename());
  if (name.starts_with('.')) return;
  if (name.ends_with(".json")) {
    if (remove_part(name, ".json") && remove_part(name, ".index") && remove_part(name, extension))
      models[name].push_back({Form::Kind::index, {path}});
    return;
  }
  if (!name.ends_with(extension)) return;
  remove_part(name, extension);
  std::uint64_t number = 0;
  std::uint64_t total = 0;
  if (!remove_numbers(name, number, total)) return models[name].push_back({Form::Kind::single, {path}});
  remove_part(name, extension);
  std::vector<Form>& forms = models[name];
  auto form = std::find_if(forms.begin(), forms.end(), [&](const Form& other) {
    return other.kind == Form::Kind::numbered && other.total == total;
  });
  if (form == forms.end()) form = forms.insert(form, {.kind = Form::Kind::numbered, .total = total});
  form->files.push_back(path);
  form->numbers.insert(number);
}

inline bool is_index(const Form& form) { return form.kind == Form::Kind::index; }
inline bool has_index(const std::vector<Form>& forms) { return std::ranges::any_of(forms, is_index); }

/// An index stands for the numbered files of its model, and for those that it lists. One that is left from
/// an earlier upload, so that all its files are gone, yields to its model's other forms.
inline Models models_in(const fs::path& folder) {
  Models models;
  for (const fs::path& entry : entries_of(folder)) add_file(models, entry);
  std::set<std::string> listed;
  for (auto& [name, forms] : models) {
    const bool has_choice = !std::ranges::all_of(forms, is_index);
    std::erase_if(forms, [&](const Form& form) {
      WeightMap map;  // a broken index is reported if it is chosen
      if (is_index(form)) failure_of([&] { map = read_weight_map(File{form.files[0]}); });
      bool is_stale = has_choice && !map.empty();
      for (const auto& [tensor, file] : map) {
        is_stale = is_stale && !(stays_inside(file) && fs::exists(folder / file));
        listed.insert(file);
      }
      return is_stale;
    });
  }
  for (auto& [name, forms] : models) {
    const bool is_indexed = has_index(forms);
    std::erase_if(forms, [&](const Form& form) {
      return form.kind == Form::Kind::numbered && (is_indexed || listed.contains(form.files[0].filename()));
    });
  }
  std::erase_if(models, [](const auto& model) { return model.second.empty(); });
  return models;
}

/// The forms of the model that a folder stands for: the default one; else, of those with an index or else of
/// all, the one of which the others are variants.
inline std::vector<Form> main_model(const fs::path& folder, Models models) {
  if (models.contains(default_model)) return models.at(default_model);
  const std::string first = models.begin()->first;
  const auto is_variant_of = [](const std::string& name, const std::string& base) {
    return name.starts_with(base + '.');
  };
  std::erase_if(models, [&](const auto& model) { return is_variant_of(model.first, first); });
  const auto is_indexed = [](const auto& model) { return has_index(model.second); };
  if (std::ranges::any_of(models, is_indexed)) std::erase_if(models, std::not_fn(is_indexed));
  if (models.size() == 1) return models.begin()->second;
  const auto name_at = [&](int place) {
    return excerpt(std::next(models.begin(), place)->second[0].files[0].filename().native());
  };
  reject_file(folder, {"it has ", models.size(), " files that could be the model, such as ", name_at(0),
                       " and ", name_at(1), ", and no model.safetensors.index.json; give the path of one"});
}

/// Files are numbered from 1 to the total, and some models have a file 0 as well.
inline Catalog read_numbered(const Form& form) {
  for (std::uint64_t number = 1; number <= form.total; ++number) {
    if (form.numbers.contains(number)) continue;
    reject_file(form.files[0], {"the model is incomplete: its folder has no index, and file ", number, " of ",
                                form.total, " is missing; a file opens alone by its own path"});
  }
  Catalog catalog;
  for (const fs::path& path : form.files) {
    Catalog part = ParsedFile{File{path}}.catalog();
    for (auto& [name, tensor] : part) {
      const auto [earlier, is_new] = catalog.try_emplace(name, tensor);
      if (is_new || tensor.is_twin()) continue;
      if (!earlier->second.is_twin()) {
        reject_file(path,
                    {"it has tensor ", excerpt(name), ", as has ",
                     in_quotes(earlier->second.shards[0].file->path), ", and no index says which counts"});
      }
      earlier->second = std::move(tensor);
    }
  }
  return catalog;
}

/// A safetensors file or an index. JSON has no null bytes, and the length of a header ends in four.
inline Catalog read_file(const fs::path& path) {
  const File file{path};
  const bool has_length = file.size() >= length_field_bytes && file.read(4, 4) == std::string(4, '\0');
  return lower_case(path.extension()) == ".json" && !has_length ? read_index(file)
                                                                : ParsedFile{file}.catalog();
}

inline Catalog read(const Form& form) {
  return form.kind == Form::Kind::numbered ? read_numbered(form) : read_file(form.files[0]);
}

/// For the root of a model in the cache, the snapshot of its main branch or its only one; else empty.
inline fs::path snapshot_in(const fs::path& root) {
  const fs::path snapshots = root / "snapshots";
  if (!fs::is_directory(snapshots)) return {};
  if (fs::exists(root / "refs/main")) {
    const File file{root / "refs/main"};
    std::string commit = file.read(0, std::min<std::size_t>(file.size(), 255));
    commit.erase(commit.find_last_not_of(" \r\n") + 1);
    if (stays_inside(commit) && fs::is_directory(snapshots / commit)) return snapshots / commit;
    reject_file(file.path(), {"it names the snapshot ", excerpt(commit), ", which is missing"});
  }
  std::vector<fs::path> all = entries_of(snapshots);
  std::erase_if(all, [](const fs::path& entry) { return !fs::is_directory(entry); });
  if (all.size() == 1) return all[0];
  reject_file(root, {"it has ", all.size(), " snapshots and no refs/main; give the path of one"});
}

}  // namespace tutti::detail::hugging_face
