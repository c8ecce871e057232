#pragma once

#include <tutti/comm/backend.hpp>
#include <tutti/core/buffer.hpp>

namespace tutti::detail {

/// Whether an all-reduce of this dtype can have a Scaling.
constexpr bool is_scalable(DType dtype) {
  return dtype == DType::float16 || dtype == DType::bfloat16 || dtype == DType::float32 ||
         dtype == DType::float64;
}

/// The kernel of such a Scaling; null for other dtypes.
template <Backend B, Buffer T>
constexpr ScaledKernel scaled_kernel_for() {
  constexpr DType dtype = dtype_v<ElementOf<T>>;
  if constexpr (is_scalable(dtype)) return scaled_kernel_of<B, dtype>();
  return nullptr;
}

}  // namespace tutti::detail
