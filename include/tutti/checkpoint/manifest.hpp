#pragma once

#include <algorithm>
#include <cstddef>
#include <set>
#include <string>
#include <string_view>
#include <utility>

#include <tutti/checkpoint/safetensors.hpp>

// nanotron's layout does not say which parameters a checkpoint has, so a save lists its files in a manifest,
// which nanotron ignores. Each line is a path within the model's folder, in quotes.
namespace tutti::detail {

class Manifest {
 public:
  static constexpr std::string_view file_name = "manifest.tutti";

  [[nodiscard]] static bool is_in(const fs::path& model) { return fs::exists(model / file_name); }
  [[nodiscard]] static std::string line_for(const std::string& relative) {
    return in_quotes(relative) + '\n';
  }

  /// It lists nothing if the folder has none.
  explicit Manifest(fs::path model) : model_{std::move(model)} {
    if (!is_in(model_)) return;
    const File file{model_ / file_name};
    if (file.size() > max_header_bytes)
      reject_file(file.path(), {"it has ", file.size(), " bytes, but the limit is ", max_header_bytes});
    const std::string content = file.read(0, file.size());
    for (std::string_view rest = content; !rest.empty();) {
      std::string_view line = take_until(rest, '\n');
      if (const std::string_view entry = take_until(line, '\r'); !entry.empty()) lines_.emplace(entry);
    }
  }

  [[nodiscard]] bool lists(const fs::path& path) const { return lines_.contains(quoted(path)); }

  /// Leaves out the files whose paths start so.
  void forget(std::string_view start) {
    std::erase_if(lines_, [&](const std::string& line) { return line.substr(1).starts_with(start); });
  }

  /// Why the folder is incomplete with these files; empty if it is whole.
  [[nodiscard]] std::string find_missing(const std::set<fs::path>& files) const {
    std::set<std::string> missing = lines_;
    for (const fs::path& path : files) missing.erase(quoted(path));
    if (missing.empty()) return {};
    return text({"it is incomplete: it lacks ", missing.size(), " of the ", lines_.size(), " files that its ",
                 file_name, " lists, such as ", missing.begin()->substr(0, 300)});
  }

 private:
  [[nodiscard]] std::string quoted(const fs::path& path) const {
    return in_quotes(path.lexically_relative(model_).native());
  }

  fs::path model_;
  std::set<std::string> lines_;
};

}  // namespace tutti::detail
