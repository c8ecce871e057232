#pragma once

#include <mutex>
#include <set>

#include <fcntl.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <tutti/os/descriptor.hpp>

namespace tutti::detail {

/// Closes a descriptor in children that are forked while this object lives. Peers learn of a rank's death
/// when its connections end and its port refuses them, which a child that outlives it, such as a data loader,
/// would prevent.
class CloseOnFork {
 public:
  explicit CloseOnFork(int descriptor) : descriptor_{descriptor} {
    const std::lock_guard lock{registry().mutex};
    registry().descriptors.insert(descriptor);
  }
  CloseOnFork(const CloseOnFork&) = delete;
  CloseOnFork& operator=(const CloseOnFork&) = delete;

  ~CloseOnFork() {
    const std::lock_guard lock{registry().mutex};
    registry().descriptors.erase(descriptor_);
  }

 private:
  struct Registry {
    std::mutex mutex;
    std::set<int> descriptors;
  };

  /// One for all shared libraries. It is never destroyed, since static objects may own descriptors.
  [[gnu::visibility("default")]] static Registry& registry() {
    static Registry& all = *new Registry;
    [[maybe_unused]] static const int registered =
        ::pthread_atfork([] { all.mutex.lock(); }, [] { all.mutex.unlock(); }, [] { close_in_child(all); });
    return all;
  }

  /// A placeholder takes each number, since the child's copy of its owner may still close it. Closing comes
  /// first, since the process may have no other number free.
  static void close_in_child(Registry& all) {
    for (const int descriptor : all.descriptors) {
      ::close(descriptor);
      const int placeholder = ::eventfd(0, EFD_CLOEXEC);
      if (placeholder == descriptor) continue;
      ::dup3(placeholder, descriptor, O_CLOEXEC);
      ::close(placeholder);
    }
    all.mutex.unlock();
  }

  int descriptor_;
};

}  // namespace tutti::detail
