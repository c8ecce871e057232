#pragma once

#include <atomic>
#include <concepts>
#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string_view>

#include <tutti/bootstrap/options.hpp>
#include <tutti/core/buffer.hpp>
#include <tutti/core/comm_info.hpp>
#include <tutti/core/copy.hpp>
#include <tutti/core/kernel_assertion.hpp>
#include <tutti/core/op.hpp>
#include <tutti/core/peer_status.hpp>
#include <tutti/core/rounds.hpp>
#include <tutti/core/stream_id.hpp>

// An engine is one rank's end of one communicator. Every engine meets `Engine`. Each concept after it is a
// capability that only some have, and says what happens without it, so that no engine needs a stub.
//
// Every engine also has the member template `run_kernel(kernel, context)`, which runs a RowKernel in the
// order of a stream.
//
// One thread calls an engine at a time, but any may check, fail or leave. `what` and `site` name the user's
// call, for errors.
namespace tutti {
namespace detail {

/// A validated Op, and where it goes.
template <Object Engine, std::semiregular Stream>
struct Call {
  Engine* engine;
  Stream stream;
  Op op;
};

/// Where a row kernel runs, and all the buffers of the call that it belongs to.
template <std::semiregular Stream>
struct KernelContext {
  Stream stream;
  std::span<const Region> buffers;
  std::string_view what;
  Site site;
};

/// An all-reduce of whole rows, and the kernel that follows it on the same rows.
template <RowKernel Kernel, std::semiregular Stream>
struct WithEpilogue {
  const Op& op;
  const Kernel& kernel;
  KernelContext<Stream> context;
};

/// Memory of a back end, freed by its last owner once the device has finished with it.
using Allocation = std::shared_ptr<std::byte>;

inline constexpr const char* left_behind =
    "this rank has aborted or came too late, so the others go on without it";

/// A reusable launch that runs beside the streams of its calls.
template <class Task, class E, class Stream>
concept AsyncTask = requires(Task& task, std::span<const Call<E, Stream>> calls, Stream stream) {
  task.start(calls);
  task.order(stream);  // later work on `stream` waits for the launch
  task.synchronize();  // the host waits for it
  { task.done() } -> std::same_as<bool>;
};

struct JobConfig;

/// An engine connects, collectively, in one of two ways. Its ranks meet in tutti's rendezvous, which also
/// gives it `init_all` and `init` through a store,
template <class E>
concept RendezvousEngine = requires(const JobConfig& job, const Options& options, const Site& site) {
  { E::connect(job, options, site) } -> std::same_as<std::unique_ptr<E>>;
};

/// or it gets them from another library.
template <class E>
concept SelfConnectingEngine = requires(const Options& options, const Site& site) {
  { E::connect(options, site) } -> std::same_as<std::unique_ptr<E>>;
};

template <class E, class Stream>
concept Engine =
    (RendezvousEngine<E> || SelfConnectingEngine<E>) &&
    requires(E& engine, const Op& op, std::span<const Call<E, Stream>> calls, Stream stream, const Copy& copy,
             const Options& options, const CommInfo* child, int color, const Failure& failure,
             std::string_view what, const Site& site, std::size_t bytes, int device) {
      // Split, which is collective. A rank that joins no child gives null, and gets null.
      { engine.split(child, color, options, site) } -> std::same_as<std::unique_ptr<E>>;
      { engine.info() } -> std::same_as<const CommInfo&>;

      // Run.
      engine.run(op, stream);  // in the stream's order
      engine.run_on_host(op);  // on host memory, returning with the result
      E::run_all(calls);       // as one launch
      requires AsyncTask<typename E::Task, E, Stream>;
      { engine.stream_id(stream) } -> std::same_as<StreamId>;

      // Copy and allocate.
      engine.copy(copy, stream, what, site);
      { E::allocate(bytes, device) } -> std::same_as<Allocation>;
      { engine.device() } -> std::same_as<int>;
      { E::current_device() } -> std::same_as<int>;

      // Wait.
      engine.finish(stream, what, site);  // until the stream is idle
      engine.synchronize(site);           // until all calls have finished, and match on all ranks

      // Fail.
      engine.fail(failure);      // on all ranks; the first failure stands
      engine.check(what, site);  // throws a failure that is already known, without blocking
      engine.leave();            // this rank will call nothing more
    };

/// Each of its ranks needs a device of its own. Without this, a process may have any number of ranks.
template <class E>
concept MultiDeviceEngine = requires {
  { E::device_count() } -> std::same_as<int>;
};

/// It can go on without a rank. Without this, `shrink` is refused, for the reason in `E::cannot_shrink`.
template <class E>
concept ShrinkingEngine = requires(E& engine, const Site& site) {
  { engine.shrink(site) } -> std::same_as<std::unique_ptr<E>>;  // collective among the survivors
  engine.decline_shrink();                                      // the survivors need not wait for this rank
};

/// It can tell whether a send or a receive would wait. Without this, `probe` does not compile.
template <class E>
concept ProbingEngine = requires(E& engine, int peer) {
  { engine.probe(peer) } -> std::same_as<PeerStatus>;
};

/// It has memory that peers reach directly. Without this, `allocate_symmetric` gives ordinary memory.
template <class E>
concept SymmetricMemoryEngine = requires(E& engine, std::size_t bytes, const Site& site) {
  { engine.allocate_symmetric(bytes, site) } -> std::same_as<Allocation>;  // collective
};

/// It registers the input of `op` for as long as the result lives. Without this, `register_buffer` only
/// checks its argument.
template <class E>
concept RegisteringEngine = requires(E& engine, const Op& op) {
  { engine.register_buffer(op) } -> std::same_as<std::shared_ptr<void>>;
};

/// It wraps another library's communicator. Without this, a Communicator has no `native_handle`.
template <class E>
concept NativeHandleEngine = requires(E& engine) { engine.native_handle(); };

/// It throws ArgumentError for a valid Op that it cannot run. Without this, it runs every valid Op.
template <class E>
concept InspectingEngine = requires(E& engine, const Op& op) { engine.inspect(op); };

/// It can look for failures that `check` does not know of yet. Without this, `check` knows them all.
template <class E>
concept PollingEngine = requires(E& engine) { engine.look_for_failure(); };

/// Its calls go on for a while after a failure. `await_abort` waits, with a bound, until they have stopped.
/// Without this, they have stopped by the time that one throws.
template <class E>
concept AbortingEngine = requires(E& engine) { engine.await_abort(); };

/// It reduces on the CPU, with kernels that the typed call puts in the Op, so that a program compiles only
/// those of its own dtypes. Without this, an Op's kernel is null.
template <class E>
concept CpuKernelEngine = requires {
  { E::template kernel<DType::float32>() } -> std::same_as<Kernel>;
  { E::template scaled_kernel<DType::float32>() } -> std::same_as<ScaledKernel>;
};

/// It lends its transport's buffers to an algorithm, which runs as the collective that `op` describes.
/// Without this, a call that computes is made of kernels and ordinary collectives.
template <class E>
concept RoundEngine = requires(E& engine, const Op& op, const std::function<void(Rounds&)>& algorithm) {
  engine.run_rounds(op, algorithm);
};

/// Its kernels run after the call has returned, so it keeps the record of their assertions, and fails when
/// one does. `expect_kernels_allowed` throws ArgumentError before a call launches anything. Without this,
/// the call has the record, and throws.
template <class E>
concept StreamKernelEngine = requires(E& engine, AssertionSource source, std::string_view what, Site site) {
  { engine.make_assertion(source) } -> std::same_as<KernelAssertion>;
  engine.expect_kernels_allowed(what, site);
};

/// It takes a lock of its own for each launch. That lock then also keeps other threads out, which saves an
/// atomic exchange: `try_run` takes it and then reads `busy`, and all other calls set `busy` and then read
/// `is_running`, with sequential consistency. If `try_run` returns false, it has done nothing.
/// Without this, every call sets `busy`.
template <class E, class Stream>
concept LockingEngine = requires(E& engine, const Op& op, Stream stream, const std::atomic<bool>& busy) {
  { engine.try_run(op, stream, busy) } -> std::same_as<bool>;
  { engine.is_running() } -> std::same_as<bool>;
};

template <class B>
concept HasMemoryAndDefaultStream = requires {
  { B::memory } -> std::convertible_to<Memory>;
  { B::default_stream() } -> std::same_as<typename B::Stream>;
};

}  // namespace detail

/// A way to communicate, like `Nccl` or `Host`: a kind of memory, a stream type and an engine.
template <class B>
concept Backend = detail::BackendStream<typename B::Stream> && detail::HasMemoryAndDefaultStream<B> &&
                  detail::Engine<typename B::Engine, typename B::Stream>;

namespace detail {

template <Backend B, DType dtype>
constexpr Kernel kernel_of() {
  if constexpr (CpuKernelEngine<typename B::Engine>) return B::Engine::template kernel<dtype>();
  return nullptr;
}

template <Backend B, DType dtype>
constexpr ScaledKernel scaled_kernel_of() {
  if constexpr (CpuKernelEngine<typename B::Engine>) return B::Engine::template scaled_kernel<dtype>();
  return nullptr;
}

}  // namespace detail
}  // namespace tutti
