#pragma once

#include <cstddef>

#include <tutti/backend/nccl/cuda.hpp>
#include <tutti/core/op.hpp>

// NCCL saturates each step of a float8_e5m2 reduction, so its maximum of 1 and infinity is 57,344. Such a
// float is the high byte of the float16 with the same value, so copies can convert it either way, and NCCL
// finds the minimum or maximum of float16 values exactly.
namespace tutti::detail::nccl {

TUTTI_FORCE_INLINE inline bool is_compared_as_float16(const Op& op) {
  return op.dtype == DType::float8_e5m2 && op.in.bytes != 0 &&
         (op.reduction == Reduction::min || op.reduction == Reduction::max);
}

inline void widen_to_float16(const Region& narrow, const Region& wide, cudaStream_t stream) {
  enqueue_copy({.to = wide.data, .width = wide.bytes}, stream);
  enqueue_copy({wide.data + 1, narrow.data, 1, narrow.bytes, 2, 1}, stream);
}

inline void narrow_from_float16(const Region& wide, const Region& narrow, cudaStream_t stream) {
  if (narrow.bytes != 0) enqueue_copy({narrow.data, wide.data + 1, 1, narrow.bytes, 1, 2}, stream);
}

}  // namespace tutti::detail::nccl
