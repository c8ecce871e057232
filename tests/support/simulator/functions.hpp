// The functions that real NCCL calls in place of CUDA's, NVML's and some of the C library's.
#pragma once

#include <concepts>
#include <initializer_list>
#include <map>
#include <string_view>
#include <type_traits>

#include "events.hpp"
#include "library.hpp"

namespace simulator {

template <class T>
concept CapturelessLambda =
    std::is_empty_v<T> && std::default_initializable<T> && requires(T body) { +body; };

/// What a C function can take.
template <class T>
concept CType = std::is_trivially_copyable_v<T>;

/// Functions by name. A function may leave out trailing parameters, as x86-64's calling convention allows.
class Functions {
 public:
  template <CapturelessLambda Body>
  void add(const char* name, Body body) {
    by_name_[name] = reinterpret_cast<void*>(+body);
  }

  /// A CUDA function, whose calls are reported. It returns its status, or nothing for success.
  template <CapturelessLambda Body>
  void add_cuda(const char* name, Body body) {
    Reported<Body>::name = name;
    by_name_[name] = Reported<Body>::entry_like(+body);
  }

  /// CUDA functions that are reported, do nothing and succeed.
  void add_cuda_no_ops(std::initializer_list<const char*> names) {
    for (const char* const name : names) by_name_[name] = bind_name(report_and_succeed, name);
  }

  /// Another name for a function, such as one from another version of CUDA.
  void add_alias(const char* alias, const char* name) { by_name_[alias] = by_name_.at(name); }

  [[nodiscard]] void* find(std::string_view name) const {
    const auto found = by_name_.find(name);
    return found == by_name_.end() ? nullptr : found->second;
  }

 private:
  template <CapturelessLambda Body>
  struct Reported {
    static inline const char* name = nullptr;

    template <CType... Arguments>
    static int entry(Arguments... arguments) {
      report_cuda_call(name, __builtin_return_address(0));
      if constexpr (std::is_void_v<std::invoke_result_t<Body, Arguments...>>) {
        Body{}(arguments...);
        return 0;
      } else {
        return static_cast<int>(Body{}(arguments...));
      }
    }

    template <CType... Arguments>
    static void* entry_like(auto (*)(Arguments...)) {
      return reinterpret_cast<void*>(&entry<Arguments...>);
    }
  };

  static int report_and_succeed(const char* name) {
    report_cuda_call(name, __builtin_return_address(0));
    return 0;
  }

  std::map<std::string_view, void*> by_name_;
};

void add_device_functions(Functions& cuda);
void add_stream_functions(Functions& cuda);
void add_memory_functions(Functions& cuda);
void add_virtual_memory_functions(Functions& cuda);

void add_environment_functions(Functions& imports);
void add_heap_functions(Functions& imports);
void add_nvml_loader(Functions& imports);
void add_polling_functions(Functions& imports);

/// The simulated GPU's function `name`. If there is none, one that ends in `unsupported` when it is called.
void* cuda_function(const char* name);

}  // namespace simulator
