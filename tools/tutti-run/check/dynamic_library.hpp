#pragma once

#include <concepts>
#include <string>
#include <vector>

#include <dlfcn.h>
#include <link.h>

#include "probe.hpp"

namespace tutti_run {

/// A library of NVIDIA's, found at run time as a program's would be, so that tutti-run needs none to build or
/// to start. Only a probe's process loads one, and it stays until that ends.
class DynamicLibrary {
 public:
  /// Takes the first of `names` that is there.
  DynamicLibrary(const std::vector<std::string>& names, ProbeProgress& progress) : progress_{progress} {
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
  [[nodiscard]] int query(const char* name) const {
    int value = 0;
    return handle_ != nullptr && call(name, &value) == 0 ? value : 0;
  }

 private:
  ProbeProgress& progress_;
  void* handle_ = nullptr;
  std::string error_;
  bool is_absent_ = false;
};

}  // namespace tutti_run
