#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/comm/footprint.hpp>
#include <tutti/core/config.hpp>

// An asynchronous launch is *unwaited* from its start until its Work has been waited for. Meanwhile its
// regions are *listed* in one table for the whole process, whatever its communicator and back end. A later
// call *conflicts* with it if they share an address that either writes, and then waits for it first. It waits
// and is not refused, since a launch may have finished unseen, and since only some ranks may have a conflict.
namespace tutti::detail {

/// Whether any region is listed. It is all that a call reads while nothing is unwaited.
[[gnu::visibility("default")]] inline constinit std::atomic<bool> any_listed_region{false};

/// A call that is about to use memory: on a stream, or on the host if it has none.
struct Waiter {
  std::string_view what;
  Site site;
  std::string_view stream_type{};
  const void* stream = nullptr;
  int device = 0;
  std::uint64_t capture = 0;  ///< as in StreamId
};

/// An asynchronous launch, as other calls see it. Its Work and each Conflict have a reference to it.
class UnwaitedLaunch {
 public:
  struct Release {
    void operator()(UnwaitedLaunch* launch) const { launch->release(); }
  };

  struct Conflict {
    std::unique_ptr<UnwaitedLaunch, Release> launch;
    bool reads_result;
  };

  UnwaitedLaunch(const UnwaitedLaunch&) = delete;
  UnwaitedLaunch& operator=(const UnwaitedLaunch&) = delete;

  [[nodiscard]] static bool any() { return any_listed_region.load(std::memory_order_relaxed); }

  /// An asynchronous call gives its `engine`, which runs its own asynchronous calls in order anyway.
  TUTTI_INLINE static std::vector<Conflict> conflicts_with(const Footprint& call,
                                                           const void* engine = nullptr);

  /// Orders the waiter after this launch. If it reads the result of a launch that has failed, this throws,
  /// unless the program has had that error already. Any thread may call it.
  virtual void precede(const Waiter& waiter, bool reads_result) = 0;

 protected:
  UnwaitedLaunch() = default;
  virtual ~UnwaitedLaunch() = default;

  /// Lists one call, which `engine` has started after all that it conflicts with.
  TUTTI_INLINE void list(const Footprint& call, const void* engine);
  TUTTI_INLINE void unlist() noexcept;

  void release() noexcept {
    if (references_.fetch_sub(1, std::memory_order_acq_rel) != 1) return;
    references_.store(1, std::memory_order_relaxed);  // that of its next owner
    on_last_release();
  }

  /// The graph capture that it is a part of, as in StreamId. It is set before `list`.
  std::uint64_t capture_ = 0;

 private:
  struct Table;

  struct Entry {
    Region region;
    const void* engine;
    UnwaitedLaunch* launch;
    std::size_t listing;  // its index in the launch's
  };
  /// By the number of bits in a region's size, then by its start. Regions may overlap, and the first part
  /// bounds how far before an address one that covers it can start.
  using Entries = std::multimap<std::pair<int, std::uintptr_t>, Entry>;

  /// An entry, which is in `entries` unless `spare` has it. Its node serves the next launch.
  struct Listing {
    Entries* entries = nullptr;
    Entries::iterator place{};
    Entries::node_type spare{};
  };

  virtual void on_last_release() noexcept = 0;

  std::atomic<int> references_{1};
  std::vector<Listing> listings_;  // guarded by the table's mutex, as is the next
  std::size_t used_listings_ = 0;
};

/// Blocks the host until no unwaited launch conflicts with `call`. CommState has the same for collectives.
inline void await_unwaited(const Footprint& call, std::string_view what, const Site& site) {
  if (!UnwaitedLaunch::any()) return;
  for (const auto& [launch, reads_result] : UnwaitedLaunch::conflicts_with(call))
    launch->precede({what, site}, reads_result);
}

}  // namespace tutti::detail

#if TUTTI_DEFINITIONS
#include <tutti/comm/unwaited_impl.hpp>
#endif
