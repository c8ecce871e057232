#pragma once

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <optional>
#include <type_traits>

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <tutti/core/copy.hpp>
#include <tutti/core/error.hpp>
#include <tutti/os/fork.hpp>

// Owners for what the CUDA runtime hands out. Their destructors ignore errors, because after `main`
// the runtime may have unloaded.
namespace tutti::detail::nccl {

[[noreturn]] inline void raise_cuda(cudaError_t result, TextParts attempt) {
  cudaGetLastError();  // or the user's next check would find it
  raise(ErrorKind::backend,
        {"cannot ", text(attempt), ": ", cudaGetErrorString(result), " (", cudaGetErrorName(result), ")"});
}

inline void expect(cudaError_t result, const char* attempt) {
  if (result != cudaSuccess) [[unlikely]]
    raise_cuda(result, {attempt});
}

/// Lazy loading makes a kernel's first launch wait for all running kernels, and a pending receive may be one
/// of them. CUDA reads the variable when it starts, which can be before `init`.
inline const int eager_module_loading = ::setenv("CUDA_MODULE_LOADING", "EAGER", 0);

/// Whether this thread has chosen or used a device. The runtime says "device 0" either way.
inline bool has_context() {
  using GetCurrent = decltype(&cuCtxGetCurrent);
  static const auto get_current = [] {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    cudaGetDriverEntryPointByVersion("cuCtxGetCurrent", &function, 12000, cudaEnableDefault);
#else
    cudaGetDriverEntryPoint("cuCtxGetCurrent", &function, cudaEnableDefault);
#endif
    return reinterpret_cast<GetCurrent>(function);
  }();
  CUcontext context = nullptr;
  return get_current == nullptr || get_current(&context) != CUDA_SUCCESS || context != nullptr;
}

/// Makes a device the current one for a scope. If that fails, so does the next CUDA call, which reports it.
/// A thread that had no device keeps this one, since going back to device 0 would create a context there.
class DeviceScope {
 public:
  explicit DeviceScope(int device) {
    if (!has_context()) cudaSetDevice(device);
    switched_ =
        cudaGetDevice(&before_) == cudaSuccess && before_ != device && cudaSetDevice(device) == cudaSuccess;
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope() {
    if (switched_) cudaSetDevice(before_);
  }

 private:
  int before_ = 0;
  bool switched_ = false;
};

inline int current_device() {
  int device = 0;
  expect(cudaGetDevice(&device), "find the current CUDA device");
  return device;
}

/// Lets this thread allocate, free and poll without spoiling a stream capture, its own or another thread's.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

struct CudaDeleter {
  void operator()(cudaEvent_t event) const {
    if (!process.is_current()) return;
    const DeviceScope scope{device};
    cudaEventDestroy(event);
  }
  void operator()(cudaStream_t stream) const {
    if (!process.is_current()) return;
    const DeviceScope scope{device};
    cudaStreamDestroy(stream);
  }

  int device;
  OwningProcess process{};  ///< CUDA does not survive a fork
};

using Event = std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, CudaDeleter>;
using OwnedStream = std::unique_ptr<std::remove_pointer_t<cudaStream_t>, CudaDeleter>;

inline Event make_event() {
  cudaEvent_t event = nullptr;
  expect(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  return Event{event, CudaDeleter{current_device()}};
}

/// A stream that does not wait for the legacy one. Without a priority, it has the highest.
inline OwnedStream make_stream(std::optional<int> priority) {
  int lowest = 0;
  int highest = 0;
  expect(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "read the range of stream priorities");
  cudaStream_t stream = nullptr;
  expect(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority.value_or(highest)),
         "create a stream");
  return OwnedStream{stream, CudaDeleter{current_device()}};
}

/// Orders `later` after the work that is now on `earlier`.
inline void order_streams(cudaStream_t earlier, const Event& event, cudaStream_t later) {
  expect(cudaEventRecord(event.get(), earlier), "record an event");
  expect(cudaStreamWaitEvent(later, event.get(), 0), "make a stream wait");
}

inline bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  expect(cudaStreamIsCapturing(stream, &status), "ask whether a stream is being captured");
  return status != cudaStreamCaptureStatusNone;
}

/// False during the capture of a blocking stream, which any use of the default stream would spoil.
inline bool can_use_default_stream() {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  if (cudaStreamIsCapturing(cudaStreamLegacy, &status) == cudaSuccess) return true;
  cudaGetLastError();
  return false;
}

inline void enqueue_copy(const Copy& copy, cudaStream_t stream) {
  constexpr std::size_t widest_pitch = 0x7FFF'FFFF;  // cudaDevAttrMaxPitch
  if (copy.is_noop()) return;
  if (copy.rows > 1 && copy.from != nullptr && copy.to_pitch <= widest_pitch &&
      copy.from_pitch <= widest_pitch) {
    return expect(cudaMemcpy2DAsync(copy.to, copy.to_pitch, copy.from, copy.from_pitch, copy.width, copy.rows,
                                    cudaMemcpyDefault, stream),
                  "copy");
  }
  for (std::size_t row = 0; row < copy.rows; ++row) {
    std::byte* to = copy.to + row * copy.to_pitch;
    expect(copy.from == nullptr ? cudaMemsetAsync(to, 0, copy.width, stream)
                                : cudaMemcpyAsync(to, copy.from + row * copy.from_pitch, copy.width,
                                                  cudaMemcpyDefault, stream),
           "copy");
  }
}

/// Waits for all work on the current device as cudaDeviceSynchronize does, but spoils no stream capture.
inline cudaError_t synchronize_by_freeing() {
  void* byte = nullptr;
  if (cudaMalloc(&byte, 1) == cudaSuccess) return cudaFree(byte);
  cudaGetLastError();
  return cudaDeviceSynchronize();
}

}  // namespace tutti::detail::nccl
