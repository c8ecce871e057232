// What the simulator's NCCL entry points share. Each gives its call to real NCCL and then, unless that has
// refused it, to the twin. The thread's groups are open in both at once.
#pragma once

#include <concepts>

#include "pair.hpp"
#include "real.hpp"
#include "twin.hpp"

namespace simulator {

inline bool failed(ncclResult_t result) { return result != ncclSuccess && result != ncclInProgress; }

/// Notes that real NCCL has refused a call, and returns `error`.
ncclResult_t real_failed(ncclResult_t error);

/// The result of a call that real NCCL has accepted: the twin's error, else whether either is in progress.
ncclResult_t combine(ncclResult_t real, ncclResult_t twin);

/// Whether the latest failure was the twin's alone.
bool twin_failed_last();

/// Gives the twin its part of a call for which real NCCL has returned `real`.
template <std::invocable TwinCall>
ncclResult_t then_twin(ncclResult_t real, TwinCall call) {
  return failed(real) ? real_failed(real) : combine(real, call());
}

/// Runs `delivery` once the open group has finished or failed. `pair` is the communicator that tells.
void deliver_after_group(const std::shared_ptr<Pair>& pair, Delivery delivery);

/// For a communicator that the open group's end will free.
void withdraw_at_group_end(const std::shared_ptr<Pair>& pair);

/// Runs `body` in a group, so that both libraries have the call before either blocks. Real NCCL itself puts
/// a group around each call that the simulator does.
template <std::invocable Body>
ncclResult_t in_group(Body body) {
  if (const ncclResult_t started = pncclGroupStart(); failed(started)) return started;
  const ncclResult_t result = body();
  const ncclResult_t ended = pncclGroupEnd();
  return failed(result) ? result : ended;
}

/// For a split and a window's registration, which real NCCL reports as a success while they are in progress.
inline ncclResult_t without_progress(ncclResult_t result) { return failed(result) ? result : ncclSuccess; }

/// The address by which real NCCL knows `buffer`. Memory from ncclMemAlloc exists in both libraries.
void* real_address(const void* buffer);

}  // namespace simulator

/// As in NCCL, `name` is a weak alias of the same with a leading p.
#define ALIAS_OF_PROFILING_NAME(name) extern "C" [[gnu::weak, gnu::alias("p" #name)]] decltype(p##name) name
