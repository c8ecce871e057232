#pragma once

#include <atomic>
#include <concepts>
#include <cstddef>
#include <memory>
#include <span>
#include <string_view>

#include <tutti/bootstrap/options.hpp>
#include <tutti/core/buffer.hpp>
#include <tutti/core/comm_info.hpp>
#include <tutti/core/copy.hpp>
#include <tutti/core/op.hpp>
#include <tutti/core/stream_id.hpp>

namespace tutti {
namespace detail {

/// A validated Op, and where it goes.
template <Object Engine, std::semiregular Stream>
struct Call {
  Engine* engine;
  Stream stream;
  Op op;
};

/// Memory of a back end, freed by its last owner once the device has finished with it.
using Allocation = std::shared_ptr<std::byte>;

inline constexpr const char* left_behind =
    "this rank has aborted or came too late, so the others go on without it";

/// One rank's end of one communicator. One thread calls it at a time, but any may check, fail or leave.
/// `what` and `site` name the user's call for the errors that come of it.
template <class E, class Stream>
concept Engine =
    requires(E& engine, const Op& op, std::span<const Call<E, Stream>> calls, Stream stream, const Copy& copy,
             const Options& options, const CommInfo* child, const Failure& failure, std::string_view what,
             const Site& site, std::size_t bytes, int number, typename E::Task& task) {
      { E::connect(options, site) } -> std::same_as<std::unique_ptr<E>>;
      // Collective. Members of one child give the same `number`; a rank that joins none gives no child.
      { engine.split(child, number, options, site) } -> std::same_as<std::unique_ptr<E>>;
      // Collective among the survivors of a failure.
      { engine.shrink(site) } -> std::same_as<std::unique_ptr<E>>;
      { engine.info() } -> std::same_as<const CommInfo&>;
      { engine.device() } -> std::same_as<int>;
      { engine.stream_id(stream) } -> std::same_as<StreamId>;

      { E::template kernel<DType::float32>() } -> std::same_as<Kernel>;
      { E::template scaled_kernel<DType::float32>() } -> std::same_as<ScaledKernel>;
      engine.inspect(op);      // throws ArgumentError for what only this back end cannot run
      engine.run(op, stream);  // in the stream's order
      engine.run_on_host(op);  // on host memory, returning with the result
      E::run_all(calls);       // as one launch
      engine.copy(copy, stream, what, site);

      // A reusable launch that runs beside the streams of its calls.
      task.start(calls);
      task.order(stream);
      task.synchronize();
      { task.done() } -> std::same_as<bool>;

      engine.finish(stream, what, site);  // blocks the host until the stream is idle
      engine.synchronize(site);
      engine.check(what, site);  // throws a failure that is known; does not block or look for one
      engine.look_for_failure();
      engine.fail(failure);     // on all ranks; the first failure stands
      engine.decline_shrink();  // this rank will not shrink
      engine.leave();           // this rank will call nothing more

      { E::current_device() } -> std::same_as<int>;
      { E::allocate(bytes, number) } -> std::same_as<Allocation>;
      { engine.allocate_symmetric(bytes, site) } -> std::same_as<Allocation>;
    };

/// An engine that takes a lock of its own for each launch. That lock then also keeps other threads out, which
/// saves an atomic exchange: `try_run` takes it and then reads `busy`, and all other calls set `busy` and
/// then read `is_running`, with sequential consistency. If `try_run` returns false, it has done nothing.
template <class E, class Stream>
concept LockingEngine = requires(E& engine, const Op& op, Stream stream, const std::atomic<bool>& busy) {
  { engine.try_run(op, stream, busy) } -> std::same_as<bool>;
  { engine.is_running() } -> std::same_as<bool>;
};

}  // namespace detail

/// A way to communicate, like `Nccl` or `Host`: a kind of memory, a stream type and an engine.
template <class B>
concept Backend = std::semiregular<typename B::Stream> &&
                  detail::Engine<typename B::Engine, typename B::Stream> && requires {
                    { B::memory } -> std::convertible_to<Memory>;
                    { B::default_stream() } -> std::same_as<typename B::Stream>;
                  };

}  // namespace tutti
