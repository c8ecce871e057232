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
