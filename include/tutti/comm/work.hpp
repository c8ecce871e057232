#pragma once

#include <concepts>
#include <cstddef>
#include <memory>
#include <type_traits>
#include <utility>

#include <tutti/core/error.hpp>

namespace tutti {
namespace detail {

/// Any back end's stream: a handle, or an empty tag.
template <class Stream>
concept AnyStream = std::is_pointer_v<Stream> || std::is_null_pointer_v<Stream> ||
                    (std::is_empty_v<Stream> && !std::same_as<Stream, Site>);

/// A launch under way, on whichever back end.
class Pending {
 public:
  /// Null is the stream that it started from.
  virtual void order(void* const* stream, const Site& site) = 0;
  virtual void synchronize(const Site& site) = 0;
  virtual bool done(const Site& site) = 0;
  /// Waits unless someone has, and hands the object back for the next launch.
  virtual void retire() noexcept = 0;

  struct Retire {
    void operator()(Pending* pending) const { pending->retire(); }
  };

  virtual ~Pending() = default;
};

}  // namespace detail

/// An asynchronous call. Its buffers must outlive it. Its destructor waits and never throws: the
/// communicator's next call throws a failure.
class [[nodiscard]] Work {
 public:
  /// A Work that is done.
  Work() = default;
  explicit Work(std::unique_ptr<detail::Pending, detail::Pending::Retire> pending)
      : pending_{std::move(pending)} {}

  /// Orders the stream that the call started from after it. On `Host` and `Mpi`, blocks the thread.
  void wait(Site site = Site::current()) const {
    if (pending_) pending_->order(nullptr, site);
  }

  /// Orders another stream after the call.
  template <detail::AnyStream Stream>
  void wait([[maybe_unused]] Stream stream, Site site = Site::current()) const {
    void* handle = nullptr;
    if constexpr (std::is_pointer_v<Stream>) handle = stream;
    if (pending_) pending_->order(&handle, site);
  }

  /// Blocks the host until the call has finished.
  void synchronize(Site site = Site::current()) const {
    if (pending_) pending_->synchronize(site);
  }

  /// Whether the call has finished. It throws if the call has failed.
  [[nodiscard]] bool done(Site site = Site::current()) const { return !pending_ || pending_->done(site); }

 private:
  std::unique_ptr<detail::Pending, detail::Pending::Retire> pending_;
};

}  // namespace tutti
