#pragma once

#include <cerrno>
#include <chrono>
#include <cstdlib>
#include <string>

#include <fcntl.h>
#include <pwd.h>
#include <sys/stat.h>

#include <tutti/bootstrap/key.hpp>
#include <tutti/os/backoff.hpp>
#include <tutti/os/descriptor.hpp>

// A key file holds a random secret that only its user can read. The first rank that needs it makes it.
namespace tutti::detail {

inline constexpr const char* key_file_name = ".tutti-key";

/// Empty if the user has none.
[[gnu::cold]] inline std::string home_folder() {
  if (const char* home = std::getenv("HOME"); home != nullptr && home[0] != '\0') return home;
  passwd entry{};
  passwd* found = nullptr;
  char strings[4096];
  ::getpwuid_r(::geteuid(), &entry, strings, sizeof strings, &found);
  return found != nullptr ? found->pw_dir : "";
}

/// Why another user may know what a file in `folder` holds, or null.
[[gnu::cold]] inline const char* exposure_of(const Descriptor& file, const char* folder) {
  struct stat status{};
  struct stat of_folder{};
  if (::fstat(file.get(), &status) != 0 || ::stat(folder, &of_folder) != 0) return "cannot be examined";
  // Root may run with a user's home folder, as under sudo or in a container.
  if (status.st_uid != ::geteuid() && (::geteuid() != 0 || status.st_uid != of_folder.st_uid))
    return "belongs to another user";
  return (status.st_mode & (S_IRWXG | S_IRWXO)) != 0 ? "is open to other users" : nullptr;
}

/// Whether `path` now exists. A link makes the file appear whole, and lets one of several ranks win. Nothing
/// is made on a file system that has no private files.
[[gnu::cold]] inline bool make_key_file(const char* folder, const char* path) {
  const std::string draft = text({path, ".", random_u64()});
  const Descriptor file{::open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600)};
  if (!file) return false;
  const bool exists = exposure_of(file, folder) == nullptr &&
                      file.write(text({to_hex(random_bytes(Key::mac_bytes)), "\n"})) &&
                      ::fsync(file.get()) == 0 && (::link(draft.c_str(), path) == 0 || errno == EEXIST);
  ::unlink(draft.c_str());
  return exists;
}

/// The secret in the key file `path`, which lies in `folder`. Empty if it can be neither read nor made. A
/// file that another user could know is an ArgumentError.
[[gnu::cold]] inline std::string read_key_file(const char* folder, const char* path) {
  // Where anyone can write, as in /tmp, another user's link could lead to a file of ours that they can guess.
  struct stat of_folder{};
  const bool is_public = ::stat(folder, &of_folder) == 0 && (of_folder.st_mode & S_IWOTH) != 0;
  const int flags = O_RDONLY | O_NONBLOCK | O_CLOEXEC | (is_public ? O_NOFOLLOW : 0);
  const auto open = [&] { return Descriptor{::open(path, flags)}; };
  Descriptor file = open();
  if (!file && errno == ENOENT && make_key_file(folder, path)) {
    // A network file system may remember for a moment that the file was not there.
    const Deadline deadline{std::chrono::seconds{3}};
    for (Backoff backoff; !(file = open()) && errno == ENOENT && !deadline.passed();) backoff.pause();
  }
  if (!file) return {};

  char bytes[256];
  const ssize_t count = ::read(file.get(), bytes, sizeof bytes);
  std::string secret{bytes, count > 0 ? static_cast<std::size_t>(count) : 0};
  secret.resize(secret.find_last_not_of(" \t\r\n") + 1);
  const char* fault = exposure_of(file, folder);
  if (fault == nullptr && secret.size() < nonce_bytes) fault = "is too short to be a secret";
  if (fault != nullptr) {
    raise(ErrorKind::argument,
          {"the key file ", path, " ", fault,
           "; remove it, and a new one is made, or give all ranks the same TUTTI_TOKEN"});
  }
  return secret;
}

}  // namespace tutti::detail
