// NVML, which NCCL loads with dlopen.
#include <dlfcn.h>

#include <cstdint>

#include "functions.hpp"
#include "machine.hpp"

namespace simulator {
namespace {

/// A device's handle is its number plus one. Functions return zero for success.
Functions* make_nvml() {
  using Device = std::intptr_t;
  auto* const nvml = new Functions;
  nvml->add("nvmlInit_v2", [] { return 0; });
  nvml->add("nvmlErrorString", [] { return "an error of the simulated NVML"; });
  nvml->add("nvmlDeviceGetCount_v2", [](int* count) { return *count = machine_device_count(), 0; });
  nvml->add("nvmlDeviceGetHandleByIndex", [](int index, Device* device) { return *device = index + 1, 0; });
  nvml->add("nvmlDeviceGetHandleByPciBusId",
            [](const char* bus_id, Device* device) { return *device = machine_device_at(bus_id) + 1, 0; });
  nvml->add("nvmlDeviceGetIndex",
            [](Device device, int* index) { return *index = static_cast<int>(device) - 1, 0; });
  nvml->add("nvmlDeviceGetCudaComputeCapability", [](Device /*device*/, int* major, int* minor) {
    *major = compute_capability() / 10;
    *minor = compute_capability() % 10;
    return 0;
  });
  nvml->add("nvmlDeviceGetP2PStatus",
            [](Device /*from*/, Device /*to*/, int /*kind*/, int* status) { return *status = 0; });
  return nvml;
}

/// NVML_ERROR_NOT_SUPPORTED, for every other function. NCCL then does without the answer.
int not_supported() { return 3; }

Functions* nvml() {
  static Functions* const functions = make_nvml();
  return functions;
}

}  // namespace

void add_nvml_loader(Functions& imports) {
  imports.add("dlopen", [](const char* path, int flags) -> void* {
    const bool is_nvml = path != nullptr && std::string_view{path}.starts_with("libnvidia-ml.");
    return is_nvml ? nvml() : dlopen(path, flags);
  });
  imports.add("dlsym", [](void* library, const char* name) {
    if (library != nvml()) return dlsym(library, name);
    void* const function = nvml()->find(name);
    return function != nullptr ? function : reinterpret_cast<void*>(not_supported);
  });
}

}  // namespace simulator
