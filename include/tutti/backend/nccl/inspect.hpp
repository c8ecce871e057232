#pragma once

#include <tutti/backend/nccl/cuda.hpp>
#include <tutti/backend/nccl/dtype.hpp>
#include <tutti/core/comm_info.hpp>
#include <tutti/core/op.hpp>

// The checks of a call's arguments that only the GPU has.
namespace tutti::detail::nccl {

inline void expect_float8_reductions(const CommInfo& info, const Op& op, int device) {
  int major = 0;
  expect(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device),
         "read the compute capability");
  if (native(op.dtype) == ncclNumTypes || major < 9) {
    info.refuse(name_of(op), op.site,
                {"reducing ", name_of(op.dtype), " needs NCCL 2.24 and compute capability 9; this is NCCL ",
                 NCCL_MAJOR, ".", NCCL_MINOR, " and capability ", major});
  }
}

inline void expect_on_device(const CommInfo& info, const Op& op, const Region& region, const char* role,
                             int device) {
  if (region.bytes == 0) return;
  cudaPointerAttributes where{};
  expect(cudaPointerGetAttributes(&where, region.data), "look up a pointer");
  if (where.type == cudaMemoryTypeUnregistered || where.type == cudaMemoryTypeHost) {
    info.refuse(name_of(op), op.site,
                {"the ", role, " is in host memory; tutti::allocate and tutti::copy bring it to the device"});
  }
  if (where.type == cudaMemoryTypeDevice && where.device != device) {
    info.refuse(name_of(op), op.site,
                {"the ", role, " is on device ", where.device, ", but this rank uses device ", device});
  }
}

}  // namespace tutti::detail::nccl
