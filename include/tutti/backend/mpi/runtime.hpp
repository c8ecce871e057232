#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include <tutti/backend/mpi/context.hpp>
#include <tutti/backend/mpi/poll_backoff.hpp>
#include <tutti/os/local_socket.hpp>

namespace tutti::detail::mpi {

/// Initialises and finalises MPI in this process, and owns the contexts, which must close before MPI ends. It
/// is never destroyed: MPI may hold a context's messages until the process ends.
class MpiRuntime {
 public:
  /// Initialises MPI unless the user has. One in the process, across shared libraries too.
  [[gnu::visibility("default")]] static MpiRuntime& instance(const char* call, const Site& site) {
    if (is_finalised()) refuse(call, site, {"MPI has been finalised, and cannot start again in one process"});
    static auto* const runtime = new MpiRuntime{initialise()};
    if (!runtime->threads.is_own_process())
      refuse(call, site, {"this process was forked from one that uses MPI; start all ranks with mpirun"});
    if (!runtime->threads.allows_this_thread()) refuse(call, site, {ThreadSupport::wrong_thread});
    runtime->install_finalize_callback();
    return *runtime;
  }

  /// How long a rank that has failed waits for the others.
  static constexpr Milliseconds grace{10'000};

  ThreadSupport threads;
  const std::uint64_t machine = machine_id();

  std::shared_ptr<MpiContext> add_context(CommInfo info, const CommHandles& handles) {
    const std::lock_guard lock{mutex_};
    return contexts_.emplace_back(std::make_shared<MpiContext>(*this, threads, std::move(info), handles));
  }

  /// Polls the contexts that this rank has left, and closes those that all ranks have.
  void close_unused_contexts() {
    const std::lock_guard lock{mutex_};
    std::erase_if(contexts_, [](const std::shared_ptr<MpiContext>& context) {
      const std::lock_guard context_lock{context->mutex};
      return context->try_to_close();
    });
  }

  /// True once. The shutdown context spans the world, and a rank leaves it only when MPI ends. On it a rank
  /// that has failed learns whether all will come to MPI_Finalize, even when no communicator is left.
  bool needs_shutdown_context() { return !has_shutdown_context_.exchange(true); }

  /// This process's, for all communicators in shared memory. It is opened at the first call.
  std::shared_ptr<const LocalSocket> local_socket() {
    const std::lock_guard lock{mutex_};
    if (!local_socket_) local_socket_ = std::make_shared<LocalSocket>();
    return local_socket_;
  }

  /// A rank is missing, and there is no context on which to hear of it again.
  void never_finalise() { misses_a_rank_ = true; }

 private:
  explicit MpiRuntime(bool owns_mpi) {
    if (!owns_mpi) return;
#ifdef __GLIBC__
    ::on_exit(
        [](int status, void* runtime) { static_cast<MpiRuntime*>(runtime)->finalise_at_exit(status != 0); },
        this);
#else
    static MpiRuntime* const only = this;
    std::atexit([] { only->finalise_at_exit(false); });
#endif
  }

  /// False if the user has.
  static bool initialise() {
    int initialised = 0;
    int level = 0;
    MPI_Initialized(&initialised);
    if (initialised == 0)
      expect_success(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level), "MPI_Init_thread");
    return initialised == 0;
  }

  /// MPI_Finalize first deletes the attributes of MPI_COMM_SELF, while MPI still works.
  void install_finalize_callback() {
    const std::lock_guard lock{mutex_};
    if (key_ != MPI_KEYVAL_INVALID) return;
    const auto serialized = threads.serialize();
    const auto on_delete = [](MPI_Comm /*self*/, int /*key*/, void* runtime, void* /*extra*/) {
      static_cast<MpiRuntime*>(runtime)->on_finalize();
      return int{MPI_SUCCESS};
    };
    expect_success(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &key_, nullptr),
                   "MPI_Comm_create_keyval");
    expect_success(MPI_Comm_set_attr(MPI_COMM_SELF, key_, this), "MPI_Comm_set_attr");
  }

  /// Leaves every context, and waits for the other ranks to. False if it gave up on a rank after a failure.
  bool drain(bool exits_with_error) {
    for (PollBackoff backoff;; backoff.pause()) {
      close_unused_contexts();
      const std::lock_guard lock{mutex_};
      bool waiting = false;
      bool gave_up = false;
      for (const std::shared_ptr<MpiContext>& context : contexts_) {
        const std::lock_guard context_lock{context->mutex};
        context->leave("MPI has been finalised, or the process is ending");
        const bool failed = exits_with_error || misses_a_rank_ || context->has_timed_out();
        const Milliseconds timeout = context->info.timeout;
        const bool overdue = backoff.waited() >= (failed ? std::min(timeout, grace) : timeout);
        gave_up = gave_up || (failed && overdue);
        waiting = waiting || (!overdue && context->may_call_mpi());
      }
      if (gave_up || !waiting) return !gave_up;
    }
  }

  void on_finalize() {
    if (!threads.is_own_process()) return;
    if (!is_drained_) drain(false);
    const std::lock_guard lock{mutex_};
    for (const std::shared_ptr<MpiContext>& context : contexts_) {
      const std::lock_guard context_lock{context->mutex};
      context->abandon_handles();
    }
  }

  /// MPI_Finalize waits for all ranks without a limit. A process that ends without it has its launcher end
  /// the job, which is the only way to be rid of a rank that hangs.
  void finalise_at_exit(bool exits_with_error) {
    if (!threads.is_own_process() || is_finalised()) return;
    is_drained_ = drain(exits_with_error);
    const bool all_will_come = is_drained_ && !misses_a_rank_ && (has_shutdown_context_ || !exits_with_error);
    if (all_will_come) MPI_Finalize();
  }

  std::mutex mutex_;
  std::vector<std::shared_ptr<MpiContext>> contexts_;
  std::shared_ptr<const LocalSocket> local_socket_;
  int key_ = MPI_KEYVAL_INVALID;
  bool is_drained_ = false;
  std::atomic<bool> has_shutdown_context_{false};
  std::atomic<bool> misses_a_rank_{false};
};

}  // namespace tutti::detail::mpi
