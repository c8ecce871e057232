// An ncclAllReduce that runs real NCCL's host code alone. The simulator's would also have the double move the
// data, which takes far longer.
#include <nccl.h>

#include "all_reduce_stub.hpp"
#include "support/simulator/real.hpp"

namespace bench {
const bool stub_calls_real_nccl = true;
}

// NOLINTNEXTLINE(bugprone-reserved-identifier, readability-identifier-naming): the linker's name for it
extern "C" ncclResult_t __wrap_ncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type,
                                             ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return REAL(ncclAllReduce)(in, out, count, type, op, comm, stream);
}
