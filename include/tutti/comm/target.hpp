#pragma once

#include <concepts>
#include <type_traits>
#include <utility>

#include <tutti/comm/batch.hpp>
#include <tutti/comm/comm_state.hpp>

namespace tutti {
namespace detail {

/// What becomes of a call.
enum class Mode {
  ordered,     ///< it runs in its stream's order
  overlapped,  ///< it runs beside its stream, and returns a Work
  recorded,    ///< it waits in a Group
};

/// The library's access to the private members of targets.
struct Access {
  template <Object To>
  static auto route(const To& to, const Site& site) -> decltype(to.route(site)) {
    return to.route(site);
  }

  template <Object R, Object Calls>
  static auto try_run(const R& route, const Calls& calls) -> decltype(route.try_run(calls)) {
    return route.try_run(calls);
  }
};

/// The communicator, the stream and, in a Group, the batch that a call goes to. Every target yields one.
template <Backend B, Mode how>
class Route {
 public:
  using Stream = typename B::Stream;

  Route(CommState<B>& comm, Stream stream, const typename Batch<B>::Owner* batch = nullptr)
      : comm_{&comm}, stream_{stream}, batch_{batch} {}

  [[nodiscard]] int rank() const { return comm_->info().rank; }
  [[nodiscard]] int size() const { return comm_->info().size; }
  [[nodiscard]] Stream stream() const { return stream_; }

  /// Calls start after the work now on this stream, run beside what follows, and return a Work.
  [[nodiscard]] Route<B, Mode::overlapped> async() const
    requires(how == Mode::ordered)
  {
    return {*comm_, stream_};
  }

 private:
  friend Access;
  friend CommState<B>& state_of(const Route& route) { return *route.comm_; }
  friend Batch<B>& batch_of(const Route& route) { return **route.batch_; }
  // Member by member: one wide load of what the caller has just stored would stall.
  [[nodiscard]] Route route(const Site& /*site*/) const { return {*comm_, stream_, batch_}; }

  CommState<B>* comm_;
  Stream stream_;
  const typename Batch<B>::Owner* batch_;  // the group's current one, which each launch replaces
};

template <class T>
concept Routed = requires(const std::remove_cvref_t<T>& to, const Site& site) { Access::route(to, site); };

template <Routed To>
using RouteOf = decltype(Access::route(std::declval<const std::remove_cvref_t<To>&>(), Site{}));

template <Backend B, Mode how>
struct RouteTraits {
  using Type = B;
  static constexpr Mode mode = how;
};

/// Only declared. It also takes a class that is derived from a Route.
template <Backend B, Mode how>
RouteTraits<B, how> route_traits(const Route<B, how>& route);

template <Routed To>
using TraitsOfRoute = decltype(detail::route_traits(std::declval<RouteOf<To>>()));

template <Routed To>
inline constexpr Mode mode_of = TraitsOfRoute<To>::mode;

}  // namespace detail

/// Where a call can go: a communicator, `comm.on(stream)`, `comm.async()`, a Group, `group.with(other)` or a
/// FastPath.
template <class To>
concept Target = detail::Routed<To>;

/// A target whose calls run in the order of a stream, such as a communicator or `comm.on(stream)`.
template <class To>
concept OrderedTarget = Target<To> && detail::mode_of<To> == detail::Mode::ordered;

/// The back end that a target's calls run on.
template <Target To>
using BackendOf = typename detail::TraitsOfRoute<To>::Type;

/// What `comm.on(stream)` returns: a Target with `rank()`, `size()`, `stream()` and `async()`. It must not
/// outlive the communicator.
template <Backend B>
using OnStream = detail::Route<B, detail::Mode::ordered>;

/// What `comm.async()` returns: a Target with `rank()`, `size()` and `stream()`. It must not outlive the
/// communicator.
template <Backend B>
using Async = detail::Route<B, detail::Mode::overlapped>;

namespace detail {

/// A target that launches a call when it is made, so that the call can copy or ask the other ranks something.
template <class To>
concept Unrecorded = Target<To> && mode_of<To> != Mode::recorded;

/// A target with an algorithm of its own, which is offered each validated call, and each coalesced list,
/// before the engine. `try_run` returns false, on all ranks alike, for what it leaves to the engine.
template <class To>
concept HasOwnAlgorithm =
    OrderedTarget<To> && requires(const RouteOf<To>& route, const Op& op, const Batch<BackendOf<To>>& batch) {
      { Access::try_run(route, op) } -> std::same_as<bool>;
      { Access::try_run(route, batch.calls()) } -> std::same_as<bool>;
    };

template <class T, class To>
concept InMemoryOf = memory_of<T>() == Memory::unknown || memory_of<T>() == BackendOf<To>::memory;

template <class T, class To>
concept OutlivesCallOn = OrderedTarget<To> || BorrowedBuffer<T>;

}  // namespace detail

/// A buffer that a call on `To` can read: of transferable elements, not known to be in the wrong memory,
/// and not a temporary owner if the call is deferred.
template <class T, class To>
concept ReadableOn =
    Buffer<T> && Transferable<ElementOf<T>> && detail::InMemoryOf<T, To> && detail::OutlivesCallOn<T, To>;

/// A buffer that a call on `To` can write.
template <class T, class To>
concept WritableOn = ReadableOn<T, To> && Writable<T>;

}  // namespace tutti
