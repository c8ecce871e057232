#pragma once

#include <algorithm>
#include <cstddef>
#include <cstring>
#include <memory>
#include <span>
#include <utility>

#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <tutti/os/descriptor.hpp>

namespace tutti::detail {

inline std::size_t page_size() {
  static const auto bytes = static_cast<std::size_t>(::sysconf(_SC_PAGESIZE));
  return bytes;
}

inline std::size_t round_up_to_page(std::size_t bytes) {
  return (bytes + page_size() - 1) & ~(page_size() - 1);
}

/// Replaces the shared pages of `range`, which starts a page, with private copies at the same addresses.
[[gnu::cold, gnu::noinline]] inline void make_private(std::span<std::byte> range) noexcept {
  std::byte saved[std::size_t{64} << 10];  // a multiple of any page size
  for (std::size_t offset = 0; offset < range.size(); offset += sizeof saved) {
    std::byte* const pages = range.data() + offset;
    const std::size_t bytes = std::min(sizeof saved, range.size() - offset);
    std::memcpy(saved, pages, bytes);
    constexpr int flags = MAP_FIXED | MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    if (::mmap(pages, bytes, PROT_READ | PROT_WRITE, flags, -1, 0) != MAP_FAILED)
      std::memcpy(pages, saved, bytes);
  }
}

/// Zeroed memory that several processes map. It has no name and takes no room in /dev/shm, so it is gone
/// with the last of them, however they end. The others get its file from the creator; see
/// descriptor_passing.hpp.
class SharedMemory {
 public:
  SharedMemory() = default;

  /// Maps another process's `file()`.
  [[gnu::cold]] SharedMemory(const Descriptor& file, std::size_t bytes) {
    void* data = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
    if (data == MAP_FAILED) raise_errno({"map ", bytes, " bytes of shared memory"});
    mapping_ = {static_cast<std::byte*>(data), Unmap{bytes}};
  }

  [[gnu::cold]] static SharedMemory create(std::size_t bytes) {
    // Past this limit, ftruncate would end the process with SIGXFSZ.
    if (rlimit limit{}; ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur) {
      raise(ErrorKind::backend, {"cannot create ", bytes, " bytes of shared memory: `ulimit -f` allows ",
                                 limit.rlim_cur, " bytes for a file"});
    }
    Descriptor file{::memfd_create("tutti", MFD_CLOEXEC)};
    if (!file || ::fchmod(file.get(), 0600) != 0 || ::ftruncate(file.get(), static_cast<off_t>(bytes)) != 0)
      raise_errno({"create ", bytes, " bytes of shared memory"});
    SharedMemory memory{file, bytes};
    memory.file_ = std::move(file);
    return memory;
  }

  [[nodiscard]] std::byte* data() const { return mapping_.get(); }
  explicit operator bool() const { return mapping_ != nullptr; }

  /// Only the creator has it, until `close_file`.
  [[nodiscard]] const Descriptor& file() const { return file_; }
  void close_file() { file_ = {}; }

 private:
  struct Unmap {
    std::size_t bytes;
    void operator()(std::byte* data) const { ::munmap(data, bytes); }
  };

  std::unique_ptr<std::byte, Unmap> mapping_{nullptr, Unmap{0}};
  Descriptor file_;
};

}  // namespace tutti::detail
