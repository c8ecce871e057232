#pragma once

#include <algorithm>
#include <concepts>
#include <string>
#include <vector>

#include "dynamic_library.hpp"

// The few functions and constants of NVIDIA's libraries that the check uses.
namespace tutti_run {

struct CudaDriver : DynamicLibrary {
  // Results of cuInit.
  static constexpr int is_a_stub = 34;
  static constexpr int no_device = 100;
  static constexpr int not_ready = 802;
  static constexpr int mismatch = 803;
  static constexpr int not_forward_compatible = 804;

  explicit CudaDriver(ProbeProgress& progress) : DynamicLibrary{{"libcuda.so.1"}, progress} {}

  /// The newest CUDA that it runs, as 1000 times the major version plus 10 times the minor.
  int version = query("cuDriverGetVersion");
  int status = *this ? call("cuInit", 0U) : no_device;
  int gpus = status == 0 ? query("cuDeviceGetCount") : 0;
};

struct CudaRuntime : DynamicLibrary {
  static constexpr int compute_capability_major = 75;
  static constexpr int compute_capability_minor = 76;
  static constexpr int to_device = 1;
  static constexpr int to_host = 2;

  CudaRuntime(int driver_version, ProbeProgress& progress)
      : DynamicLibrary{names(driver_version / 1000), progress} {}

  template <std::copyable... Arguments>
  void expect(const char* name, Arguments... arguments) const {
    if (const int result = call(name, arguments...); result != 0)
      raise(ErrorKind::backend, {name, " failed: ", call<const char*>("cudaGetErrorString", result)});
  }

 private:
  /// The one that a build would link, else the newest that the driver runs, else any.
  static std::vector<std::string> names(int driver_major) {
    std::vector<std::string> all{"libcudart.so"};
    const auto add = [&all](int major) {
      all.push_back(text({"libcudart.so.", major, major == 11 ? ".0" : ""}));
    };
    for (int major = driver_major; major >= 11; --major) add(major);
    for (int major = std::max(driver_major + 1, 11); major <= 16; ++major) add(major);
    return all;
  }
};

struct NcclLibrary : DynamicLibrary {
  static constexpr int oldest_version = 21'800;
  static constexpr int int32 = 2;
  static constexpr int sum = 0;
  struct UniqueId {
    char bytes[128];
  };

  explicit NcclLibrary(ProbeProgress& progress) : DynamicLibrary{{"libnccl.so.2"}, progress} {}

  template <std::copyable... Arguments>
  void expect(const char* name, Arguments... arguments) const {
    const int result = call(name, arguments...);
    if (result == 0) return;
    const char* reason = call<const char*>("ncclGetLastError", static_cast<void*>(nullptr));
    raise(ErrorKind::backend, {name, " failed: ", call<const char*>("ncclGetErrorString", result),
                               reason != nullptr && *reason != '\0' ? text({" (", reason, ")"}) : ""});
  }
};

}  // namespace tutti_run
