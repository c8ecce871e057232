#pragma once

#include <cstddef>

#include <tutti/backend/cpu/kernels.hpp>
#include <tutti/backend/cpu/reduce.hpp>
#include <tutti/backend/cpu/scaled_sum.hpp>

namespace tutti::detail::cpu {

template <DType dtype>
void reduce(Reduction reduction, Sources sources, std::byte* out, std::byte* copy, std::size_t bytes) {
  ReduceKernel<dtype>::run(widest_vectors(), reduction, sources, out, copy, bytes);
}

template <DType dtype>
void scaled_sum(double factor, Sources sources, std::byte* out, std::byte* copy, std::size_t bytes) {
  ScaledSumKernel<dtype>::run(factor, sources, out, copy, bytes);
}

#ifdef TUTTI_IMPLEMENTATION
template void reduce<DType::int8>(Reduction, Sources, std::byte*, std::byte*, std::size_t);
template void reduce<DType::uint8>(Reduction, Sources, std::byte*, std::byte*, std::size_t);
template void reduce<DType::int32>(Reduction, Sources, std::byte*, std::byte*, std::size_t);
template void reduce<DType::uint32>(Reduction, Sources, std::byte*, std::byte*, std::size_t);
template void reduce<DType::int64>(Reduction, Sources, std::byte*, std::byte*, std::size_t);
template void reduce<DType::uint64>(Reduction, Sources, std::byte*, std::byte*, std::size_t);
template void reduce<DType::float16>(Reduction, Sources, std::byte*, std::byte*, std::size_t);
template void reduce<DType::float32>(Reduction, Sources, std::byte*, std::byte*, std::size_t);
template void reduce<DType::float64>(Reduction, Sources, std::byte*, std::byte*, std::size_t);
template void reduce<DType::bfloat16>(Reduction, Sources, std::byte*, std::byte*, std::size_t);
template void reduce<DType::float8_e4m3>(Reduction, Sources, std::byte*, std::byte*, std::size_t);
template void reduce<DType::float8_e5m2>(Reduction, Sources, std::byte*, std::byte*, std::size_t);

template void scaled_sum<DType::float16>(double, Sources, std::byte*, std::byte*, std::size_t);
template void scaled_sum<DType::float32>(double, Sources, std::byte*, std::byte*, std::size_t);
template void scaled_sum<DType::float64>(double, Sources, std::byte*, std::byte*, std::size_t);
template void scaled_sum<DType::bfloat16>(double, Sources, std::byte*, std::byte*, std::size_t);
template void scaled_sum<DType::float8_e4m3>(double, Sources, std::byte*, std::byte*, std::size_t);
template void scaled_sum<DType::float8_e5m2>(double, Sources, std::byte*, std::byte*, std::size_t);
#endif

}  // namespace tutti::detail::cpu
