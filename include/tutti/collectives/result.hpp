#pragma once

#include <concepts>
#include <utility>

#include <tutti/comm/submit.hpp>
#include <tutti/comm/work.hpp>
#include <tutti/memory/allocating_step.hpp>
#include <tutti/memory/array.hpp>

namespace tutti {

/// The result of an asynchronous call that allocates its own output.
template <std::movable Result>
class [[nodiscard]] Future {
 public:
  Future(Result result, Work work) : result_{std::move(result)}, work_{std::move(work)} {}
  Future(Future&&) noexcept = default;
  /// Waits for the call that this one held, as `Work::wait` does.
  Future& operator=(Future&& other) noexcept {
    // First, as it waits for the call that writes the old result.
    static_cast<void>(work_ = std::move(other.work_));
    result_ = std::move(other.result_);
    return *this;
  }

  /// The call, to poll or to order another stream after.
  [[nodiscard]] Work& work() { return work_; }

  /// Waits as `Work::wait` does, and hands over the result.
  [[nodiscard]] Result get(Site site = Site::current()) {
    work_.wait(site);
    return std::move(result_);
  }

 private:
  Result result_;
  Work work_;
};

namespace detail {

/// Refuses a buffer as a call would, for a call that talks to other ranks before it uses the buffer.
template <Target To, Buffer T>
Op validate_early(const To& to, Origin origin, const Site& site, T& buffer) {
  auto& comm = state_at(to, site);
  Op op = with_buffers(to, {.kind = Kind::send, .origin = origin, .site = site}, buffer, buffer);
  op.out = {};
  Validation{op, comm.info()}.run();
  comm.inspect(op);
  return op;
}

/// The output of `call`, which is about to be launched.
template <Transferable T, Target To>
ArrayOn<T, BackendOf<To>> allocate_output(const To& to, const Shape& shape, const char* call,
                                          const Site& site) {
  const auto& comm = state_at(to, site);
  return allocating_step(comm, call, site, [&]() -> ArrayOn<T, BackendOf<To>> {
    return {allocate_for<BackendOf<To>>(call, site, bytes_for<T>(shape, site), comm.engine().device()),
            shape};
  });
}

/// Allocates an output and has `fill` make the call. Returns the Array, which a Group fills when it
/// launches, or on an asynchronous target a Future of it.
template <Transferable T, Target To, std::invocable<ArrayOn<T, BackendOf<To>>&> Fill>
auto into_new_array(const To& to, const Shape& shape, const Site& site, Fill fill,
                    const char* call = "allocate") {
  auto out = allocate_output<T>(to, shape, call, site);
  if constexpr (mode_of<To> == Mode::overlapped) {
    Work work = fill(out);
    return Future{std::move(out), std::move(work)};
  } else {
    fill(out);
    if constexpr (mode_of<To> == Mode::recorded) batch_of(Access::route(to, site)).keep(owner_of(out));
    return out;
  }
}

}  // namespace detail
}  // namespace tutti
