// CUDA's entry points for kernels, and for reaching the memory of other devices and processes.
#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <set>

#include "control.hpp"
#include "cuda_call.hpp"
#include "memory.hpp"
#include "streams.hpp"

using namespace doubled;

namespace {

struct PeerAccess {
  std::set<std::pair<int, int>> enabled;  ///< from a device to another
};

struct LoadedKernels {
  std::set<std::pair<int, const void*>> on_devices;
};

/// What a cudaIpcMemHandle_t holds.
struct Export {
  pid_t process;
  int file;
  std::size_t bytes;
};

int first_bus() { return setting("TUTTI_DOUBLE_FIRST_DEVICE", 0); }

void require_devices(std::initializer_list<int> devices) {
  for (const int device : devices) require(device >= 0 && device < device_count(), cudaErrorInvalidDevice);
}

/// Loads a kernel at its first use on a device, which waits for the device's work.
void load_kernel(const void* kernel) {
  auto& loaded = immortal<LoadedKernels>().on_devices;
  if (!process().loads_eagerly && loaded.emplace(this_thread.device, kernel).second) {
    Stream::pending_on(this_thread.device)->wait();
  }
}

/// Puts `file` in the place of all of an allocation's bytes.
void back_with(int file, const Region& whole) {
  whole.allocation->file = file;
  require(mmap(whole.storage, whole.size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) !=
          MAP_FAILED);
}

}  // namespace

namespace doubled {

std::byte* storage_of(const void* pointer, std::size_t bytes) {
  const std::lock_guard lock{process().mutex};
  const std::optional<Region> region = locate(pointer, bytes);
  if (!region || region->pageable()) violation("a kernel uses memory that no device can reach");
  const int owner = region->allocation->device;
  if (region->on_device() && owner != this_thread.device &&
      !immortal<PeerAccess>().enabled.contains({this_thread.device, owner})) {
    violation("a kernel uses the memory of another device without peer access");
  }
  return region->data();
}

void use_storage_addresses(void* argument, std::size_t bytes) {
  for (std::size_t offset = 0; offset + sizeof(void*) <= bytes; offset += sizeof(void*)) {
    std::byte* const word = static_cast<std::byte*>(argument) + offset;
    void* address = nullptr;
    std::memcpy(static_cast<void*>(&address), word, sizeof address);
    std::unique_lock lock{process().mutex};
    const std::size_t rest = bytes_from(address);
    lock.unlock();
    if (rest != 0) address = storage_of(address, rest);
    std::memcpy(word, static_cast<void*>(&address), sizeof address);
  }
}

}  // namespace doubled

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  return cuda_call(__func__, [&] {
    require(kernel != nullptr);
    output(attributes) = {};
    load_kernel(kernel);
  });
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 blocks, dim3 threads, void** arguments,
                             size_t /*shared_bytes*/, cudaStream_t handle) {
  return cuda_call(__func__, [&] {
    require(blocks.x != 0 && threads.x != 0);
    const StreamPtr stream = find_stream(handle);
    require(stream->device == this_thread.device, cudaErrorInvalidResourceHandle);
    load_kernel(kernel);
    const auto prepare = reinterpret_cast<HostKernel>(const_cast<void*>(kernel));
    stream->enqueue([run = prepare(blocks, threads, arguments), device = stream->device] {
      this_thread.device = device;
      run();
    });
  });
}

cudaError_t cudaDeviceGetPCIBusId(char* id, int length, int device) {
  return call_without_context(__func__, [&] {
    require_devices({device});
    std::snprintf(id, static_cast<std::size_t>(length), "%d", first_bus() + device);
  });
}

cudaError_t cudaDeviceGetByPCIBusId(int* device, const char* id) {
  return call_without_context(__func__, [&] {
    const int ordinal = std::atoi(id) - first_bus();
    require_devices({ordinal});
    output(device) = ordinal;
  });
}

cudaError_t cudaDeviceCanAccessPeer(int* answer, int device, int peer) {
  return call_without_context(__func__, [&] {
    require_devices({device, peer});
    output(answer) = device != peer ? 1 : 0;
  });
}

cudaError_t cudaDeviceGetP2PAttribute(int* value, cudaDeviceP2PAttr attribute, int device, int peer) {
  return call_without_context(__func__, [&] {
    require_devices({device, peer});
    require(device != peer, cudaErrorInvalidDevice);
    if (attribute != cudaDevP2PAttrNativeAtomicSupported)
      violation("the double does not model this attribute");
    output(value) = 1;
  });
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  return cuda_call(__func__, [&] {
    require_devices({peer});
    require(peer != this_thread.device, cudaErrorInvalidDevice);
    require(flags == 0);
    require(immortal<PeerAccess>().enabled.emplace(this_thread.device, peer).second,
            cudaErrorPeerAccessAlreadyEnabled);
  });
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* pointer) {
  return cuda_call(__func__, [&] {
    const auto allocation = allocation_at(pointer);
    require(allocation && allocation->allocator == Allocator::cuda_malloc);
    const std::optional<Region> whole = locate(pointer, allocation->storage.size());
    require(whole.has_value());
    if (allocation->file < 0) {
      const int file = memfd_create("double", MFD_CLOEXEC);
      require(write(file, whole->storage, whole->size) == static_cast<ssize_t>(whole->size));
      back_with(file, *whole);
    }
    const Export exported{getpid(), allocation->file, whole->size};
    std::memcpy(output(handle).reserved, &exported, sizeof exported);
  });
}

cudaError_t cudaIpcOpenMemHandle(void** pointer, cudaIpcMemHandle_t handle, unsigned flags) {
  return cuda_call(__func__, [&] {
    Export exported{};
    std::memcpy(&exported, handle.reserved, sizeof exported);
    require(exported.process != getpid(), cudaErrorDeviceUninitialized);
    require(flags == cudaIpcMemLazyEnablePeerAccess);
    const std::string path =
        "/proc/" + std::to_string(exported.process) + "/fd/" + std::to_string(exported.file);
    const int file = open(path.c_str(), O_RDWR | O_CLOEXEC);
    require(file >= 0 && flock(file, LOCK_SH | LOCK_NB) == 0, cudaErrorInvalidResourceHandle);
    output(pointer) = allocate(Allocator::cuda_ipc, exported.bytes);
    back_with(file, locate(*pointer, exported.bytes).value());
  });
}

cudaError_t cudaIpcCloseMemHandle(void* pointer) {
  return cuda_call(__func__, [&] { deallocate(Allocator::cuda_ipc, pointer); });
}
