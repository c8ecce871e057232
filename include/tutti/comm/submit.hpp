#pragma once

#include <exception>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/comm/target.hpp>
#include <tutti/comm/validate.hpp>
#include <tutti/core/layout.hpp>

// How a typed call becomes a validated Op, and reaches its engine.
namespace tutti::detail {

template <Target To>
CommState<BackendOf<To>>& state_at(const To& to, const Site& site) {
  return state_of(Access::route(to, site));
}

/// The region of a buffer that `op` is about to use.
template <Buffer T>
TUTTI_FORCE_INLINE inline Region checked_region(const CommInfo& info, const Op& op, T& buffer) {
  if (!is_contiguous(buffer)) info.refuse(name_of(op), Site{op.site}, {strided_buffer});
  return region_of(buffer);
}

/// Completes `op` with what the buffers' types say.
template <Target To, Buffer In, Buffer Out>
[[gnu::always_inline]] inline Op with_buffers(const To& to, Op op, In& in, Out& out) {
  const CommInfo& info = state_at(to, Site{op.site}).info();
  op.dtype = dtype_v<ElementOf<In>>;
  op.element_bytes = sizeof(ElementOf<In>);
  op.in = checked_region(info, op, in);
  op.out = checked_region(info, op, out);
  return op;
}

/// The same where a dtype is known only at run time. The headers of such buffers include
/// memory/untyped_tensor.hpp, which defines `with_run_time_types`.
template <Target To, Buffer In, Buffer Out>
  requires RunTimeTyped<In> || RunTimeTyped<Out>
Op with_buffers(const To& to, Op op, In& in, Out& out) {
  return with_run_time_types(to, op, in, out);
}

template <Target To, Buffer T>
constexpr Kernel kernel_for() {
  return kernel_of<BackendOf<To>, dtype_v<ElementOf<T>>>();
}

/// Validates `op`, and runs, starts or records it.
template <Target To>
[[gnu::always_inline]] inline auto submit(const To& to, Op op) {
  using B = BackendOf<To>;
  const Site site = op.site;  // a reference to a member would keep all of `op` in memory
  const auto route = Access::route(to, site);
  CommState<B>& comm = state_of(route);
  // The name and the validation come before any atomic, while the compiler still knows the kind.
  const std::string_view what = name_of(op);
  Validation{op, comm.info()}.run();
  comm.expect_own_process(what, site);
  try {  // as `collective_step`, whose lambda might not be inlined
    comm.engine().check(what, site);
    comm.inspect(op);
    if constexpr (mode_of<To> == Mode::ordered) {
      if (is_transfer(op.kind) && op.root == comm.info().rank)
        comm.info().refuse(what, site, {unpaired_own_transfer});
      if (UnwaitedLaunch::any()) [[unlikely]]
        comm.order_after_unwaited(footprint_of(op), route.stream(), what, site);
      if constexpr (HasOwnAlgorithm<To>) {
        if (Access::try_run(route, op)) return;
      }
      comm.run(op, route.stream(), what);
    } else if constexpr (mode_of<To> == Mode::overlapped) {
      auto batch = Batch<B>::open(comm);
      batch->record(comm, route.stream(), op);
      return Batch<B>::start(std::move(batch), route.stream());
    } else {
      batch_of(route).record(comm, route.stream(), op);
    }
  } catch (const std::exception&) {
    comm.rethrow(what, site);
  }
}

/// Runs `op`, whose buffers are in host memory on every back end, and returns with the result.
template <Backend B>
void run_on_host(CommState<B>& comm, Op op) {
  comm.collective_step(name_of(op), op.site, [&] {
    comm.engine().check(name_of(op), op.site);
    Validation{op, comm.info()}.run();
    const typename CommState<B>::CallGuard guard{comm, name_of(op), op.site};
    comm.await_unwaited(footprint_of(op), name_of(op), op.site);
    comm.engine().run_on_host(op);
  });
}

/// Every rank's `own`, which has one length on all of them, in rank order.
template <Backend B, Transferable T>
std::vector<T> gather_lists(CommState<B>& comm, std::span<const T> own, Origin origin, const Site& site) {
  const char* const what = name_of(Op{.kind = Kind::all_gather, .origin = origin});
  std::vector<T> all = comm.collective_step(
      what, site, [&] { return std::vector<T>(own.size() * to_size(comm.info().size)); });
  run_on_host(comm, {.kind = Kind::all_gather,
                     .origin = origin,
                     .in = region_of(own),
                     .out = region_of(all),
                     .site = site});
  return all;
}

/// Every rank's `value`, in rank order.
template <Backend B, Transferable T>
std::vector<T> gather_values(CommState<B>& comm, const T& value, Origin origin, const Site& site) {
  return gather_lists(comm, std::span<const T>{&value, 1}, origin, site);
}

}  // namespace tutti::detail
