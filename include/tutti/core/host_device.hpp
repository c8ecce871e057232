#pragma once

// Marks a lambda that takes vectors. The caller is compiled for their instruction set, and only if all calls
// on the way are inlined is the lambda too.
#define TUTTI_VECTORISED __attribute__((always_inline))

// Marks a function that both a CPU and a CUDA kernel can run. It is always inlined, for the same reason.
#ifdef __CUDACC__
#define TUTTI_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define TUTTI_HOST_DEVICE __attribute__((always_inline)) inline
#endif

// These enclose row kernels. nvcc warns that their instances for a CPU call host functions, though no GPU
// runs those. tutti's own build keeps the warnings, which find such a call in an instance for a GPU.
#if defined(__NVCC__) && !defined(TUTTI_WARN_OF_HOST_CALLS)
#define TUTTI_BEGIN_ROW_KERNELS _Pragma("nv_diagnostic push") _Pragma("nv_diag_suppress 20011, 20014")
#define TUTTI_END_ROW_KERNELS _Pragma("nv_diagnostic pop")
#else
#define TUTTI_BEGIN_ROW_KERNELS
#define TUTTI_END_ROW_KERNELS
#endif
