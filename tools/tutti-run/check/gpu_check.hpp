#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include <tutti/core/ranks.hpp>
#include <tutti/os/environment.hpp>
#include "nvidia.hpp"
#include "report.hpp"

// The version code of the nccl.h that programs are compiled with. The build defines it where it has found
// NCCL.
#ifndef TUTTI_NCCL_HEADER_VERSION
#define TUTTI_NCCL_HEADER_VERSION 0
#endif

// Everything here loads the driver, so it runs in a probe.
namespace tutti_run {

/// Reports on the driver, the libraries and the devices. A missing or unfit library is a problem only on a
/// machine that has GPUs.
class GpuCheck {
 public:
  GpuCheck(Report& report, ProbeProgress& progress)
      : report_{report}, progress_{progress}, driver_{progress} {}

  [[nodiscard]] int gpus() const { return driver_.gpus; }

  void run() {
    check_driver();
    const CudaRuntime runtime{driver_.version, progress_};
    const bool runtime_fits = check_runtime(runtime);
    check_nccl(NcclLibrary{progress_});
    if (gpus() == 0 || !runtime_fits) return;
    for (int device = 0; device < gpus(); ++device) check_device(runtime, device);
    if (gpus() > 1) check_peers(runtime);
  }

 private:
  static std::string cuda_text(int version) { return text({version / 1000, ".", version / 10 % 100}); }

  static std::string nccl_text(int version) {
    const int major = version < 10'000 ? 1000 : 10'000;  // the code gained a digit in 2.9
    return text({version / major, ".", version % major / 100, ".", version % 100});
  }

  void library_problem(const char* topic, TextParts finding, TextParts remedy) {
    if (gpus() > 0) return report_.problem(topic, finding, remedy);
    Report::note(topic, finding);
  }

  void check_driver() {
    constexpr const char* topic = "CUDA driver";
    constexpr const char* to_get_gpus =
        "Host needs none. For Nccl, install NVIDIA's driver; start a container with --gpus all.";
    if (driver_.is_absent())
      return Report::note("GPUs", {"none: there is no CUDA driver (libcuda.so.1)"}, {to_get_gpus});
    if (!driver_) return report_.problem(topic, {driver_.error()}, {"Install NVIDIA's driver again."});
    if (driver_.status == CudaDriver::is_a_stub) {
      return Report::note("GPUs", {"none: ", driver_.path(), " is the toolkit's stub of the driver"},
                          {"For Nccl, take its folder off LD_LIBRARY_PATH."});
    }
    const std::string finding = text({"for CUDA ", cuda_text(driver_.version), ", ", driver_.path()});
    if (driver_.status != 0 && driver_.status != CudaDriver::no_device)
      return report_.problem(topic, {finding, ", but cuInit fails with error ", driver_.status},
                             {driver_remedy()});
    Report::ok(topic, {finding});
    const auto visible = env_string("CUDA_VISIBLE_DEVICES");
    const std::string filter = visible ? text({", with CUDA_VISIBLE_DEVICES=", in_quotes(*visible)}) : "";
    if (gpus() > 0) return Report::ok("GPUs", {gpus(), filter});
    Report::note("GPUs", {"none: the driver shows no device", filter},
                 {"Host needs none. For Nccl, ", visible ? "unset that variable, or " : "",
                  "ask for GPUs: srun --gpus, docker run --gpus all."});
  }

  [[nodiscard]] const char* driver_remedy() const {
    switch (driver_.status) {
      case CudaDriver::not_ready: return "Start nvidia-fabricmanager, of the same version as the driver.";
      case CudaDriver::mismatch:
        return "The library and the kernel's module differ. Reboot after an update of the driver, and take "
               "any "
               "other libcuda.so.1 off LD_LIBRARY_PATH.";
      case CudaDriver::not_forward_compatible:
        return "This GPU cannot use the cuda-compat package. Take it off LD_LIBRARY_PATH, and update the "
               "driver.";
      default:
        return "See whether nvidia-smi works, the module nvidia-uvm is loaded and you may open /dev/nvidia*.";
    }
  }

  bool check_runtime(const CudaRuntime& runtime) {
    constexpr const char* topic = "CUDA runtime";
    if (!runtime) {
      library_problem(
          topic, {runtime.is_absent() ? "there is no libcudart.so" : runtime.error()},
          {"Install the CUDA toolkit, or put the folder of its libcudart.so on LD_LIBRARY_PATH."});
      return false;
    }
    const int version = runtime.query("cudaRuntimeGetVersion");
    const std::string finding =
        text({version == 0 ? "of an unknown version" : cuda_text(version), ", ", runtime.path()});
    if (gpus() > 0 && version / 1000 > driver_.version / 1000) {
      library_problem(topic, {finding, ", which is too new for the driver"},
                      {"Update the driver to one for CUDA ", version / 1000,
                       ", or use a toolkit and an NCCL for CUDA ", driver_.version / 1000, "."});
      return false;
    }
    if (gpus() > 0 && version > driver_.version) {
      Report::note(
          topic, {finding, ", which is newer than the driver, but of the same major version"},
          {"Compile kernels for these GPUs (nvcc -arch=native): the driver cannot compile newer PTX."});
    } else {
      Report::ok(topic, {finding});
    }
    return true;
  }

  void check_nccl(const NcclLibrary& nccl) {
    constexpr int header = TUTTI_NCCL_HEADER_VERSION;
    constexpr const char* topic = "NCCL";
    if (!nccl) {
      return library_problem(topic, {nccl.is_absent() ? "there is no libnccl.so.2" : nccl.error()},
                             {"Install NCCL, or put the folder of its libnccl.so.2 on LD_LIBRARY_PATH."});
    }
    const int version = nccl.query("ncclGetVersion");
    const std::string finding = text({nccl_text(version), ", ", nccl.path()});
    if (version < NcclLibrary::oldest_version) {
      library_problem(topic,
                      {finding, ", but tutti needs ", nccl_text(NcclLibrary::oldest_version), " or later"},
                      {"Install a newer NCCL, and put its folder first on LD_LIBRARY_PATH."});
    } else if (version / 100 < header / 100) {
      library_problem(
          topic, {finding, ", but this build of tutti found the header of ", nccl_text(header)},
          {"Put the newer libnccl.so.2 first on LD_LIBRARY_PATH, or build with the older nccl.h."});
    } else {
      Report::ok(topic, {finding});
    }
  }

  void check_device(const CudaRuntime& runtime, int device) {
    const std::string topic = text({"GPU ", device});
    char name[256]{};
    if (int handle = 0; driver_.call("cuDeviceGet", &handle, device) == 0)
      driver_.call("cuDeviceGetName", +name, int{sizeof name - 1}, handle);
    try {
      int major = 0;
      int minor = 0;
      std::size_t free = 0;
      std::size_t total = 0;
      runtime.expect("cudaDeviceGetAttribute", &major, CudaRuntime::compute_capability_major, device);
      runtime.expect("cudaDeviceGetAttribute", &minor, CudaRuntime::compute_capability_minor, device);
      runtime.expect("cudaSetDevice", device);
      runtime.expect("cudaMemGetInfo", &free, &total);
      Report::ok(topic.c_str(),
                 {name, ", sm_", major, minor, ", ", mebibytes(free), " free of ", mebibytes(total)});
    } catch (const BackendError& error) {
      report_.problem(topic.c_str(), {name, ": ", reason_of(error)},
                      {"See in nvidia-smi what holds it, or leave it out of CUDA_VISIBLE_DEVICES."});
    }
  }

  void check_peers(const CudaRuntime& runtime) const {
    std::string gaps;
    for (int device = 0; device < gpus(); ++device) {
      std::vector<int> unreachable;
      for (int peer = 0; peer < gpus(); ++peer) {
        int reaches = 0;
        if (peer != device &&
            (runtime.call("cudaDeviceCanAccessPeer", &reaches, device, peer) != 0 || reaches == 0))
          unreachable.push_back(peer);
      }
      if (!unreachable.empty())
        append(gaps, {gaps.empty() ? "" : "\n", "GPU ", device, " cannot reach ", list_ranks(unreachable)});
    }
    if (gaps.empty()) return Report::ok("peer access", {"between all GPUs"});
    Report::note("peer access", {gaps},
                 {"NCCL goes through host memory there, which is slower. See nvidia-smi topo -m."});
  }

  Report& report_;
  ProbeProgress& progress_;
  CudaDriver driver_;
};

}  // namespace tutti_run
