// The functions of CUDA's driver that a program can get from the runtime.
#include <cuda.h>

#include <string_view>

#include "cuda_call.hpp"

using namespace doubled;

namespace {

// A context's handle is one more than its device's number.
CUresult get_current_context(CUcontext* context) {
  if (context == nullptr) return CUDA_ERROR_INVALID_VALUE;
  *context = reinterpret_cast<CUcontext>(std::intptr_t{this_thread.has_context ? this_thread.device + 1 : 0});
  return CUDA_SUCCESS;
}

CUresult set_current_context(CUcontext context) {
  this_thread.has_context = context != nullptr;
  this_thread.device =
      context == nullptr ? 0 : static_cast<int>(reinterpret_cast<std::intptr_t>(context)) - 1;
  return CUDA_SUCCESS;
}

void* driver_function(std::string_view name) {
  if (name == "cuCtxGetCurrent") return reinterpret_cast<void*>(get_current_context);
  if (name == "cuCtxSetCurrent") return reinterpret_cast<void*>(set_current_context);
  violation("the double does not model " + std::string{name});
}

}  // namespace

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned /*version*/,
                                             unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* status) {
  return call_without_context(__func__, [&] {
    require(name != nullptr);
    output(function) = driver_function(name);
    if (status != nullptr) *status = cudaDriverEntryPointSuccess;
  });
}
