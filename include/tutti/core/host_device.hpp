#pragma once

// Marks an inline function that both a CPU and a CUDA kernel can run.
#ifdef __CUDACC__
#define TUTTI_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define TUTTI_HOST_DEVICE inline
#endif
