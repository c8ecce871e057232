#pragma once

#include <cstddef>
#include <list>
#include <mutex>
#include <span>

#include <pthread.h>
#include <sys/mman.h>

namespace tutti::detail {

/// Makes a shared mapping read-only in children that are forked while this object lives. Unlike other memory
/// it is not copied on write, so a child's writes would reach the parent.
class ProtectOnFork {
 public:
  [[gnu::cold]] explicit ProtectOnFork(std::span<std::byte> mapping) {
    const std::lock_guard lock{registry().mutex};
    entry_ = registry().mappings.insert(registry().mappings.end(), mapping);
  }
  ProtectOnFork(const ProtectOnFork&) = delete;
  ProtectOnFork& operator=(const ProtectOnFork&) = delete;

  ~ProtectOnFork() {
    const std::lock_guard lock{registry().mutex};
    registry().mappings.erase(entry_);
  }

 private:
  struct Registry {
    std::mutex mutex;
    std::list<std::span<std::byte>> mappings;
  };

  /// One for all shared libraries. It is never destroyed, since static objects may own mappings.
  [[gnu::visibility("default")]] static Registry& registry() {
    static Registry& all = *new Registry;
    [[maybe_unused]] static const int registered =
        ::pthread_atfork([] { all.mutex.lock(); }, [] { all.mutex.unlock(); }, [] { protect_in_child(all); });
    return all;
  }

  static void protect_in_child(Registry& all) {
    for (const std::span<std::byte> mapping : all.mappings)
      ::mprotect(mapping.data(), mapping.size(), PROT_READ);
    all.mutex.unlock();
  }

  std::list<std::span<std::byte>>::iterator entry_;
};

}  // namespace tutti::detail
