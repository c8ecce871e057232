#pragma once

#include <cstddef>
#include <memory>
#include <string_view>
#include <utility>

#include <tutti/core/error.hpp>
#include <tutti/core/stream_id.hpp>

namespace tutti {
namespace detail {

/// An asynchronous launch, on any back end.
class AsyncLaunch {
 public:
  /// Orders the stream that it started from after it.
  virtual void order_origin(const Site& site) = 0;
  virtual void order_null_stream(const Site& site) = 0;
  virtual void synchronize(const Site& site) = 0;
  virtual bool done(const Site& site) = 0;
  /// The `stream_type_name` of the AsyncLaunchOn that this is.
  [[nodiscard]] virtual std::string_view stream_type() const = 0;
  /// Waits unless someone has, and hands the object back for the next launch.
  virtual void recycle() noexcept = 0;

  struct Recycle {
    void operator()(AsyncLaunch* launch) const { launch->recycle(); }
  };

  virtual ~AsyncLaunch() = default;
};

/// One on a back end with this stream type.
template <BackendStream Stream>
class AsyncLaunchOn : public AsyncLaunch {
 public:
  virtual void order(Stream stream, const Site& site) = 0;

  void order_null_stream(const Site& site) final { order(Stream{}, site); }
  [[nodiscard]] std::string_view stream_type() const final { return stream_type_name<Stream>; }
};

}  // namespace detail

/// An asynchronous call. Its buffers must outlive it. Its destructor waits and never throws: the
/// communicator's next call throws a failure.
class [[nodiscard]] Work {
 public:
  /// A Work that is done.
  Work() = default;
  explicit Work(std::unique_ptr<detail::AsyncLaunch, detail::AsyncLaunch::Recycle> launch)
      : launch_{std::move(launch)} {}

  /// Orders the stream that the call started from after it. On `Host` and `Mpi`, blocks the thread.
  void wait(Site site = Site::current()) const {
    if (launch_) launch_->order_origin(site);
  }

  /// Orders another stream after the call. Only a back end's `Stream` compiles, and in a program with
  /// several back ends, another one's is an ArgumentError.
  template <detail::BackendStream Stream>
  void wait(Stream stream, Site site = Site::current()) const {
    if (!launch_) return;
    if (constexpr std::string_view given = detail::stream_type_name<Stream>;
        given != launch_->stream_type()) {
      detail::refuse(
          "Work::wait", site,
          {"the stream is a ", given, ", but this call's back end takes a ", launch_->stream_type()});
    }
    static_cast<detail::AsyncLaunchOn<Stream>&>(*launch_).order(stream, site);
  }

  /// The same for CUDA's null stream.
  void wait(std::nullptr_t /*stream*/, Site site = Site::current()) const {
    if (launch_) launch_->order_null_stream(site);
  }

  /// Blocks the host until the call has finished.
  void synchronize(Site site = Site::current()) const {
    if (launch_) launch_->synchronize(site);
  }

  /// Whether the call has finished. It throws if the call has failed.
  [[nodiscard]] bool done(Site site = Site::current()) const { return !launch_ || launch_->done(site); }

 private:
  std::unique_ptr<detail::AsyncLaunch, detail::AsyncLaunch::Recycle> launch_;
};

}  // namespace tutti
