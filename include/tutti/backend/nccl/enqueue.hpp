#pragma once

#include <bit>
#include <cstddef>

#include <tutti/backend/nccl/dtype.hpp>
#include <tutti/backend/nccl/scaled_sum.hpp>
#include <tutti/core/comm_info.hpp>
#include <tutti/core/op.hpp>

// An Op as NCCL's own calls. What is only moved goes as bytes, which every NCCL can do.
namespace tutti::detail::nccl {

/// A gather, a scatter or an all-to-all as sends and receives.
inline ncclResult_t enqueue_as_transfers(Op op, const CommInfo& info, ncclComm_t comm, cudaStream_t stream) {
  const std::size_t part = part_bytes(op, info.size);
  const bool everyone = op.kind == Kind::all_to_all;
  ncclResult_t result = pncclGroupStart();
  for (int peer = 0; peer < info.size && result == ncclSuccess; ++peer) {
    const std::byte* from = op.in.data;
    std::byte* to = op.out.data;
    const bool sends = everyone || (op.kind == Kind::gather ? peer : info.rank) == op.root;
    const bool receives = everyone || (op.kind == Kind::gather ? info.rank : peer) == op.root;
    if (sends && op.kind != Kind::gather) from += to_size(peer) * part;
    if (receives && op.kind != Kind::scatter) to += to_size(peer) * part;
    if (from == to) continue;  // the root's own part, in place
    if (sends) result = ncclSend(from, part, ncclUint8, peer, comm, stream);
    if (receives && result == ncclSuccess) result = ncclRecv(to, part, ncclUint8, peer, comm, stream);
  }
  const ncclResult_t ended = pncclGroupEnd();
  return result == ncclSuccess ? ended : result;
}

/// Sends the first byte of `scratch` to `peer`, and receives the second from it.
inline ncclResult_t send_recv_byte(ncclComm_t comm, int peer, std::byte* scratch, cudaStream_t stream) {
  pncclGroupStart();
  ncclSend(scratch, 1, ncclUint8, peer, comm, stream);
  ncclRecv(scratch + 1, 1, ncclUint8, peer, comm, stream);
  return pncclGroupEnd();  // which reports their errors
}

/// `op` is contiguous. A barrier brings a byte of its own to reduce.
[[gnu::always_inline]] inline ncclResult_t enqueue(const Op& op, const CommInfo& info, ncclComm_t comm,
                                                   cudaStream_t stream) {
  const std::byte* in = op.in.data;
  std::byte* out = op.out.data;
  const std::size_t bytes = part_bytes(op, info.size);
  if (bytes == 0 && !is_transfer(op.kind)) [[unlikely]]
    return ncclSuccess;
  const std::size_t count = bytes >> std::countr_zero(size_of(op.dtype));
  switch (op.kind) {
    case Kind::all_reduce:
      if (op.kernel.scaling != nullptr) [[unlikely]]
        return enqueue_scaled_sum(op, info, comm, stream);
      return ncclAllReduce(in, out, count, native(op.dtype), native(op.reduction), comm, stream);
    case Kind::reduce:
      return ncclReduce(in, out, count, native(op.dtype), native(op.reduction), op.root, comm, stream);
    case Kind::reduce_scatter:
      return ncclReduceScatter(in, out, count, native(op.dtype), native(op.reduction), comm, stream);
    case Kind::broadcast:
      return ncclBroadcast(in != nullptr ? in : out, out, bytes, ncclUint8, op.root, comm, stream);
    case Kind::all_gather: return ncclAllGather(in, out, bytes, ncclUint8, comm, stream);
    case Kind::barrier: return ncclAllReduce(in, out, bytes, ncclUint8, ncclMax, comm, stream);
    case Kind::send: return ncclSend(in, bytes, ncclUint8, op.root, comm, stream);
    case Kind::recv: return ncclRecv(out, bytes, ncclUint8, op.root, comm, stream);
#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 28, 3)
    case Kind::all_to_all: return ncclAlltoAll(in, out, bytes, ncclUint8, comm, stream);
#endif
    // ncclGather and ncclScatter make the same sends and receives, but on copy engines and with
    // NCCL_CHECK_POINTERS=1 they need the root's buffer on every rank.
    default: return enqueue_as_transfers(op, info, comm, stream);
  }
}

}  // namespace tutti::detail::nccl
