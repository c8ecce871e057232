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

/// A hidden folder beside a file or folder, in which its successor is written. It goes with this object.
class Replacement {
 public:
  explicit Replacement(const fs::path& target) : target_{fs::absolute(target)} {
    const std::string stem = text({".", target_.filename().native(), ".saving-"});
    fs::create_directories(target_.parent_path());
    remove_abandoned(stem);
    workshop_ = target_.parent_path() / text({stem, random_u64()});
    fs::create_directory(workshop_);
    lock_ = lock(workshop_);
  }
  Replacement(const Replacement&) = delete;
  Replacement& operator=(const Replacement&) = delete;
  ~Replacement() { discard(workshop_); }

  /// Where to write the successor.
  [[nodiscard]] fs::path draft() const { return workshop_ / target_.filename(); }

  /// Where a folder waits between two renames, on a file system that cannot swap two folders in one step.
  static fs::path set_aside(const fs::path& target) {
    return target.parent_path() / text({".", target.filename().native(), ".previous"});
  }

  /// Puts the draft, whose files have been flushed, in the target's place.
  void commit() const {
    const fs::path draft = this->draft();
    const bool is_folder = fs::is_directory(draft);
    copy_permissions(target_, draft);
    if (is_folder) {
      flush_folder(draft);
      for (const auto& entry : fs::recursive_directory_iterator{draft}) {
        if (entry.is_directory()) flush_folder(entry.path());
      }
    }
    if (!is_folder || !fs::exists(fs::symlink_status(target_))) {
      fs::rename(draft, target_);
    } else if (::renameat2(AT_FDCWD, draft.c_str(), AT_FDCWD, target_.c_str(), RENAME_EXCHANGE) != 0) {
      if (errno != EINVAL && errno != ENOSYS && errno != EOPNOTSUPP) fail_to("replace", target_);
      discard(set_aside(target_));
      fs::rename(target_, set_aside(target_));
      fs::rename(draft, target_);
    }
    flush_folder(target_.parent_path());
    if (is_folder) discard(set_aside(target_));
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
  fs::path workshop_;
  Descriptor lock_;
};

}  // namespace tutti::detail
