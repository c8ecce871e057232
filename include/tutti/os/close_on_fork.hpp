#pragma once

#include <mutex>
#include <utility>

#include <fcntl.h>
#include <pthread.h>
#include <sys/eventfd.h>

#include <tutti/os/descriptor.hpp>

namespace tutti::detail {

/// Keeps a descriptor from forked children while this object lives. Peers learn of a rank's death when its
/// port refuses them, which a child that outlives it, such as a data loader, would prevent.
class CloseOnFork {
 public:
  explicit CloseOnFork(int descriptor) : descriptor_{descriptor} {
    const std::lock_guard lock{all().mutex};
    next_ = std::exchange(all().first, this);
  }
  CloseOnFork(const CloseOnFork&) = delete;
  CloseOnFork& operator=(const CloseOnFork&) = delete;

  ~CloseOnFork() {
    const std::lock_guard lock{all().mutex};
    CloseOnFork** link = &all().first;
    while (*link != this) link = &(*link)->next_;
    *link = next_;
  }

 private:
  struct List {
    std::mutex mutex;
    CloseOnFork* first = nullptr;
  };

  [[gnu::visibility("default")]] static List& all() {
    static constinit List list;
    [[maybe_unused]] static const int registered = ::pthread_atfork(
        [] { list.mutex.lock(); }, [] { list.mutex.unlock(); }, [] { replace_in_child(list); });
    return list;
  }

  /// The number stays taken, since the child has a copy of its owner.
  static void replace_in_child(List& list) {
    for (const CloseOnFork* entry = list.first; entry != nullptr; entry = entry->next_) {
      const Descriptor stand_in{::eventfd(0, EFD_CLOEXEC)};
      ::dup3(stand_in.get(), entry->descriptor_, O_CLOEXEC);
    }
    list.mutex.unlock();
  }

  int descriptor_;
  CloseOnFork* next_;
};

}  // namespace tutti::detail
