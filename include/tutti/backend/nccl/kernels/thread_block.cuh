#pragma once

#ifndef __CUDACC__
#error "<tutti/nccl.cuh> needs nvcc. With a host compiler, include <tutti/nccl.hpp>"
#elif defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 700
#error "<tutti/nccl.cuh> needs compute capability 7: give nvcc -arch=sm_70 or later"
#endif

#include <cstdint>

namespace tutti::detail::nccl {

inline constexpr std::uint32_t max_threads_per_block = 512;

/// The ThreadBlock of a GPU.
struct CudaThreadBlock {
  __device__ std::uint32_t index() const { return blockIdx.x; }
  __device__ std::uint32_t thread() const { return threadIdx.x; }
  __device__ std::uint32_t threads() const { return blockDim.x; }
  __device__ void sync() const { __syncthreads(); }
  __device__ bool all(bool vote) const { return __syncthreads_and(vote ? 1 : 0) != 0; }

  __device__ std::uint64_t* shared_words() const {
    __shared__ std::uint64_t words[max_threads_per_block];
    return words;
  }

  __device__ std::uint64_t broadcast(std::uint64_t value) const {
    __shared__ std::uint64_t shared;
    if (threadIdx.x == 0) shared = value;
    __syncthreads();
    return shared;
  }

  __device__ std::uint64_t load(const std::uint64_t* word) const {
    std::uint64_t value;
    asm volatile("ld.relaxed.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
  }

  __device__ std::uint64_t acquire(const std::uint64_t* word) const {
    std::uint64_t value;
    asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(word) : "memory");
    return value;
  }

  __device__ void store(std::uint64_t* word, std::uint64_t value) const {
    asm volatile("st.relaxed.sys.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
  }

  __device__ void release(std::uint64_t* word, std::uint64_t value) const {
    asm volatile("st.release.sys.u64 [%0], %1;" : : "l"(word), "l"(value) : "memory");
  }

  /// Only for this device's own memory, as PCIe has no atomics.
  __device__ std::uint64_t fetch_or(std::uint64_t* word, std::uint64_t bits) const {
    std::uint64_t value;
    asm volatile("atom.relaxed.sys.or.b64 %0, [%1], %2;" : "=l"(value) : "l"(word), "l"(bits) : "memory");
    return value;
  }

  __device__ std::uint64_t nanoseconds() const {
    std::uint64_t value;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(value));
    return value;
  }

  __device__ void pause() const {}

  __device__ float add(float left, float right) const {
    float value;
    asm("add.rn.f32 %0, %1, %2;" : "=f"(value) : "f"(left), "f"(right));
    return value;
  }

  __device__ float multiply(float left, float right) const {
    float value;
    asm("mul.rn.f32 %0, %1, %2;" : "=f"(value) : "f"(left), "f"(right));
    return value;
  }

  __device__ float divide(float left, float right) const {
    float value;
    asm("div.rn.f32 %0, %1, %2;" : "=f"(value) : "f"(left), "f"(right));
    return value;
  }

  __device__ float from_float16(std::uint16_t bits) const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }

  __device__ std::uint16_t to_float16(float value) const {
    std::uint16_t bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
  }
};

}  // namespace tutti::detail::nccl
