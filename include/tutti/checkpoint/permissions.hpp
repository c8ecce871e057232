#pragma once

#include <bit>
#include <climits>
#include <cstddef>
#include <string>

#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include <tutti/checkpoint/folder.hpp>

// A new version of a checkpoint is open to those to whom the old one was, and to nobody else.
namespace tutti::detail {

inline void copy_acls(const fs::path& from, const fs::path& to, bool has_same_group) {
  for (const char* name : {"system.posix_acl_access", "system.posix_acl_default"}) {
    const ssize_t size = has_same_group ? ::getxattr(from.c_str(), name, nullptr, 0) : 0;
    std::string acl(size > 0 ? static_cast<std::size_t>(size) : 0, '\0');
    if (size <= 0 || ::getxattr(from.c_str(), name, acl.data(), acl.size()) != size ||
        ::setxattr(to.c_str(), name, acl.data(), acl.size(), 0) != 0)
      ::removexattr(to.c_str(), name);
  }
}

/// Copies the mode, group and ACLs, and the owner if this process may. False if `from` does not exist.
/// A file system without permissions refuses, which does no harm.
inline bool copy_permissions(const fs::path& from, const fs::path& to) {
  struct stat old{};
  if (::stat(from.c_str(), &old) != 0) return false;
  struct stat made{};
  const bool has_same_group = ::chown(to.c_str(), old.st_uid, old.st_gid) == 0 ||
                              ::chown(to.c_str(), static_cast<uid_t>(-1), old.st_gid) == 0 ||
                              (::stat(to.c_str(), &made) == 0 && made.st_gid == old.st_gid);
  mode_t mode = old.st_mode & ALLPERMS;
  // Another group gets no more than everybody had.
  if (!has_same_group) mode &= ~mode_t{S_IRWXG} | (mode & S_IRWXO) << 3;
  // A folder that its owner cannot write could be neither moved nor removed.
  if (S_ISDIR(old.st_mode)) mode |= S_IRWXU;
  copy_acls(from, to, has_same_group);
  ::chmod(to.c_str(), mode);
  return true;
}

/// Of the files, or of the folders, that it is shown, the one that grants others the least.
struct MostPrivate {
  fs::path path{};
  int granted = INT_MAX;

  void consider(const fs::path& other, fs::perms permissions) {
    const int bits = std::popcount(static_cast<unsigned>(permissions) & (S_IRWXG | S_IRWXO));
    if (bits < granted) *this = {other, bits};
  }
};

/// The same for a folder and all in it. What has no counterpart under `from`, as after a change of the mesh,
/// takes after the most private file or folder there.
inline void copy_permissions_of_tree(const fs::path& from, const fs::path& to) {
  if (!copy_permissions(from, to)) return;
  MostPrivate file;
  MostPrivate folder;
  folder.consider(from, fs::status(from).permissions());
  for_each_under(from, [&](const fs::path& entry) {
    const fs::file_status status = fs::status(entry);
    if (fs::exists(status)) (fs::is_directory(status) ? folder : file).consider(entry, status.permissions());
  });
  for_each_under(to, [&](const fs::path& entry) {
    if (!copy_permissions(from / entry.lexically_relative(to), entry))
      copy_permissions((fs::is_directory(entry) ? folder : file).path, entry);
  });
}

}  // namespace tutti::detail
