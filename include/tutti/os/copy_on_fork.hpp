#pragma once

#include <cstddef>
#include <cstring>
#include <list>
#include <mutex>
#include <span>
#include <utility>

#include <pthread.h>
#include <sys/mman.h>

#include <tutti/os/shared_memory.hpp>

namespace tutti::detail {

/// Gives each child that is forked while this object lives a private copy of some shared pages, so that they
/// behave there as other memory does. The parent makes the copy just before the fork, since it may write the
/// pages again before the child runs.
class CopyOnFork {
 public:
  [[gnu::cold]] explicit CopyOnFork(std::span<std::byte> pages) {
    const std::lock_guard lock{registry().mutex};
    entry_ = registry().entries.insert(registry().entries.end(), Entry{pages});
  }
  CopyOnFork(const CopyOnFork&) = delete;
  CopyOnFork& operator=(const CopyOnFork&) = delete;

  ~CopyOnFork() {
    const std::lock_guard lock{registry().mutex};
    registry().entries.erase(entry_);
  }

 private:
  struct Entry {
    std::span<std::byte> pages;  ///< empty in a child
    void* copy = nullptr;        ///< during a fork, unless there was no room
  };

  struct Registry {
    std::mutex mutex;
    std::list<Entry> entries;
  };

  /// One for all shared libraries. It is never destroyed, since static objects may own mappings.
  [[gnu::visibility("default")]] static Registry& registry() {
    static Registry& all = *new Registry;
    [[maybe_unused]] static const int registered =
        ::pthread_atfork([] { make_copies(all); }, [] { drop_copies(all); }, [] { adopt_copies(all); });
    return all;
  }

  [[gnu::cold]] static void make_copies(Registry& all) {
    all.mutex.lock();
    for (auto& [pages, copy] : all.entries) {
      void* const mapped =
          ::mmap(nullptr, pages.size(), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      copy = mapped == MAP_FAILED ? nullptr : std::memcpy(mapped, pages.data(), pages.size());
    }
  }

  [[gnu::cold]] static void drop_copies(Registry& all) {
    for (const auto& [pages, copy] : all.entries) {
      if (copy != nullptr) ::munmap(copy, pages.size());
    }
    all.mutex.unlock();
  }

  [[gnu::cold]] static void adopt_copies(Registry& all) {
    for (Entry& entry : all.entries) {
      const auto [pages, copy] = std::exchange(entry, Entry{});
      if (copy == nullptr || ::mremap(copy, pages.size(), pages.size(), MREMAP_MAYMOVE | MREMAP_FIXED,
                                      pages.data()) == MAP_FAILED)
        make_private(pages);
    }
    all.mutex.unlock();
  }

  std::list<Entry>::iterator entry_;
};

}  // namespace tutti::detail
