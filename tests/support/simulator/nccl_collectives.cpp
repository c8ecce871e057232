// NCCL's entry points for collectives, sends and receives.
#include "nccl_call.hpp"

namespace simulator {
namespace {

ncclComm_t twin_of(ncclComm_t comm) { return Pair::of(comm)->twin; }
ncclRedOp_t twin_of(ncclRedOp_t op, ncclComm_t comm) { return Pair::of(comm)->twin_operator(op); }

}  // namespace
}  // namespace simulator

using namespace simulator;

ncclResult_t pncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                       ncclScalarResidence_t residence, ncclComm_t comm) {
  return then_twin(REAL(ncclRedOpCreatePreMulSum)(op, scalar, type, residence, comm), [&] {
    ncclRedOp_t twin = ncclSum;
    const ncclResult_t result = twin_ncclRedOpCreatePreMulSum(&twin, scalar, type, residence, twin_of(comm));
    if (!failed(result)) Pair::of(comm)->add_operator(*op, twin);
    return result;
  });
}
ALIAS_OF_PROFILING_NAME(ncclRedOpCreatePreMulSum);

ncclResult_t pncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
  return then_twin(REAL(ncclRedOpDestroy)(op, comm),
                   [&] { return twin_ncclRedOpDestroy(twin_of(op, comm), twin_of(comm)); });
}
ALIAS_OF_PROFILING_NAME(ncclRedOpDestroy);

ncclResult_t pncclAllReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                            ncclComm_t comm, cudaStream_t stream) {
  return then_twin(
      REAL(ncclAllReduce)(real_address(in), real_address(out), count, type, op, comm, stream),
      [&] { return twin_ncclAllReduce(in, out, count, type, twin_of(op, comm), twin_of(comm), stream); });
}
ALIAS_OF_PROFILING_NAME(ncclAllReduce);

ncclResult_t pncclReduce(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                         int root, ncclComm_t comm, cudaStream_t stream) {
  return then_twin(
      REAL(ncclReduce)(real_address(in), real_address(out), count, type, op, root, comm, stream),
      [&] { return twin_ncclReduce(in, out, count, type, twin_of(op, comm), root, twin_of(comm), stream); });
}
ALIAS_OF_PROFILING_NAME(ncclReduce);

ncclResult_t pncclReduceScatter(const void* in, void* out, size_t count, ncclDataType_t type, ncclRedOp_t op,
                                ncclComm_t comm, cudaStream_t stream) {
  return then_twin(
      REAL(ncclReduceScatter)(real_address(in), real_address(out), count, type, op, comm, stream),
      [&] { return twin_ncclReduceScatter(in, out, count, type, twin_of(op, comm), twin_of(comm), stream); });
}
ALIAS_OF_PROFILING_NAME(ncclReduceScatter);

ncclResult_t pncclBroadcast(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                            ncclComm_t comm, cudaStream_t stream) {
  return then_twin(REAL(ncclBroadcast)(real_address(in), real_address(out), count, type, root, comm, stream),
                   [&] { return twin_ncclBroadcast(in, out, count, type, root, twin_of(comm), stream); });
}
ALIAS_OF_PROFILING_NAME(ncclBroadcast);

ncclResult_t pncclAllGather(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                            cudaStream_t stream) {
  return then_twin(REAL(ncclAllGather)(real_address(in), real_address(out), count, type, comm, stream),
                   [&] { return twin_ncclAllGather(in, out, count, type, twin_of(comm), stream); });
}
ALIAS_OF_PROFILING_NAME(ncclAllGather);

ncclResult_t pncclGather(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                         ncclComm_t comm, cudaStream_t stream) {
  return then_twin(REAL(ncclGather)(real_address(in), real_address(out), count, type, root, comm, stream),
                   [&] { return twin_ncclGather(in, out, count, type, root, twin_of(comm), stream); });
}
ALIAS_OF_PROFILING_NAME(ncclGather);

ncclResult_t pncclScatter(const void* in, void* out, size_t count, ncclDataType_t type, int root,
                          ncclComm_t comm, cudaStream_t stream) {
  return then_twin(REAL(ncclScatter)(real_address(in), real_address(out), count, type, root, comm, stream),
                   [&] { return twin_ncclScatter(in, out, count, type, root, twin_of(comm), stream); });
}
ALIAS_OF_PROFILING_NAME(ncclScatter);

ncclResult_t pncclAlltoAll(const void* in, void* out, size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  return then_twin(REAL(ncclAlltoAll)(real_address(in), real_address(out), count, type, comm, stream),
                   [&] { return twin_ncclAlltoAll(in, out, count, type, twin_of(comm), stream); });
}
ALIAS_OF_PROFILING_NAME(ncclAlltoAll);

ncclResult_t pncclSend(const void* in, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                       cudaStream_t stream) {
  return then_twin(REAL(ncclSend)(real_address(in), count, type, peer, comm, stream),
                   [&] { return twin_ncclSend(in, count, type, peer, twin_of(comm), stream); });
}
ALIAS_OF_PROFILING_NAME(ncclSend);

ncclResult_t pncclRecv(void* out, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                       cudaStream_t stream) {
  return then_twin(REAL(ncclRecv)(real_address(out), count, type, peer, comm, stream),
                   [&] { return twin_ncclRecv(out, count, type, peer, twin_of(comm), stream); });
}
ALIAS_OF_PROFILING_NAME(ncclRecv);

ncclResult_t pncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                        cudaStream_t stream) {
  return pncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}
ALIAS_OF_PROFILING_NAME(ncclBcast);
