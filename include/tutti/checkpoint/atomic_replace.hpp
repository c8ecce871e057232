#pragma once

#include <cerrno>
#include <concepts>
#include <cstddef>
#include <cstdio>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include <sys/file.h>

#include <tutti/checkpoint/file.hpp>
#include <tutti/checkpoint/permissions.hpp>
#include <tutti/core/hash.hpp>
#include <tutti/os/random.hpp>

// Replacing a file or folder, the *target*, while other jobs do the same and any of them may be killed.
//
// The new version, the *draft*, is written in a private *temporary folder* beside the target, and renamed to
// the target. A save locks its temporary folder, and begins by removing those that it can lock. The lock only
// spares live saves, and may be local to a machine. What keeps the target whole is that a draft is renamed
// before any of it is removed, and is never made twice: of that rename and its owner's, only one can succeed.
//
// Where a file system cannot swap two folders, the old one is first renamed to a *backup*. A save removes
// only the backups that were there before its own draft became the target, so the latest version stays.
namespace tutti::detail {

/// How the names of a target's temporary folders or backups start. A number follows.
inline std::string hidden_stem(const fs::path& target, std::string_view role) {
  constexpr std::size_t longest = 200;  // leaves room for the rest in a name of 255 bytes
  const std::string name = target.filename();
  return text({".", name.size() <= longest ? name : text({digest_of(name)}), ".", role});
}

inline fs::path new_hidden_path(const fs::path& target, std::string_view role) {
  return target.parent_path() / text({hidden_stem(target, role), "-", random_u64()});
}

inline std::vector<fs::path> hidden_paths(const fs::path& target, std::string_view role) {
  const std::string stem = hidden_stem(target, role);
  std::vector<fs::path> paths = entries_of(target.parent_path());
  std::erase_if(paths, [&](const fs::path& path) {
    const std::string name = path.filename();
    return !name.starts_with(stem) || name.find_first_not_of("-0123456789", stem.size()) != std::string::npos;
  });
  return paths;
}

inline constexpr std::string_view temporary_role = "saving";
inline constexpr std::string_view backup_role = "previous";

/// The target, or its latest backup if a save was killed between its two renames.
inline fs::path latest_version(const fs::path& target) {
  if (fs::exists(target)) return target;
  fs::path latest = target;
  fs::file_time_type latest_time = fs::file_time_type::min();
  for (const fs::path& backup : hidden_paths(target, backup_role)) {
    std::error_code gone;
    const fs::file_time_type time = fs::last_write_time(backup, gone);
    if (time <= latest_time) continue;
    latest = backup;
    latest_time = time;
  }
  return latest;
}

/// Runs `action`, and gives the cause if it fails for want of the draft.
template <std::invocable Action>
void use_draft(const fs::path& draft, Action&& action) {
  Failure failure = failure_of(action);
  if (failure.message.empty()) return;
  if (!fs::exists(draft)) {
    reject_file(draft, {"this draft is not there: either it is not on a file system that rank 0 shares, or ",
                        "a job on another machine has begun a later save to the same path"});
  }
  throw std::move(failure);
}

/// One replacement. It owns the temporary folder.
class AtomicReplace {
 public:
  /// Makes an empty draft of this type.
  AtomicReplace(const fs::path& target, fs::file_type type)
      : target_{fs::absolute(target)}, is_folder_{type == fs::file_type::directory} {
    fs::create_directories(target_.parent_path());
    for (const fs::path& folder : hidden_paths(target_, temporary_role)) remove_if_abandoned(folder);
    for (int attempt = 1; !make_temporary_folder(); ++attempt) expect_few(attempt);
    use_draft(temporary_.path, [&] { make_draft(); });
  }

  [[nodiscard]] fs::path draft() const { return temporary_.path / target_.filename(); }

  /// Puts the draft, whose files have been flushed, in the target's place.
  void commit() const {
    std::vector<fs::path> backups;
    use_draft(draft(), [&] {
      if (is_folder_) {
        backups = commit_folder();
      } else {
        copy_permissions(target_, draft());
        fs::rename(draft(), target_);
      }
    });
    flush_folder(target_.parent_path());
    for (const fs::path& backup : backups) std::rename(backup.c_str(), in_temporary(backup).c_str());
  }

 private:
  struct TemporaryFolder {
    TemporaryFolder() = default;
    TemporaryFolder(const TemporaryFolder&) = delete;
    TemporaryFolder& operator=(const TemporaryFolder&) = delete;
    ~TemporaryFolder() { discard(path); }

    fs::path path;
    Descriptor lock;
  };

  static void discard(const fs::path& path) {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }

  static Descriptor open_folder(const fs::path& path, int flags = 0) {
    return Descriptor{::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC | flags)};
  }

  static void flush_folder(const fs::path& path) {
    const Descriptor folder = open_folder(path);
    if (!folder || (::fsync(folder.get()) != 0 && errno != EINVAL)) fail_to("write", path);
  }

  static bool try_lock(const Descriptor& folder) { return ::flock(folder.get(), LOCK_EX | LOCK_NB) == 0; }

  [[nodiscard]] fs::path in_temporary(const fs::path& path) const {
    return temporary_.path / path.filename();
  }

  void expect_few(int attempts) const {
    if (attempts == 20) reject_file(target_, {"other saves to it got in the way ", attempts, " times"});
  }

  void remove_if_abandoned(const fs::path& folder) const {
    const Descriptor lock = open_folder(folder, O_NOFOLLOW);
    if (!lock || !try_lock(lock)) return;
    const fs::path its_draft = folder / target_.filename();
    std::rename(its_draft.c_str(), (folder / text({random_u64()})).c_str());
    for (const fs::path& entry : entries_of(folder)) {
      if (entry != its_draft) discard(entry);
    }
    ::rmdir(folder.c_str());
  }

  /// False if another save took it for abandoned before it was locked.
  bool make_temporary_folder() {
    const fs::path path = new_hidden_path(target_, temporary_role);
    if (::mkdir(path.c_str(), S_IRWXU) != 0) fail_to("make", path);
    temporary_.path = path;
    temporary_.lock = open_folder(path);
    const bool is_taken = !try_lock(temporary_.lock) && errno == EWOULDBLOCK;
    return !is_taken && fs::exists(path);
  }

  void make_draft() const {
    if (is_folder_) {
      fs::create_directory(draft());
      copy_permissions(latest_version(target_), draft());  // new files inherit a group and ACLs from it
    } else {
      const File file{draft(), O_WRONLY | O_CREAT | O_EXCL};
      if (fs::exists(target_)) ::chmod(draft().c_str(), S_IRUSR | S_IWUSR);
    }
  }

  /// Returns the backups that the draft has outdated.
  [[nodiscard]] std::vector<fs::path> commit_folder() const {
    const fs::path source = draft();
    copy_permissions_of_tree(latest_version(target_), source);
    flush_folder(source);
    for_each_under(source, [](const fs::path& entry) {
      if (fs::is_directory(entry)) flush_folder(entry);
    });
    fs::path own_backup;
    for (int attempt = 1;; expect_few(attempt++)) {
      std::vector<fs::path> backups = hidden_paths(target_, backup_role);
      if (::renameat2(AT_FDCWD, source.c_str(), AT_FDCWD, target_.c_str(), RENAME_EXCHANGE) == 0)
        return backups;
      const bool can_swap = errno != EINVAL && errno != ENOSYS && errno != EOPNOTSUPP;
      if (can_swap && errno != ENOENT) fail_to("replace", target_);
      if (std::rename(source.c_str(), target_.c_str()) == 0) return backups;
      if (const int code = errno; code != ENOTEMPTY && code != EEXIST && code != ENOTDIR) {
        if (!own_backup.empty()) std::rename(own_backup.c_str(), target_.c_str());
        fail_to("replace", target_, code);
      }
      if (can_swap) continue;  // another save has just made the target
      own_backup = new_hidden_path(target_, backup_role);
      if (std::rename(target_.c_str(), own_backup.c_str()) != 0 && errno != ENOENT)
        fail_to("replace", target_);
    }
  }

  fs::path target_;
  bool is_folder_;
  TemporaryFolder temporary_;
};

}  // namespace tutti::detail
