#pragma once

#include "library.hpp"

namespace simulator {

/// The installed NCCL, with its calls to CUDA and NVML redirected to the simulated GPU.
const Library& real_nccl();

}  // namespace simulator

/// Real NCCL's entry point `name`.
#define REAL(name)                                                    \
  ([] {                                                               \
    static const auto found = simulator::real_nccl().exported(#name); \
    return reinterpret_cast<decltype(&p##name)>(found);               \
  }())
