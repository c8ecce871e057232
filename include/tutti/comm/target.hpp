#pragma once

#include <concepts>
#include <span>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include <tutti/comm/batch.hpp>
#include <tutti/comm/state.hpp>
#include <tutti/comm/validate.hpp>
#include <tutti/core/layout.hpp>

namespace tutti {
namespace detail {

/// What becomes of a call.
enum class Mode {
  ordered,     ///< it runs in its stream's order
  overlapped,  ///< it runs beside its stream, and returns a Work
  recorded,    ///< it waits in a Group
};

/// The way in to the insides of targets.
struct Access {
  template <Object To>
  static auto route(const To& to, const Site& site) -> decltype(to.route(site)) {
    return to.route(site);
  }
};

/// Where a call goes, spelled out. Every target yields one.
template <Backend B, Mode how>
class Route {
 public:
  using Stream = typename B::Stream;

  Route(State<B>& comm, Stream stream, const typename Batch<B>::Owner* batch = nullptr)
      : comm_{&comm}, stream_{stream}, batch_{batch} {}

  [[nodiscard]] int rank() const { return comm_->team().rank; }
  [[nodiscard]] int size() const { return comm_->team().size; }
  [[nodiscard]] Stream stream() const { return stream_; }

  /// Calls start after the work now on this stream, run beside what follows, and return a Work.
  [[nodiscard]] Route<B, Mode::overlapped> async() const
    requires(how == Mode::ordered)
  {
    return {*comm_, stream_};
  }

 private:
  friend Access;
  friend State<B>& state_of(const Route& route) { return *route.comm_; }
  friend Batch<B>& batch_of(const Route& route) { return **route.batch_; }
  [[nodiscard]] Route route(const Site& /*site*/) const { return *this; }

  State<B>* comm_;
  Stream stream_;
  const typename Batch<B>::Owner* batch_;  // the group's current one, which each launch replaces
};

template <class T>
concept Routed = requires(const std::remove_cvref_t<T>& to, const Site& site) { Access::route(to, site); };

template <Object R>
struct RouteTraits;

template <Backend B, Mode how>
struct RouteTraits<Route<B, how>> {
  using Type = B;
  static constexpr Mode mode = how;
};

template <Routed To>
using TraitsOfRoute =
    RouteTraits<decltype(Access::route(std::declval<const std::remove_cvref_t<To>&>(), Site{}))>;

template <Routed To>
inline constexpr Mode mode_of = TraitsOfRoute<To>::mode;

}  // namespace detail

/// Where a call can go: a communicator, `comm.on(stream)`, `comm.async()`, a Group or `group.with(other)`.
template <class To>
concept Target = detail::Routed<To>;

/// A target whose calls run in the order of a stream: a communicator or `comm.on(stream)`.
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

template <class T, class To>
concept InMemoryOf = memory_of<T>() == Memory::unknown || memory_of<T>() == BackendOf<To>::memory;

template <class T, class To>
concept OutlivesCallOn = OrderedTarget<To> || Lasting<T>;

}  // namespace detail

/// A buffer that a call on `To` can read: of transferable elements, not known to be in the wrong memory,
/// and not a temporary owner if the call is deferred.
template <class T, class To>
concept ReadableOn =
    Buffer<T> && Transferable<ElementOf<T>> && detail::InMemoryOf<T, To> && detail::OutlivesCallOn<T, To>;

/// A buffer that a call on `To` can write.
template <class T, class To>
concept WritableOn = ReadableOn<T, To> && Writable<T>;

namespace detail {

template <Target To>
State<BackendOf<To>>& state_at(const To& to, const Site& site) {
  return state_of(Access::route(to, site));
}

/// The region of a buffer that `op` is about to use.
template <Buffer T>
Region checked_region(const Team& team, const Op& op, T& buffer) {
  if (!is_contiguous(buffer)) team.refuse(name_of(op), op.site, {strided_buffer});
  return region_of(buffer);
}

/// Completes `op` with what the buffers' types say.
template <Target To, Buffer In, Buffer Out>
[[gnu::always_inline]] inline Op with_buffers(const To& to, Op op, In& in, Out& out) {
  const Team& team = state_at(to, op.site).team();
  op.dtype = dtype_v<ElementOf<In>>;
  op.element_bytes = sizeof(ElementOf<In>);
  op.in = checked_region(team, op, in);
  op.out = checked_region(team, op, out);
  return op;
}

/// The same where a dtype is known only at run time. memory/any_view.hpp, which such buffers bring, has the
/// rest.
template <Target To, Buffer In, Buffer Out>
  requires RunTimeTyped<In> || RunTimeTyped<Out>
Op with_buffers(const To& to, Op op, In& in, Out& out) {
  return with_run_time_types(to, op, in, out);
}

template <Target To, Buffer T>
constexpr Kernel kernel_for() {
  return BackendOf<To>::Engine::template kernel<dtype_v<ElementOf<T>>>();
}

/// Validates `op`, and runs, starts or records it.
template <Target To>
[[gnu::always_inline]] inline auto submit(const To& to, Op op) {
  using B = BackendOf<To>;
  const auto route = Access::route(to, op.site);
  State<B>& comm = state_of(route);
  // The name and the validation come before any atomic, while the compiler still knows the kind.
  const std::string_view what = name_of(op);
  Validation{op, comm.team()}.run();
  comm.engine().check(what, op.site);
  comm.engine().inspect(op);
  if constexpr (mode_of<To> == Mode::ordered) {
    if (is_transfer(op.kind) && op.root == comm.team().rank)
      comm.team().refuse(what, op.site, {unpaired_own_transfer});
    const typename State<B>::Turn turn{comm, what, op.site};
    comm.engine().run(op, route.stream());
  } else if constexpr (mode_of<To> == Mode::overlapped) {
    auto batch = Batch<B>::open(comm);
    batch->record(comm, route.stream(), op);
    return Batch<B>::start(std::move(batch), route.stream());
  } else {
    batch_of(route).record(comm, route.stream(), op);
  }
}

/// Runs `op`, whose buffers are in host memory on every back end, and returns with the result.
template <Backend B>
void run_on_host(State<B>& comm, Op op) {
  comm.engine().check(name_of(op), op.site);
  Validation{op, comm.team()}.run();
  const typename State<B>::Turn turn{comm, name_of(op), op.site};
  comm.engine().run_on_host(op);
}

/// Every rank's `own`, which has one length on all of them, in rank order.
template <Backend B, Transferable T>
std::vector<T> gather_lists(State<B>& comm, std::span<const T> own, Origin origin, const Site& site) {
  std::vector<T> all(own.size() * to_size(comm.team().size));
  run_on_host(comm, {.kind = Kind::all_gather,
                     .origin = origin,
                     .in = region_of(own),
                     .out = region_of(all),
                     .site = site});
  return all;
}

/// Every rank's `value`, in rank order.
template <Backend B, Transferable T>
std::vector<T> gather_values(State<B>& comm, const T& value, Origin origin, const Site& site) {
  return gather_lists(comm, std::span<const T>{&value, 1}, origin, site);
}

}  // namespace detail
}  // namespace tutti
