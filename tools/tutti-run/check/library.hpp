#pragma once

#include <concepts>
#include <string>
#include <utility>
#include <vector>

#include <dlfcn.h>
#include <link.h>

#include "tutti-run/check/trial.hpp"

namespace tutti::detail::check {

/// A library of NVIDIA's, found at run time as a program's would be, so that tutti-run needs none to build or
/// to start. Only a trial's process loads one, and it stays until that ends.
class Library {
 public:
  /// Takes the first of `names` that is there.
  Library(const std::vector<std::string>& names, Progress& progress) : progress_{progress} {
    for (const std::string& name : names) {
      progress.set({"the loading of ", name});
      handle_ = ::dlopen(name.c_str(), RTLD_LAZY);
      if (handle_ != nullptr) return;
      error_ = ::dlerror();
      is_absent_ = error_.starts_with(name + ": cannot open shared object file");
      if (!is_absent_) return;
    }
  }

  explicit operator bool() const { return handle_ != nullptr; }
  /// Whether there is no such file, rather than one that does not load.
  [[nodiscard]] bool is_absent() const { return handle_ == nullptr && is_absent_; }
  [[nodiscard]] const std::string& error() const { return error_; }

  [[nodiscard]] std::string path() const {
    link_map* map = nullptr;
    return ::dlinfo(handle_, RTLD_DI_LINKMAP, static_cast<void*>(&map)) == 0 ? map->l_name : "";
  }

  /// Calls a function whose parameters have the types of `arguments`. An enumeration is an int.
  template <std::copyable Result = int, std::copyable... Arguments>
  Result call(const char* name, Arguments... arguments) const {
    void* const function = handle_ == nullptr ? nullptr : ::dlsym(handle_, name);
    if (function == nullptr)
      raise(ErrorKind::backend, {handle_ == nullptr ? error_ : path() + " has no " + name});
    progress_.set({name});
    return reinterpret_cast<Result (*)(Arguments...)>(function)(arguments...);
  }

  /// The number that a function such as cuDriverGetVersion gives, or 0.
  [[nodiscard]] int number(const char* name) const {
    int value = 0;
    return handle_ != nullptr && call(name, &value) == 0 ? value : 0;
  }

 private:
  Progress& progress_;
  void* handle_ = nullptr;
  std::string error_;
  bool is_absent_ = false;
};

struct Driver : Library {
  // Results of cuInit.
  static constexpr int is_a_stub = 34;
  static constexpr int no_device = 100;
  static constexpr int not_ready = 802;
  static constexpr int mismatch = 803;
  static constexpr int not_forward_compatible = 804;

  explicit Driver(Progress& progress) : Library{{"libcuda.so.1"}, progress} {}

  /// The newest CUDA that it runs, as 1000 times the major version plus 10 times the minor.
  int version = number("cuDriverGetVersion");
  int status = *this ? call("cuInit", 0U) : no_device;
  int gpus = status == 0 ? number("cuDeviceGetCount") : 0;
};

struct Runtime : Library {
  static constexpr int compute_capability_major = 75;
  static constexpr int compute_capability_minor = 76;
  static constexpr int to_device = 1;
  static constexpr int to_host = 2;

  Runtime(int driver_version, Progress& progress) : Library{names(driver_version / 1000), progress} {}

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

struct Nccl : Library {
  static constexpr int oldest_version = 21'800;
  static constexpr int int32 = 2;
  static constexpr int sum = 0;
  struct UniqueId {
    char bytes[128];
  };

  explicit Nccl(Progress& progress) : Library{{"libnccl.so.2"}, progress} {}

  template <std::copyable... Arguments>
  void expect(const char* name, Arguments... arguments) const {
    const int result = call(name, arguments...);
    if (result == 0) return;
    const char* detail = call<const char*>("ncclGetLastError", static_cast<void*>(nullptr));
    raise(ErrorKind::backend, {name, " failed: ", call<const char*>("ncclGetErrorString", result),
                               detail != nullptr && *detail != '\0' ? text({" (", detail, ")"}) : ""});
  }
};

}  // namespace tutti::detail::check
