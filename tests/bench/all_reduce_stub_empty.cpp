// An ncclAllReduce that does nothing.
#include <nccl.h>

#include "all_reduce_stub.hpp"

namespace bench {
const bool stub_calls_real_nccl = false;
}

// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming): the linker's name for it
extern "C" ncclResult_t __wrap_ncclAllReduce(const void*, void*, size_t, ncclDataType_t, ncclRedOp_t,
                                             ncclComm_t, cudaStream_t) {
  return ncclSuccess;
}
