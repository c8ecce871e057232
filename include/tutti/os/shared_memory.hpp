#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <tutti/os/descriptor.hpp>

namespace tutti::detail {

/// How another process of this user finds shared memory until its creator calls `disable_attach`.
struct SharedMemoryLocator {
  std::int32_t process = 0;
  std::int32_t descriptor = -1;
  std::uint64_t inode = 0;
};

/// Zeroed memory that several processes map. It has no name and takes no room in /dev/shm, so it is gone
/// with the last of them, however they end.
class SharedMemory {
 public:
  SharedMemory() = default;

  static SharedMemory create(std::size_t bytes) {
    Descriptor file{::memfd_create("tutti", MFD_CLOEXEC)};
    struct stat status{};
    if (!file || ::fchmod(file.get(), 0600) != 0 || ::ftruncate(file.get(), static_cast<off_t>(bytes)) != 0 ||
        ::fstat(file.get(), &status) != 0) {
      raise_errno({"create ", bytes, " bytes of shared memory"});
    }
    SharedMemory memory{file, bytes};
    memory.locator_ = {::getpid(), file.get(), status.st_ino};
    memory.file_ = std::move(file);
    return memory;
  }

  /// Null if the creator has gone, or is not a process that this one can see.
  static SharedMemory attach(const SharedMemoryLocator& locator, std::size_t bytes) {
    const std::string path = text({"/proc/", locator.process, "/fd/", locator.descriptor});
    struct stat status{};
    // In another container the path may be some other process's file, which must not even be opened.
    if (::stat(path.c_str(), &status) != 0 || status.st_ino != locator.inode ||
        static_cast<std::size_t>(status.st_size) != bytes)
      return {};
    const Descriptor file{::open(path.c_str(), O_RDWR | O_CLOEXEC)};
    if (!file && errno == ENOENT) return {};
    if (!file) raise_errno({"open shared memory at ", path});
    return {file, bytes};
  }

  [[nodiscard]] std::byte* data() const { return mapping_.get(); }
  [[nodiscard]] const SharedMemoryLocator& locator() const { return locator_; }
  explicit operator bool() const { return mapping_ != nullptr; }

  /// Closes the descriptor that the locator names. Existing mappings stay.
  void disable_attach() { file_ = {}; }

 private:
  struct Unmap {
    std::size_t bytes;
    void operator()(std::byte* data) const { ::munmap(data, bytes); }
  };

  SharedMemory(const Descriptor& file, std::size_t bytes) {
    void* data = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
    if (data == MAP_FAILED) raise_errno({"map ", bytes, " bytes of shared memory"});
    mapping_ = {static_cast<std::byte*>(data), Unmap{bytes}};
  }

  std::unique_ptr<std::byte, Unmap> mapping_{nullptr, Unmap{0}};
  Descriptor file_;
  SharedMemoryLocator locator_;
};

}  // namespace tutti::detail
