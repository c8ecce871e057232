// What the whole double shares: one lock, the settings, and the two ways to refuse a call.
#pragma once

#include <driver_types.h>

#include <atomic>
#include <chrono>
#include <concepts>
#include <condition_variable>
#include <cstdint>
#include <initializer_list>
#include <mutex>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "counters.hpp"

namespace doubled {

/// The process's one `State`. It is never destroyed, so static destructors and workers can use it.
template <std::default_initializable State>
State& immortal() {
  static auto* const state = new State;
  return *state;
}

struct Process {
  /// Guards all of the double's state. Entry points hold it except while they wait; `Work` does not.
  std::mutex mutex;
  std::condition_variable changed;
  Counters counters;
  std::vector<int> stream_priorities;
  std::set<int> contexts;      ///< the devices that have one
  bool loads_eagerly = false;  ///< from CUDA_MODULE_LOADING, as it was at the first call
  std::atomic<const char*> fatal_call = nullptr;
  std::atomic<bool> unloaded = false;
};
inline Process& process() { return immortal<Process>(); }

/// Trivially destructible, because the main thread's locals die before static destructors run.
struct ThisThread {
  const char* call = "work on a stream";
  int device = 0;
  bool has_context = false;
  cudaError_t last_error = cudaSuccess;
  cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
  bool in_host_function = false;
};
inline thread_local ThisThread this_thread;

/// Makes the context of this thread's device current, and creates it if need be.
inline void bind_context() {
  if (!std::exchange(this_thread.has_context, true)) process().contexts.insert(this_thread.device);
}

/// A failure that the real runtime reports. The entry point returns its code.
struct CudaError {
  cudaError_t code;
};
inline void require(bool condition, cudaError_t otherwise = cudaErrorInvalidValue) {
  if (!condition) throw CudaError{otherwise};
}

/// Reports a misuse that the real libraries would not, and aborts the process.
[[noreturn]] void violation(const std::string& what);

/// Takes the lock for the entry point `call`. Throws if this process cannot use CUDA.
std::unique_lock<std::mutex> enter_runtime(const char* call);

/// Sleeps, without the lock, until `ready()`. Returns false if `limit` passes first.
template <std::predicate Ready>
bool wait_until(Ready ready, std::chrono::milliseconds limit = std::chrono::years{1}) {
  std::unique_lock lock{process().mutex, std::adopt_lock};
  const bool in_time = process().changed.wait_for(lock, limit, ready);
  lock.release();
  return in_time;
}

/// The integer in the environment variable `name`, or `fallback`.
int setting(const char* name, int fallback);
inline int device_count() { return setting("TUTTI_DOUBLE_DEVICES", 8); }
inline int compute_capability() { return setting("TUTTI_DOUBLE_SM", 90); }

/// Well-mixed bits that depend on `values` alone.
std::uint64_t mix(std::initializer_list<std::uint64_t> values);

/// The seeded random number at `position`: the same in every process.
std::uint64_t seeded(std::uint64_t position);

/// This process's next seeded random number. Threads on different devices draw different ones.
std::uint64_t draw();

}  // namespace doubled
