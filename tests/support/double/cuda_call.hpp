#pragma once

#include <cuda_runtime_api.h>

#include "process.hpp"
#include "task.hpp"

namespace doubled {

/// Runs the body of the CUDA entry point `name` under the lock. A body may return its status.
template <std::invocable Body>
cudaError_t call_without_context(const char* name, Body body) {
  try {
    const auto lock = enter_runtime(name);
    if constexpr (std::is_void_v<std::invoke_result_t<Body>>) {
      body();
      return cudaSuccess;
    } else {
      return body();
    }
  } catch (const CudaError& error) {
    return this_thread.last_error = error.code;
  }
}

/// The same for an entry point that needs a context, as most do.
template <std::invocable Body>
cudaError_t cuda_call(const char* name, Body body) {
  return call_without_context(name, [&] {
    bind_context();
    return body();
  });
}

/// Where a call puts its result.
template <std::copyable Result>
Result& output(Result* pointer) {
  if (pointer == nullptr) throw CudaError{cudaErrorInvalidValue};
  return *pointer;
}

/// Work that runs a program's callback, which must not call CUDA.
inline Work host_function(cudaHostFn_t function, void* argument) {
  return [function, argument] {
    this_thread.in_host_function = true;
    function(argument);
    this_thread.in_host_function = false;
  };
}

inline constexpr int least_priority = 0;
inline constexpr int greatest_priority = -5;

}  // namespace doubled
