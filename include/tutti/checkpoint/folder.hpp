#pragma once

#include <algorithm>
#include <functional>
#include <system_error>
#include <vector>

#include <tutti/checkpoint/errors.hpp>

// Listing folders that another job may be replacing at the same time.
namespace tutti::detail {

/// A folder's entries in order; none if it does not exist.
inline std::vector<fs::path> entries_of(const fs::path& folder) {
  std::vector<fs::path> entries;
  std::error_code error;
  for (fs::directory_iterator entry{folder, error}; !error && entry != fs::directory_iterator{};
       entry.increment(error))
    entries.push_back(entry->path());
  if (error && error != std::errc::no_such_file_or_directory) fail_to("list", folder, error.value());
  std::sort(entries.begin(), entries.end());
  return entries;
}

/// Visits all that is under a folder, at any depth, without following links.
inline void for_each_under(const fs::path& folder, const std::function<void(const fs::path&)>& visit) {
  for (const fs::path& entry : entries_of(folder)) {
    visit(entry);
    if (fs::is_directory(fs::symlink_status(entry))) for_each_under(entry, visit);
  }
}

}  // namespace tutti::detail
