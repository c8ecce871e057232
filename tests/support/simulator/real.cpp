#include "real.hpp"

#include <nccl.h>

#include <cctype>
#include <cstdlib>

#include "control.hpp"
#include "functions.hpp"

#ifndef INSTALLED_NCCL
#define INSTALLED_NCCL "libnccl.so.2"
#endif

namespace simulator {
namespace {

int refuse_cuda_call(const char* name) {
  unsupported(real_nccl().path() + " calls " + name + ", which the simulated GPU lacks");
}

const Functions& cuda_functions() {
  static const Functions& functions = *[] {
    auto* const all = new Functions;
    add_device_functions(*all);
    add_stream_functions(*all);
    add_memory_functions(*all);
    add_virtual_memory_functions(*all);
    return all;
  }();
  return functions;
}

/// Stands for ncclProxySaveOp, which hands a transfer to NCCL's proxy thread. That thread would wait for ever
/// for the transfer's kernel.
ncclResult_t skip_proxy(void* /*comm*/, void* /*transfer*/, bool* needs_proxy) {
  if (needs_proxy != nullptr) *needs_proxy = false;
  return ncclSuccess;
}

/// Stands for the start of one-sided transfers over sockets in NCCL 2.32. On a machine without GDRCopy that
/// fails too, but with a warning.
ncclResult_t decline_socket_rma() { return ncclInternalError; }

void* replace_internal(std::string_view symbol) {
  if (symbol.find('.') != symbol.npos) return nullptr;  // a part that the compiler has split off
  if (symbol.starts_with("_Z15ncclProxySaveOp")) return reinterpret_cast<void*>(skip_proxy);
  if (symbol.find("22ncclRmaSocketProxyInit") != symbol.npos)
    return reinterpret_cast<void*>(decline_socket_rma);
  return nullptr;
}

const Library* load() {
  const char* const chosen = std::getenv("TUTTI_SIMULATOR_NCCL");
  const auto* const library = new Library{chosen != nullptr && *chosen != '\0' ? chosen : INSTALLED_NCCL};

  const std::size_t found = library->redirect_functions([](const char* symbol) {
    const std::string_view name{symbol};
    return name.starts_with("cuda") && std::isupper(symbol[4]) != 0 && name.find('.') == name.npos
               ? cuda_function(symbol)
               : nullptr;
  });
  if (found == 0) {
    unsupported(library->path() +
                " is stripped, or has no CUDA runtime linked in; the library in NVIDIA's Python wheel works");
  }
  library->redirect_functions(replace_internal);

  Functions imports;
  add_environment_functions(imports);
  add_heap_functions(imports);
  add_nvml_loader(imports);
  add_polling_functions(imports);
  library->redirect_imports([&](const char* name) {
    // NCCL's calls to its own API must not reach the simulator's, which a program may export.
    return std::string_view{name}.starts_with("nccl") ? library->exported(name) : imports.find(name);
  });
  return library;
}

// Before main, so that an unusable library ends the program at once, and forks need not load it again.
[[maybe_unused]] const Library& loaded_at_start = real_nccl();

}  // namespace

void* cuda_function(const char* name) {
  void* const function = cuda_functions().find(name);
  return function != nullptr ? function : bind_name(refuse_cuda_call, name);
}

const Library& real_nccl() {
  static const Library* const library = load();
  return *library;
}

}  // namespace simulator
