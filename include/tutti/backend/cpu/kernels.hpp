#pragma once

#include <cstddef>
#include <span>

#include <tutti/core/config.hpp>
#include <tutti/core/op.hpp>

namespace tutti::detail::cpu {

using Sources = std::span<const std::byte* const>;

/// The Kernel of a dtype, with the widest vectors that this processor has.
template <DType dtype>
void reduce(Reduction reduction, Sources sources, std::byte* out, std::byte* copy, std::size_t bytes);

/// The ScaledKernel of a floating-point dtype.
template <DType dtype>
void scaled_sum(double factor, Sources sources, std::byte* out, std::byte* copy, std::size_t bytes);

}  // namespace tutti::detail::cpu

#if TUTTI_DEFINITIONS
#include <tutti/backend/cpu/kernels_impl.hpp>
#endif
