// The driver, the runtime and NCCL as `tutti-run --check` loads them: the double, with the few entry points
// that only the check uses, and with the fault that MACHINE_FAULT names. MACHINE_DRIVER is the driver's
// version.
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <nccl.h>
#include <unistd.h>

#include "support/double/process.hpp"

namespace {

bool has_fault(std::string_view name) {
  const char* fault = std::getenv("MACHINE_FAULT");
  return fault != nullptr && fault == name;
}

int current_device() {
  int device = 0;
  cudaGetDevice(&device);
  return device;
}

}  // namespace

CUresult cuInit(unsigned /*flags*/) {
  if (has_fault("driver hangs")) ::pause();
  if (has_fault("driver crashes")) std::raise(SIGKILL);
  if (has_fault("stub")) return CUDA_ERROR_STUB_LIBRARY;
  if (has_fault("no fabric manager")) return CUDA_ERROR_SYSTEM_NOT_READY;
  if (has_fault("other module")) return CUDA_ERROR_SYSTEM_DRIVER_MISMATCH;
  if (has_fault("compat")) return CUDA_ERROR_COMPAT_NOT_SUPPORTED_ON_DEVICE;
  if (has_fault("no uvm")) return CUDA_ERROR_UNKNOWN;
  return doubled::device_count() == 0 ? CUDA_ERROR_NO_DEVICE : CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = doubled::setting("MACHINE_DRIVER", 13'020);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = doubled::device_count();
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = 100 + ordinal;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  std::snprintf(name, static_cast<std::size_t>(length), "Double %d", device);
  return CUDA_SUCCESS;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = 13'020;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  *free = std::size_t{3} << 30;
  *total = std::size_t{4} << 30;
  return has_fault("full") && current_device() == 1 ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* reaches, int device, int peer) {
  *reaches = device != peer && (!has_fault("islands") || device / 2 == peer / 2) ? 1 : 0;
  return cudaSuccess;
}

ncclResult_t ncclAllReduce(const void* in, void* out, std::size_t count, ncclDataType_t dtype, ncclRedOp_t op,
                           ncclComm_t comm, cudaStream_t stream) {
  if (has_fault("link hangs")) ::pause();
  if (has_fault("link fails") && current_device() == 1) return ncclSystemError;
  if (has_fault("link loses the tail") && count > 1000) --count;
  const auto doubles = reinterpret_cast<decltype(&ncclAllReduce)>(::dlsym(RTLD_NEXT, "ncclAllReduce"));
  return doubles(in, out, count, dtype, op, comm, stream);
}
