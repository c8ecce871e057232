#pragma once

#include <atomic>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string_view>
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

/// An asynchronous launch, as other calls see it. Its Work has a reference to it, as has a call that waits.
class UnwaitedLaunch {
 public:
  class Conflicts;

  UnwaitedLaunch(const UnwaitedLaunch&) = delete;
  UnwaitedLaunch& operator=(const UnwaitedLaunch&) = delete;

  [[nodiscard]] static bool any() { return any_listed_region.load(std::memory_order_relaxed); }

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
  /// Regions may overlap, and `bits` bounds how far before an address one that covers it can start.
  struct Key {
    int bits = 0;  // in the region's size
    std::uintptr_t first = 0;
    std::uint64_t serial = 0;  // from 1, in the order of listing

    auto operator<=>(const Key&) const = default;
  };
  using Entries = std::map<Key, Entry>;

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

/// The launches that one call conflicts with. It finds them one at a time, so that it allocates nothing and
/// holds no lock while the call waits.
class UnwaitedLaunch::Conflicts {
 public:
  /// An asynchronous call gives its `engine`, which runs its own asynchronous calls in order anyway.
  explicit Conflicts(const Footprint& call, const void* engine = nullptr) : call_{call}, engine_{engine} {}
  Conflicts(const Conflicts&) = delete;
  Conflicts& operator=(const Conflicts&) = delete;
  ~Conflicts() {
    if (launch_ != nullptr) launch_->release();
  }

  /// Goes to the first or the next; false if there is none. Those whose result the call reads come first.
  bool advance() {
    const auto search = searcher.load(std::memory_order_acquire);
    return search != nullptr && search(*this);
  }

  /// Orders the waiter after the one that it is at.
  void order(const Waiter& waiter) const { launch_->precede(waiter, search_ == 0); }

 private:
  friend UnwaitedLaunch;

  TUTTI_INLINE bool search_table();

  /// `list` sets it, so that a program with no asynchronous call does not compile the table.
  [[gnu::visibility("default")]] static constinit inline std::atomic<bool (*)(Conflicts&)> searcher{nullptr};

  Footprint call_;
  const void* engine_;
  std::size_t search_ = 0;  // which of the call's regions it is comparing with which of the table's
  Key seen_;
  UnwaitedLaunch* launch_ = nullptr;
};

/// Blocks the host until no unwaited launch conflicts with `call`. CommState has the same for collectives.
inline void await_unwaited(const Footprint& call, std::string_view what, const Site& site) {
  if (!UnwaitedLaunch::any()) return;
  for (UnwaitedLaunch::Conflicts conflicts{call}; conflicts.advance();) conflicts.order({what, site});
}

}  // namespace tutti::detail

#if TUTTI_DEFINITIONS
#include <tutti/comm/unwaited_impl.hpp>
#endif
