#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <new>
#include <utility>

#include <pthread.h>

#include <tutti/core/dtype.hpp>

// A forked child has copies of its parent's objects and shares their memory mappings and sockets, but has
// none of their threads. Using or destroying such an object there would hang, or speak for the parent.
namespace tutti::detail {

inline constexpr const char* in_forked_child =
    "this process is a forked child of the one that made the communicator, and only that one can use it";

/// How many forks lie between this process and the first one that asked. Shared libraries share it.
[[gnu::visibility("default")]] inline const std::uint32_t& fork_depth() {
  static std::uint32_t depth = 0;  // written only while the child has one thread
  [[maybe_unused]] static const int registered = ::pthread_atfork(nullptr, nullptr, [] { ++depth; });
  return depth;
}

/// The process that constructed this object.
class OwningProcess {
 public:
  /// False in a forked child. It makes no system call.
  [[nodiscard]] bool is_current() const { return *depth_ == own_depth_; }

 private:
  const std::uint32_t* depth_ = &fork_depth();
  std::uint32_t own_depth_ = *depth_;
};

/// Leaves an object undestroyed. It stays reachable, so that leak checkers do not fail the process.
[[gnu::cold]] inline void abandon(const void* object) noexcept {
  struct Node {
    const void* object;
    Node* next;
  };
  static constinit std::atomic<Node*> last{nullptr};
  if (auto* const node = new (std::nothrow) Node{object, nullptr}) node->next = last.exchange(node);
}

struct DeleteInOwningProcess {
  template <Object T>
  void operator()(T* object) const {
    process.is_current() ? delete object : abandon(object);
  }

  OwningProcess process{};
};

/// An owner that destroys nothing in a forked child.
template <Object T>
using ProcessOwned = std::unique_ptr<T, DeleteInOwningProcess>;

/// The same for a shared owner.
template <std::movable SharedOwner>
SharedOwner process_owned(SharedOwner owner) {
  if (!owner) return owner;
  const std::shared_ptr<SharedOwner> kept{new SharedOwner{std::move(owner)}, DeleteInOwningProcess{}};
  return {kept, kept->get()};
}

}  // namespace tutti::detail
