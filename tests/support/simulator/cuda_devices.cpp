// Devices, contexts, kernels and errors. The current device is the double's, as it would be the program's.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include <cstdio>

#include "functions.hpp"
#include "machine.hpp"

namespace simulator {
namespace {

int runtime_attribute(cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return compute_capability() / 10;
    case cudaDevAttrComputeCapabilityMinor: return compute_capability() % 10;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return 227 << 10;
    default: return 0;
  }
}

void add_queries(Functions& cuda) {
  cuda.add_cuda("cudaDriverGetVersion", [](int* version) { *version = CUDART_VERSION; });
  cuda.add_cuda("cudaRuntimeGetVersion", [](int* version) { *version = CUDART_VERSION; });
  cuda.add_cuda("cudaGetDeviceCount", [](int* count) { return cudaGetDeviceCount(count); });
  cuda.add_cuda("cuDeviceGet", [](CUdevice* device, int ordinal) { *device = ordinal; });
  cuda.add_cuda("cudaDeviceGetPCIBusId", [](char* text, int size, int device) {
    std::snprintf(text, static_cast<std::size_t>(size), "%s", bus_id_of(machine_device(device)).c_str());
  });
  cuda.add_cuda("cudaDeviceGetByPCIBusId", [](int* device, const char* bus_id) {
    *device = machine_device_at(bus_id) - machine_device(0);
  });
  cuda.add_cuda("cuDeviceGetUuid", [](CUuuid* id, CUdevice device) {
    *id = {};
    std::snprintf(id->bytes, sizeof id->bytes, "%s", bus_id_of(machine_device(device)).c_str());
  });
  cuda.add_cuda("cudaDeviceCanAccessPeer", [](int* can, int device, int peer) { *can = device != peer; });
  cuda.add_cuda("cudaDeviceGetAttribute",
                [](int* value, cudaDeviceAttr attribute) { *value = runtime_attribute(attribute); });
  // Without virtual memory NCCL would give up its defaults: lazy connection and windows.
  cuda.add_cuda("cuDeviceGetAttribute", [](int* value, CUdevice_attribute attribute) {
    *value = attribute == CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED;
  });
  cuda.add_cuda("cudaGetDeviceProperties", [](cudaDeviceProp* properties) {
    *properties = {};
    properties->major = compute_capability() / 10;
    properties->minor = compute_capability() % 10;
    properties->multiProcessorCount = runtime_attribute(cudaDevAttrMultiProcessorCount);
    properties->totalGlobalMem = std::size_t{4} << 30;  // NCCL reserves this many addresses for each rank
  });
  cuda.add_alias("cudaGetDeviceProperties_v2", "cudaGetDeviceProperties");
}

void add_contexts(Functions& cuda) {
  cuda.add_cuda("cudaGetDevice", [](int* device) { return cudaGetDevice(device); });
  cuda.add_cuda("cudaSetDevice", [](int device) { return cudaSetDevice(device); });
  cuda.add_cuda("cuCtxGetDevice", [](CUdevice* device) { return cudaGetDevice(device); });
  cuda.add_cuda("cuCtxGetCurrent", [](std::intptr_t* context) {
    int device = 0;
    const cudaError_t status = cudaGetDevice(&device);
    *context = device + 1;
    return status;
  });
  cuda.add_cuda_no_ops({"cudaDeviceEnablePeerAccess", "cudaDeviceDisablePeerAccess", "cudaDeviceSetLimit"});
}

void add_kernels(Functions& cuda) {
  cuda.add_cuda("cudaFuncGetAttributes", [](cudaFuncAttributes* attributes) {
    attributes->sharedSizeBytes = attributes->localSizeBytes = 0;
  });
  cuda.add_cuda("cudaGetFuncBySymbol", [](const void** function, const void* symbol) { *function = symbol; });
  cuda.add_cuda_no_ops({"cudaFuncSetAttribute", "cudaLaunchKernel", "cudaLaunchKernelExC", "cuLaunchKernel",
                        "cuLaunchKernelEx"});
}

void add_errors(Functions& cuda) {
  cuda.add("cudaGetErrorString", [](cudaError_t error) { return cudaGetErrorString(error); });
  // The driver's codes that the simulated GPU returns have the numbers of the runtime's.
  cuda.add_cuda("cuGetErrorString",
                [](cudaError_t error, const char** text) { *text = cudaGetErrorString(error); });
  cuda.add_cuda("cuGetErrorName",
                [](cudaError_t error, const char** text) { *text = cudaGetErrorName(error); });
  cuda.add_cuda_no_ops({"cudaGetLastError"});
}

/// A driver of the version that the simulated GPU reports has none of the later functions.
void find_driver_function(const char* name, void** function, unsigned version,
                          cudaDriverEntryPointQueryResult* result) {
  *function = version <= CUDART_VERSION ? cuda_function(name) : nullptr;
  if (result != nullptr)
    *result = *function != nullptr ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
}

}  // namespace

void add_device_functions(Functions& cuda) {
  add_queries(cuda);
  add_contexts(cuda);
  add_kernels(cuda);
  add_errors(cuda);
  cuda.add_cuda("cudaGetDriverEntryPoint", [](const char* name, void** function, unsigned long long /*flags*/,
                                              cudaDriverEntryPointQueryResult* result) {
    find_driver_function(name, function, 0, result);
  });
  cuda.add_cuda(
      "cudaGetDriverEntryPointByVersion",
      [](const char* name, void** function, unsigned version, unsigned long long /*flags*/,
         cudaDriverEntryPointQueryResult* result) { find_driver_function(name, function, version, result); });
}

}  // namespace simulator
