#pragma once

#include <bit>
#include <cstddef>
#include <cstdint>

#include <tutti/backend/nccl/dtype.hpp>
#include <tutti/core/comm_info.hpp>
#include <tutti/core/op.hpp>

namespace tutti::detail::nccl {

/// An all-reduce with a Scaling. NCCL takes the factor in the buffer's own dtype.
inline ncclResult_t enqueue_scaled_sum(Op op, const CommInfo& info, ncclComm_t comm, cudaStream_t stream) {
  double wide = op.kernel.scaling->factor;
  const auto bits = std::bit_cast<std::uint64_t>(wide);
  std::uint32_t single = narrow_bits(bits, float32_format);
  float16 half = wide;
  bfloat16 bf16 = wide;
  void* factor = &wide;
  if (op.dtype == DType::float32) factor = &single;
  if (op.dtype == DType::float16) factor = &half;
  if (op.dtype == DType::bfloat16) factor = &bf16;

  ncclRedOp_t scaled_sum{};
  ncclResult_t result =
      ncclRedOpCreatePreMulSum(&scaled_sum, factor, native(op.dtype), ncclScalarHostImmediate, comm);
  if (result != ncclSuccess) return result;
  const auto reduce = [&](std::size_t first, std::size_t last) {
    if (first == last || (result != ncclSuccess && result != ncclInProgress)) return;
    result = ncclAllReduce(op.in.data + first, op.out.data + first, (last - first) / size_of(op.dtype),
                           native(op.dtype), scaled_sum, comm, stream);
  };
  // On one rank NCCL 2.28.9 gives a block of threads to each 16 KiB, and loses what does not divide among
  // the blocks. A whole number of such pieces does divide, and the rest is one block's.
  const std::size_t rest = info.size == 1 ? op.in.bytes % (std::size_t{16} << 10) : 0;
  reduce(0, op.in.bytes - rest);
  reduce(op.in.bytes - rest, op.in.bytes);
  // A call has copied its operator by the time it returns, in a group too.
  const ncclResult_t destroyed = ncclRedOpDestroy(scaled_sum, comm);
  return result == ncclSuccess ? destroyed : result;
}

}  // namespace tutti::detail::nccl
