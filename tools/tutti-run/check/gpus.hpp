#pragma once

#include <cstddef>
#include <span>
#include <string>
#include <vector>

#include <tutti/bootstrap/rendezvous.hpp>
#include "tutti-run/check/library.hpp"
#include "tutti-run/check/report.hpp"

// Everything here loads the driver, so it runs in a trial.
namespace tutti::detail::check {

/// Reports on the driver, the libraries and the devices. What is amiss with a library is a problem only on a
/// machine that has GPUs.
class Survey {
 public:
  Survey(Report& report, Progress& progress) : report_{report}, progress_{progress}, driver_{progress} {}

  [[nodiscard]] int gpus() const { return driver_.gpus; }

  /// `nccl_header` is the version of the nccl.h that the build found, or 0.
  void run(int nccl_header) {
    look_at_driver();
    const Runtime runtime{driver_.version, progress_};
    const bool runtime_fits = look_at(runtime);
    look_at(Nccl{progress_}, nccl_header);
    if (gpus() == 0 || !runtime_fits) return;
    for (int device = 0; device < gpus(); ++device) look_at_device(runtime, device);
    if (gpus() > 1) look_at_peers(runtime);
  }

 private:
  static std::string cuda_text(int version) { return text({version / 1000, ".", version / 10 % 100}); }

  static std::string nccl_text(int version) {
    const int major = version < 10'000 ? 1000 : 10'000;  // the code gained a digit in 2.9
    return text({version / major, ".", version % major / 100, ".", version % 100});
  }

  void lack(const char* topic, TextParts finding, TextParts remedy) {
    if (gpus() > 0) return report_.problem(topic, finding, remedy);
    Report::note(topic, finding);
  }

  void look_at_driver() {
    constexpr const char* topic = "CUDA driver";
    constexpr const char* to_get_gpus =
        "Host needs none. For Nccl, install NVIDIA's driver; start a container with --gpus all.";
    if (driver_.is_absent())
      return Report::note("GPUs", {"none: there is no CUDA driver (libcuda.so.1)"}, {to_get_gpus});
    if (!driver_) return report_.problem(topic, {driver_.error()}, {"Install NVIDIA's driver again."});
    if (driver_.status == Driver::is_a_stub) {
      return Report::note("GPUs", {"none: ", driver_.path(), " is the toolkit's stub of the driver"},
                          {"For Nccl, take its folder off LD_LIBRARY_PATH."});
    }
    const std::string finding = text({"for CUDA ", cuda_text(driver_.version), ", ", driver_.path()});
    if (driver_.status != 0 && driver_.status != Driver::no_device)
      return report_.problem(topic, {finding, ", but cuInit fails with error ", driver_.status},
                             {driver_remedy()});
    Report::fine(topic, {finding});
    const auto visible = env_string("CUDA_VISIBLE_DEVICES");
    const std::string filter = visible ? text({", with CUDA_VISIBLE_DEVICES=", in_quotes(*visible)}) : "";
    if (gpus() > 0) return Report::fine("GPUs", {gpus(), filter});
    Report::note("GPUs", {"none: the driver shows no device", filter},
                 {"Host needs none. For Nccl, ", visible ? "unset that variable, or " : "",
                  "ask for GPUs: srun --gpus, docker run --gpus all."});
  }

  [[nodiscard]] const char* driver_remedy() const {
    switch (driver_.status) {
      case Driver::not_ready: return "Start nvidia-fabricmanager, of the same version as the driver.";
      case Driver::mismatch:
        return "The library and the kernel's module differ. Reboot after an update of the driver, and take "
               "any "
               "other libcuda.so.1 off LD_LIBRARY_PATH.";
      case Driver::not_forward_compatible:
        return "This GPU cannot use the cuda-compat package. Take it off LD_LIBRARY_PATH, and update the "
               "driver.";
      default:
        return "See whether nvidia-smi works, the module nvidia-uvm is loaded and you may open /dev/nvidia*.";
    }
  }

  bool look_at(const Runtime& runtime) {
    constexpr const char* topic = "CUDA runtime";
    if (!runtime) {
      lack(topic, {runtime.is_absent() ? "there is no libcudart.so" : runtime.error()},
           {"Install the CUDA toolkit, or put the folder of its libcudart.so on LD_LIBRARY_PATH."});
      return false;
    }
    const int version = runtime.number("cudaRuntimeGetVersion");
    const std::string finding =
        text({version == 0 ? "of an unknown version" : cuda_text(version), ", ", runtime.path()});
    if (gpus() > 0 && version / 1000 > driver_.version / 1000) {
      lack(topic, {finding, ", which is too new for the driver"},
           {"Update the driver to one for CUDA ", version / 1000, ", or use a toolkit and an NCCL for CUDA ",
            driver_.version / 1000, "."});
      return false;
    }
    if (gpus() > 0 && version > driver_.version) {
      Report::note(
          topic, {finding, ", which is newer than the driver, but of the same major version"},
          {"Compile kernels for these GPUs (nvcc -arch=native): the driver cannot compile newer PTX."});
    } else {
      Report::fine(topic, {finding});
    }
    return true;
  }

  void look_at(const Nccl& nccl, int header) {
    constexpr const char* topic = "NCCL";
    if (!nccl) {
      return lack(topic, {nccl.is_absent() ? "there is no libnccl.so.2" : nccl.error()},
                  {"Install NCCL, or put the folder of its libnccl.so.2 on LD_LIBRARY_PATH."});
    }
    const int version = nccl.number("ncclGetVersion");
    const std::string finding = text({nccl_text(version), ", ", nccl.path()});
    if (version < Nccl::oldest_version) {
      lack(topic, {finding, ", but tutti needs ", nccl_text(Nccl::oldest_version), " or later"},
           {"Install a newer NCCL, and put its folder first on LD_LIBRARY_PATH."});
    } else if (version / 100 < header / 100) {
      lack(topic, {finding, ", but this build of tutti found the header of ", nccl_text(header)},
           {"Put the newer libnccl.so.2 first on LD_LIBRARY_PATH, or build with the older nccl.h."});
    } else {
      Report::fine(topic, {finding});
    }
  }

  void look_at_device(const Runtime& runtime, int device) {
    const std::string topic = text({"GPU ", device});
    char name[256]{};
    if (int handle = 0; driver_.call("cuDeviceGet", &handle, device) == 0)
      driver_.call("cuDeviceGetName", +name, int{sizeof name - 1}, handle);
    try {
      int major = 0;
      int minor = 0;
      std::size_t free = 0;
      std::size_t total = 0;
      runtime.expect("cudaDeviceGetAttribute", &major, Runtime::compute_capability_major, device);
      runtime.expect("cudaDeviceGetAttribute", &minor, Runtime::compute_capability_minor, device);
      runtime.expect("cudaSetDevice", device);
      runtime.expect("cudaMemGetInfo", &free, &total);
      Report::fine(topic.c_str(),
                   {name, ", sm_", major, minor, ", ", mebibytes(free), " free of ", mebibytes(total)});
    } catch (const BackendError& error) {
      report_.problem(topic.c_str(), {name, ": ", reason_of(error)},
                      {"See in nvidia-smi what holds it, or leave it out of CUDA_VISIBLE_DEVICES."});
    }
  }

  void look_at_peers(const Runtime& runtime) const {
    std::string gaps;
    for (int device = 0; device < gpus(); ++device) {
      std::vector<int> apart;
      for (int peer = 0; peer < gpus(); ++peer) {
        int reaches = 0;
        if (peer != device &&
            (runtime.call("cudaDeviceCanAccessPeer", &reaches, device, peer) != 0 || reaches == 0))
          apart.push_back(peer);
      }
      if (!apart.empty())
        append(gaps, {gaps.empty() ? "" : "\n", "GPU ", device, " cannot reach ", list_ranks(apart)});
    }
    if (gaps.empty()) return Report::fine("peer access", {"between all GPUs"});
    Report::note("peer access", {gaps},
                 {"NCCL goes through host memory there, which is slower. See nvidia-smi topo -m."});
  }

  Report& report_;
  Progress& progress_;
  Driver driver_;
};

/// One rank's part in a verified all-reduce on NCCL, whose ranks meet as those of `init` do.
inline void sum_on_gpu(const Options& options, int device, Progress& progress) {
  const Runtime runtime{Driver{progress}.version, progress};
  const Nccl nccl{progress};
  runtime.expect("cudaSetDevice", device);
  const JobConfig job{options};
  Nccl::UniqueId id{};
  if (job.rank == 0) nccl.expect("ncclGetUniqueId", &id);
  progress.set({"the meeting"});
  id =
      ByteReader{Rendezvous{job, Site::current()}.meet({}, bytes_of(id)).root_payload}.take<Nccl::UniqueId>();
  void* comm = nullptr;
  nccl.expect("ncclCommInitRank", &comm, job.size, id, job.rank);
  verify_sum(job.rank, job.size, [&](std::span<int> values) {
    void* const on_host = values.data();
    void* const default_stream = nullptr;
    void* buffer = nullptr;
    runtime.expect("cudaMalloc", &buffer, values.size_bytes());
    runtime.expect("cudaMemcpy", buffer, on_host, values.size_bytes(), Runtime::to_device);
    nccl.expect("ncclAllReduce", buffer, buffer, values.size(), Nccl::int32, Nccl::sum, comm, default_stream);
    runtime.expect("cudaDeviceSynchronize");
    runtime.expect("cudaMemcpy", on_host, buffer, values.size_bytes(), Runtime::to_host);
    runtime.expect("cudaFree", buffer);
  });
  nccl.expect("ncclCommDestroy", comm);
}

}  // namespace tutti::detail::check
