// NCCL's entry points that query and end communicators.
#include "nccl_call.hpp"

using namespace simulator;

ncclResult_t pncclGetVersion(int* version) { return REAL(ncclGetVersion)(version); }
ALIAS_OF_PROFILING_NAME(ncclGetVersion);

const char* pncclGetErrorString(ncclResult_t result) { return REAL(ncclGetErrorString)(result); }
ALIAS_OF_PROFILING_NAME(ncclGetErrorString);

const char* pncclGetLastError(ncclComm_t comm) {
  return twin_failed_last() ? twin_ncclGetLastError(nullptr) : REAL(ncclGetLastError)(comm);
}
ALIAS_OF_PROFILING_NAME(ncclGetLastError);

ncclResult_t pncclCommCount(ncclComm_t comm, int* count) { return REAL(ncclCommCount)(comm, count); }
ALIAS_OF_PROFILING_NAME(ncclCommCount);

ncclResult_t pncclCommUserRank(ncclComm_t comm, int* rank) { return REAL(ncclCommUserRank)(comm, rank); }
ALIAS_OF_PROFILING_NAME(ncclCommUserRank);

ncclResult_t pncclCommCuDevice(ncclComm_t comm, int* device) { return REAL(ncclCommCuDevice)(comm, device); }
ALIAS_OF_PROFILING_NAME(ncclCommCuDevice);

ncclResult_t pncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const auto pair = Pair::of(comm);
  if (const ncclResult_t real = REAL(ncclCommGetAsyncError)(comm, state); failed(real))
    return real_failed(real);
  if (failed(*state)) real_failed(*state);
  if (*state == ncclSuccess && pair->twin != nullptr) {
    ncclResult_t twin_state = ncclSuccess;
    if (const ncclResult_t twin = twin_ncclCommGetAsyncError(pair->twin, &twin_state); failed(twin))
      return combine(ncclSuccess, twin);
    *state = combine(ncclSuccess, twin_state);
  }
  if (*state != ncclInProgress) pair->deliver();
  return ncclSuccess;
}
ALIAS_OF_PROFILING_NAME(ncclCommGetAsyncError);

ncclResult_t pncclCommFinalize(ncclComm_t comm) {
  return then_twin(REAL(ncclCommFinalize)(comm), [&] { return twin_ncclCommFinalize(Pair::of(comm)->twin); });
}
ALIAS_OF_PROFILING_NAME(ncclCommFinalize);

// The twin goes first, since it has the work that must finish before the connections close.
ncclResult_t pncclCommDestroy(ncclComm_t comm) {
  const auto pair = Pair::of(comm);
  if (const ncclResult_t twin = twin_ncclCommDestroy(pair->twin); failed(twin))
    return combine(ncclSuccess, twin);
  pair->withdraw();
  const ncclResult_t real = REAL(ncclCommDestroy)(comm);
  return failed(real) ? real_failed(real) : real;
}
ALIAS_OF_PROFILING_NAME(ncclCommDestroy);

// Real NCCL's abort raises its flag, and joins the thread of a non-blocking call in progress. That call's
// handles are then final.
ncclResult_t pncclCommAbort(ncclComm_t comm) {
  const auto pair = Pair::of(comm);
  return in_group([&] {
    withdraw_at_group_end(pair);
    const ncclResult_t result =
        then_twin(REAL(ncclCommAbort)(comm), [&] { return twin_ncclCommAbort(pair->twin); });
    pair->deliver();
    return result;
  });
}
ALIAS_OF_PROFILING_NAME(ncclCommAbort);
