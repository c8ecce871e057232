#pragma once

#include <cerrno>
#include <cstdio>
#include <string>
#include <system_error>
#include <utility>

#include <sys/file.h>

#include <tutti/checkpoint/file.hpp>
#include <tutti/os/random.hpp>

namespace tutti::detail {

/// Replaces a file or folder in one rename. The new version is written in a hidden temporary folder beside
/// the target, which this object locks while it lives and removes afterwards.
class AtomicReplace {
 public:
  explicit AtomicReplace(const fs::path& target) : target_{fs::absolute(target)} {
    const std::string stem = text({".", target_.filename().native(), ".saving-"});
    fs::create_directories(target_.parent_path());
    remove_abandoned(stem);
    temp_folder_ = target_.parent_path() / text({stem, random_u64()});
    fs::create_directory(temp_folder_);
    lock_ = lock(temp_folder_);
  }
  AtomicReplace(const AtomicReplace&) = delete;
  AtomicReplace& operator=(const AtomicReplace&) = delete;
  ~AtomicReplace() { discard(temp_folder_); }

  /// Where to write the new version.
  [[nodiscard]] fs::path new_path() const { return temp_folder_ / target_.filename(); }

  /// Where the old folder is between two renames, on a file system that cannot swap two folders in one step.
  static fs::path backup_path(const fs::path& target) {
    return target.parent_path() / text({".", target.filename().native(), ".previous"});
  }

  /// Puts the new version, whose files have been flushed, in the target's place.
  void commit() const {
    const fs::path source = this->new_path();
    const bool is_folder = fs::is_directory(source);
    copy_permissions(target_, source);
    if (is_folder) {
      flush_folder(source);
      for (const auto& entry : fs::recursive_directory_iterator{source}) {
        if (entry.is_directory()) flush_folder(entry.path());
      }
    }
    if (!is_folder || !fs::exists(fs::symlink_status(target_))) {
      fs::rename(source, target_);
    } else if (::renameat2(AT_FDCWD, source.c_str(), AT_FDCWD, target_.c_str(), RENAME_EXCHANGE) != 0) {
      if (errno != EINVAL && errno != ENOSYS && errno != EOPNOTSUPP) fail_to("replace", target_);
      discard(backup_path(target_));
      fs::rename(target_, backup_path(target_));
      fs::rename(source, target_);
    }
    flush_folder(target_.parent_path());
    if (is_folder) discard(backup_path(target_));
  }

 private:
  static void discard(const fs::path& path) {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }

  /// Private weights stay private. A file system without permissions refuses, which does no harm.
  static void copy_permissions(const fs::path& from, const fs::path& to) {
    std::error_code error;
    const fs::file_status status = fs::status(from, error);
    // A folder that its owner cannot write could be neither moved nor removed.
    const fs::perms needed = fs::is_directory(status) ? fs::perms::owner_all : fs::perms::none;
    if (!error) fs::permissions(to, status.permissions() | needed, error);
  }

  static Descriptor open_folder(const fs::path& path) {
    return Descriptor{::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)};
  }

  static void flush_folder(const fs::path& path) {
    const Descriptor folder = open_folder(path);
    if (!folder || (::fsync(folder.get()) != 0 && errno != EINVAL)) fail_to("write", path);
  }

  /// Empty if another holds the lock, or if the file system has none.
  static Descriptor lock(const fs::path& path) {
    Descriptor folder = open_folder(path);
    return folder && ::flock(folder.get(), LOCK_EX | LOCK_NB) == 0 ? std::move(folder) : Descriptor{};
  }

  /// A lock ends with its process, so a folder that can be locked is that of a save that was killed.
  void remove_abandoned(const std::string& stem) const {
    for (const auto& entry : fs::directory_iterator{target_.parent_path()}) {
      if (entry.path().filename().native().starts_with(stem) && lock(entry.path())) discard(entry.path());
    }
  }

  fs::path target_;
  fs::path temp_folder_;
  Descriptor lock_;
};

}  // namespace tutti::detail
