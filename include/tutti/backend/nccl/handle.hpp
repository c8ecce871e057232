#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <string>

#include <tutti/backend/nccl/cuda.hpp>
#include <tutti/backend/nccl/dtype.hpp>
#include <tutti/backend/nccl/sideline.hpp>

namespace tutti::detail::nccl {

[[gnu::cold]] inline std::string explain(ncclResult_t result) {
  const char* detail = ncclGetLastError(nullptr);
  return text(
      {ncclGetErrorString(result), detail != nullptr && *detail != '\0' ? text({" (", detail, ")"}) : ""});
}

[[gnu::cold]] inline std::string version_text(int code) {
  return text({code / 10'000, ".", code / 100 % 100, ".", code % 100});
}

/// Features are chosen by the header's version, so the library must have them all.
[[gnu::cold]] inline void expect_matching_library() {
  int version = 0;
  ncclGetVersion(&version);
  if (version / 100 < NCCL_VERSION_CODE / 100) {
    raise(Fault::backend,
          {"this program was compiled with NCCL ", version_text(NCCL_VERSION_CODE), ", but has loaded ",
           version_text(version),
           "; put the newer libnccl.so first on LD_LIBRARY_PATH, or compile with the older nccl.h"});
  }
}

inline ncclUniqueId make_unique_id() {
  ncclUniqueId id{};
  if (const ncclResult_t result = ncclGetUniqueId(&id); result != ncclSuccess)
    raise(Fault::backend, {"cannot start NCCL: ", explain(result)});
  return id;
}

/// Counts the communicators that are still ending in the background. At exit they get a moment to finish,
/// before CUDA unloads beneath them.
class Ending {
 public:
  static std::shared_ptr<void> begin() {
    [[maybe_unused]] static const int registered = std::atexit(await_all);
    process = ::getpid();
    ++under_way;
    return {nullptr, [](void*) { --under_way; }};
  }

 private:
  static void await_all() {
    const Deadline deadline{std::chrono::seconds{5}};
    for (Naps naps; under_way != 0 && process == ::getpid() && !deadline.passed();) naps.take();
  }

  static inline std::atomic<int> under_way{0};
  static inline std::atomic<pid_t> process{0};
};

/// An `ncclComm_t`, owned or borrowed. It is shared with what may outlive the communicator: registered
/// memory, and calls that were given up on.
class Handle : public std::enable_shared_from_this<Handle> {
 public:
  /// To be created. tutti's communicators block: a non-blocking one starts a thread for every launch.
  explicit Handle(int device) : device_{device} {}
  Handle(int device, ncclComm_t borrowed) : device_{device}, comm_{borrowed}, owned_{false} {}

  [[nodiscard]] int device() const { return device_; }
  [[nodiscard]] bool owned() const { return owned_; }
  /// Null before it is created and once it has ended.
  [[nodiscard]] ncclComm_t get() const { return comm_.load(std::memory_order_acquire); }

  /// Makes the communicator with `make`, which is ncclCommInitRankConfig or ncclCommSplit of `parent`.
  /// It may block, so it belongs on a Sideline.
  template <std::invocable<ncclComm_t*> Make>
  ncclResult_t create(Make make, ncclComm_t parent = nullptr) {
    cudaSetDevice(device_);
    ncclResult_t result = make(&made_);
    // NCCL_COMM_BLOCKING=0 overrides tutti's choice. A split then reports success while it is under way.
    if (parent != nullptr) result = settle(parent, result == ncclSuccess ? ncclInProgress : result);
    if (made_ != nullptr && (result == ncclSuccess || result == ncclInProgress))
      result = settle(made_, ncclInProgress);
    const std::lock_guard lock{mutex_};
    if (made_ != nullptr && (result != ncclSuccess || ended_)) ncclCommAbort(std::exchange(made_, nullptr));
    comm_.store(made_, std::memory_order_release);
    return result;
  }

  /// Aborts or destroys it, on a Sideline: both wait for CUDA graphs that have captured its work.
  void end(bool healthy, const Deadline& deadline) {
    if (!owned_ || ended_.exchange(true)) return;
    Sideline{[self = shared_from_this(), healthy, ending = Ending::begin()] {
      const std::lock_guard lock{self->mutex_};
      ncclComm_t comm = self->comm_.exchange(nullptr);
      if (comm == nullptr) return ncclSuccess;
      cudaSetDevice(self->device_);
      return healthy ? ncclCommDestroy(comm) : ncclCommAbort(comm);
    }}.await(deadline);
  }

  /// Runs `undo` on the communicator if it still exists. False if it is in the middle of ending.
  template <std::invocable<ncclComm_t> Undo>
  bool unless_ended(Undo undo) {
    const Deadline deadline{std::chrono::seconds{2}};
    std::unique_lock lock{mutex_, std::defer_lock};
    for (Naps naps; !lock.try_lock(); naps.take()) {
      if (deadline.passed()) return false;
    }
    if (get() != nullptr) undo(get());
    return true;
  }

 private:
  [[nodiscard]] ncclResult_t settle(ncclComm_t comm, ncclResult_t result) const {
    for (Naps naps; result == ncclInProgress && !ended_; naps.take()) {
      if (const ncclResult_t asked = ncclCommGetAsyncError(comm, &result); asked != ncclSuccess) return asked;
    }
    return result;
  }

  int device_;
  std::atomic<ncclComm_t> comm_{nullptr};
  ncclComm_t made_ = nullptr;  // NCCL may write here after its call has returned
  bool owned_ = true;
  std::atomic<bool> ended_{false};
  std::mutex mutex_;
};

}  // namespace tutti::detail::nccl
