#pragma once

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <tutti/checkpoint/errors.hpp>
#include <tutti/core/hash.hpp>
#include <tutti/os/descriptor.hpp>

namespace tutti::detail {

/// An open regular file. It is read, not mapped, since a mapped file that shrinks raises SIGBUS.
class File {
 public:
  /// O_NONBLOCK, so that opening a named pipe does not wait.
  explicit File(fs::path path, int flags = O_RDONLY) : path_{std::move(path)} {
    descriptor_ = Descriptor{::open(path_.c_str(), flags | O_CLOEXEC | O_NONBLOCK, 0666)};
    if (!descriptor_ || ::fstat(descriptor_.get(), &status_) != 0) fail_to("open", path_);
    if (!S_ISREG(status_.st_mode)) reject_file(path_, {"it is not a regular file"});
  }

  [[nodiscard]] const fs::path& path() const { return path_; }
  [[nodiscard]] std::uint64_t size() const { return static_cast<std::uint64_t>(status_.st_size); }

  /// Differs once the file has been written or replaced.
  [[nodiscard]] std::uint64_t stamp() const {
    return mix(mix(mix(status_.st_ino, size()), static_cast<std::uint64_t>(status_.st_mtim.tv_sec)),
               static_cast<std::uint64_t>(status_.st_mtim.tv_nsec));
  }

  void read(std::uint64_t offset, void* to, std::size_t bytes) const {
    for (std::size_t done = 0; done < bytes;) {
      const ssize_t count = ::pread(descriptor_.get(), static_cast<char*>(to) + done, bytes - done,
                                    static_cast<off_t>(offset + done));
      if (count == 0) reject_file(path_, {"it has been truncated: it ends before byte ", offset + bytes});
      if (count < 0 && errno != EINTR) fail_to("read", path_);
      if (count > 0) done += static_cast<std::size_t>(count);
    }
  }

  [[nodiscard]] std::string read(std::uint64_t offset, std::size_t bytes) const {
    std::string content(bytes, '\0');
    read(offset, content.data(), bytes);
    return content;
  }

  void write(std::uint64_t offset, const void* from, std::size_t bytes) const {
    for (std::size_t done = 0; done < bytes;) {
      const ssize_t count = ::pwrite(descriptor_.get(), static_cast<const char*>(from) + done, bytes - done,
                                     static_cast<off_t>(offset + done));
      if (count == 0 || (count < 0 && errno != EINTR)) fail_to("write", path_, count == 0 ? ENOSPC : errno);
      if (count > 0) done += static_cast<std::size_t>(count);
    }
  }

  /// Some file systems report a full disk only here.
  void flush() const {
    if (::fsync(descriptor_.get()) != 0) fail_to("write", path_);
  }

 private:
  fs::path path_;
  Descriptor descriptor_;
  struct stat status_{};
};

}  // namespace tutti::detail
