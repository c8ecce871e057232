#pragma once

#include <atomic>
#include <concepts>
#include <cstdint>
#include <cstdlib>
#include <exception>
#include <memory>
#include <utility>

#include <tutti/backend/nccl/background_teardowns.hpp>
#include <tutti/backend/nccl/cuda.hpp>
#include <tutti/backend/nccl/detached_call.hpp>
#include <tutti/backend/nccl/library.hpp>
#include <tutti/backend/nccl/registrations.hpp>
#include <tutti/os/backoff.hpp>

namespace tutti::detail::nccl {

/// Whether ncclCommAbort joins a group, and so can end another thread's call before it frees anything. If
/// not, a call that waits to connect can only be abandoned, so it must not be on the user's thread. NCCL then
/// connects its algorithms in init and split, and the P2pConnector connects all pairs.
inline constexpr bool can_interrupt = NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 0);
inline const int connect_at_init = can_interrupt ? 0 : ::setenv("NCCL_RUNTIME_CONNECT", "0", 0);

/// An `ncclComm_t`, owned or borrowed. It is shared with what may outlive the communicator: registered
/// memory, and detached calls.
class CommHandle : public std::enable_shared_from_this<CommHandle> {
  struct Unlock {
    void operator()(CommHandle* handle) const {
      handle->holder_.store(LockHolder::none, std::memory_order_release);
    }
  };

 public:
  /// Who has the lock. `Engine::try_run` is told apart, as its lock also excludes the user's other threads.
  enum class LockHolder : std::uint8_t { none, try_run, other };

  /// The right to call NCCL with the handle, which no one frees meanwhile. It may move to another thread.
  using Lock = std::unique_ptr<CommHandle, Unlock>;

  /// To be created. tutti's communicators block: a non-blocking one starts a thread for every launch.
  explicit CommHandle(int device) : device_{device} { BackgroundTeardowns::instance(); }
  CommHandle(int device, ncclComm_t borrowed) : device_{device}, comm_{borrowed}, owned_{false} {
    BackgroundTeardowns::instance();
  }

  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] bool owned() const { return owned_; }
  /// Null before it is created and once it has ended.
  [[nodiscard]] ncclComm_t get() const { return comm_.load(std::memory_order_acquire); }

  /// The same for the user, who may then call NCCL without the lock.
  [[nodiscard]] ncclComm_t expose() {
    is_exposed_ = true;
    return get();
  }

  /// On a non-blocking communicator, ncclCommGetAsyncError corrupts the heap if another thread is in a call.
  [[nodiscard]] bool can_poll_in_background() const { return owned_ && !(is_non_blocking_ && is_exposed_); }

  /// Null if another thread has it.
  [[nodiscard]] TUTTI_FORCE_INLINE Lock try_lock(LockHolder holder = LockHolder::other) {
    LockHolder none = LockHolder::none;
    if (holder_.compare_exchange_strong(none, holder)) [[likely]]
      return Lock{this};
    return nullptr;
  }

  [[nodiscard]] LockHolder holder() const { return holder_; }

  [[nodiscard]] Lock try_lock_until(const Deadline& deadline) {
    Lock lock = try_lock();
    for (Backoff backoff{Milliseconds{1}}; !lock && !deadline.passed(); lock = try_lock()) backoff.pause();
    return lock;
  }

  /// Makes a call that waits for other ranks on a thread of its own. It returns when the handle is aborted.
  template <std::invocable<ncclComm_t> Call>
  std::unique_ptr<DetachedCall> detach(Lock lock, Call call) {
    in_detached_call_ = true;
    return std::make_unique<DetachedCall>(
        [self = shared_from_this(), lock = std::move(lock), call = std::move(call)]() mutable {
          cudaSetDevice(self->device_);
          const RelaxedCapture relaxed;
          const ncclResult_t result = call(self->get());
          self->in_detached_call_ = false;
          lock.reset();
          return result;
        });
  }

  /// For a detached call. On a non-blocking communicator, waits until the last call has taken effect, which
  /// some report too early.
  ncclResult_t complete(ncclComm_t comm, ncclResult_t result) {
    if (result == ncclInProgress) is_non_blocking_ = true;
    for (Backoff backoff; result == ncclSuccess || result == ncclInProgress; backoff.pause()) {
      if (const ncclResult_t asked = ncclCommGetAsyncError(comm, &result); asked != ncclSuccess) return asked;
      if (result != ncclInProgress || is_ending_) break;
    }
    return result;
  }

  std::unique_ptr<DetachedCall> create(int size, const ncclUniqueId& id, int rank, ncclConfig_t config) {
    return detach(try_lock_until(Deadline{Milliseconds::max()}), [=, this](ncclComm_t) mutable {
      const ncclResult_t result = ncclCommInitRankConfig(&made_, size, id, rank, &config);
      return publish(made_ != nullptr ? complete(made_, result) : result);
    });
  }

  /// Makes `child`'s communicator; it stays null on a rank that joins none.
  std::unique_ptr<DetachedCall> split(Lock lock, const std::shared_ptr<CommHandle>& child, int color, int key,
                                      ncclConfig_t config) {
    child->is_non_blocking_ = is_non_blocking_.load();
    return detach(std::move(lock), [=, this](ncclComm_t parent) mutable {
      unfinished_child_ = child;
      ncclResult_t result = complete(parent, ncclCommSplit(parent, color, key, &child->split_off_, &config));
      if (result == ncclSuccess && child->split_off_ != nullptr) result = complete(child->split_off_, result);
      if (result != ncclSuccess) return result;
      unfinished_child_.reset();
      const Lock of_child = child->try_lock_until(Deadline{Milliseconds::max()});
      if (child->is_ending_) return ncclCommAbort(child->split_off_);
      child->made_ = child->split_off_;
      return child->publish(result);
    });
  }

  /// These two go on in the background after `deadline`: they wait for peers and for CUDA graphs. A borrowed
  /// handle only loses its registrations.
  void destroy(const Deadline& deadline) {
    end(deadline, [this] {
      const Lock lock = try_lock_until(Deadline{Milliseconds::max()});
      comm_ = nullptr;
      if (made_ == nullptr) return;
      registrations.deregister_all(made_);
      ncclCommDestroy(std::exchange(made_, nullptr));
    });
  }

  void abort(const Deadline& deadline) {
    end(deadline, [this] { can_interrupt ? abort_in_group() : abort_unless_in_detached_call(); });
  }

  /// Whether a destroy or an abort has finished.
  [[nodiscard]] bool has_ended() const { return has_ended_; }

  /// Whether the last kernel has left its stream. An abort can go on long after, waiting for a graph.
  [[nodiscard]] bool has_stopped_kernels() const { return has_stopped_kernels_ || has_ended_; }

  /// Deregisters what has been released, unless a call keeps the lock; then the next chance will.
  void deregister_released() {
    const Lock lock = try_lock_until(Deadline{std::chrono::seconds{2}});
    if (lock && get() != nullptr && !keeps_registrations) registrations.deregister_released(get());
  }

  Registrations registrations;
  /// Set while the ranks agree on their windows and add one.
  std::atomic<bool> keeps_registrations{false};

 private:
  ncclResult_t publish(ncclResult_t result) {
    if (result == ncclSuccess) comm_.store(made_, std::memory_order_release);
    return result;
  }

  template <std::invocable Ending>
  void end(const Deadline& deadline, Ending ending) try {
    if (is_ending_.exchange(true)) return;
    DetachedCall{[self = shared_from_this(), ending, teardown = BackgroundTeardowns::instance().begin()] {
      cudaSetDevice(self->device_);
      const RelaxedCapture relaxed;  // NCCL frees pinned memory in its caller's mode
      self->owned_ ? ending() : self->release_borrowed();
      self->has_ended_ = true;
      return 0;
    }}.await(deadline);
  } catch (const std::exception&) {  // there is no thread or memory for it, and destructors call this
    is_ending_ = false;
  }

  void release_borrowed() {
    if (const Lock lock = try_lock_until(Deadline{std::chrono::seconds{1}}))
      registrations.deregister_all(comm_.exchange(nullptr));
  }

  /// In a group, ncclCommAbort only raises the flag that ends calls and kernels, and the group's end frees
  /// the communicator once its graphs are gone. ncclCommRevoke would not do: after it, NCCL waits for no
  /// graph.
  void abort_in_group() {
    Lock lock = try_lock_until(Deadline{time_for_a_call});
    // A blocking init has written the handle by the time that it waits. A non-blocking call is only polled.
    while (!lock && (is_non_blocking_ || std::atomic_ref{made_}.load() == nullptr))
      lock = try_lock_until(Deadline{Milliseconds{10}});
    ncclComm_t comm = std::atomic_ref{made_}.load();
    if (comm == nullptr) return;
    // The abort frees the state of an unfinished non-blocking call, and a finalize would free it again.
    ncclResult_t state = ncclSuccess;
    if (is_non_blocking_ && registrations.has_had_any()) ncclCommGetAsyncError(comm, &state);
    pncclGroupStart();
    ncclCommAbort(comm);
    if (!lock) lock = try_lock_until(Deadline{Milliseconds::max()});
    comm_ = made_ = nullptr;
    if (registrations.has_had_any()) {
      // NCCL leaks the windows that are registered when it frees a communicator.
      const auto finalize = state == ncclSuccess ? finalize_during_abort(comm) : nullptr;
      // Peers wait to hear of this, and a graph may hold up the rest for much longer.
      if (synchronize_by_freeing() == cudaSuccess) has_stopped_kernels_ = true;
      if (finalize) finalize->await(Deadline{Milliseconds::max()});
      if (finalize && finalize->result() == ncclSuccess) registrations.deregister_all(comm);
    }
    pncclGroupEnd();
    finish_abort();
  }

  /// It is done once the kernels and graphs are gone, and NCCL has closed its sockets to the peers' proxy
  /// threads. Before that, a deregistration would send them part of a request. Its own thread keeps the call
  /// out of the open group. Null if there is no thread or memory for it.
  std::unique_ptr<DetachedCall> finalize_during_abort(ncclComm_t comm) try {
    return std::make_unique<DetachedCall>([this, comm] {
      cudaSetDevice(device_);
      const RelaxedCapture relaxed;
      const ncclResult_t result = ncclCommFinalize(comm);
      has_stopped_kernels_ = true;
      return result;
    });
  } catch (const std::exception&) {
    return nullptr;
  }

  /// A detached call is abandoned with its handle. The user's thread can be in NCCL only behind a full launch
  /// queue, which nothing but an abort empties.
  void abort_unless_in_detached_call() {
    const Lock lock = try_lock_until(
        Deadline{is_non_blocking_ ? Milliseconds::max() : time_for_a_call + std::chrono::seconds{1}});
    if (!lock && in_detached_call_) return;
    comm_ = nullptr;
    if (made_ == nullptr) return;
    ncclCommAbort(std::exchange(made_, nullptr));
    finish_abort();
  }

  void finish_abort() {
    registrations.clear();
    // Only now: until a split has succeeded, its parent writes to the child's flags.
    if (const auto child = std::move(unfinished_child_); child && child->split_off_ != nullptr)
      ncclCommAbort(child->split_off_);
  }

  /// A call that stays in NCCL for longer is waiting for a peer.
  static constexpr Milliseconds time_for_a_call{200};

  int device_;
  std::atomic<ncclComm_t> comm_{nullptr};
  bool owned_ = true;
  std::atomic<LockHolder> holder_{LockHolder::none};
  std::atomic<bool> in_detached_call_{false};
  std::atomic<bool> is_ending_{false};
  std::atomic<bool> has_ended_{false};
  std::atomic<bool> has_stopped_kernels_{false};
  std::atomic<bool> is_exposed_{false};
  std::atomic<bool> is_non_blocking_{false};  // NCCL_COMM_BLOCKING=0 overrides tutti's choice

  // Guarded by the lock. NCCL may write the first two after its call has returned.
  ncclComm_t made_ = nullptr;  // also when its init has failed
  ncclComm_t split_off_ = nullptr;
  std::shared_ptr<CommHandle> unfinished_child_;
};

}  // namespace tutti::detail::nccl
