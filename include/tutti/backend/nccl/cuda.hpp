#pragma once

#include <cstddef>
#include <memory>
#include <optional>
#include <type_traits>

#include <cuda_runtime_api.h>

#include <tutti/comm/backend.hpp>
#include <tutti/core/copy.hpp>
#include <tutti/core/error.hpp>

// Owners for what the CUDA runtime hands out. Their destructors ignore errors, because after `main`
// the runtime may have unloaded.
namespace tutti::detail::nccl {

[[noreturn, gnu::cold]] inline void raise_cuda(cudaError_t result, Pieces attempt) {
  cudaGetLastError();  // or the user's next check would find it
  raise(Fault::backend,
        {"cannot ", text(attempt), ": ", cudaGetErrorString(result), " (", cudaGetErrorName(result), ")"});
}

inline void expect(cudaError_t result, const char* attempt) {
  if (result != cudaSuccess) [[unlikely]]
    raise_cuda(result, {attempt});
}

/// Makes a device the current one for a scope. If that fails, so does the next CUDA call, which reports it.
class DeviceScope {
 public:
  explicit DeviceScope(int device) {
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

/// Lets this thread allocate while a stream is being captured.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

struct Destroy {
  void operator()(cudaEvent_t event) const { cudaEventDestroy(event); }
  void operator()(cudaStream_t stream) const { cudaStreamDestroy(stream); }
};

using Event = std::unique_ptr<std::remove_pointer_t<cudaEvent_t>, Destroy>;
using OwnedStream = std::unique_ptr<std::remove_pointer_t<cudaStream_t>, Destroy>;

inline Event make_event() {
  cudaEvent_t event = nullptr;
  expect(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "create an event");
  return Event{event};
}

/// A stream that does not wait for the legacy one. Without a priority, it has the highest.
inline OwnedStream make_stream(std::optional<int> priority) {
  int lowest = 0;
  int highest = 0;
  expect(cudaDeviceGetStreamPriorityRange(&lowest, &highest), "read the range of stream priorities");
  cudaStream_t stream = nullptr;
  expect(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority.value_or(highest)),
         "create a stream");
  return OwnedStream{stream};
}

/// Orders `later` after the work that is now on `earlier`.
inline void order_streams(cudaStream_t earlier, const Event& event, cudaStream_t later) {
  expect(cudaEventRecord(event.get(), earlier), "record an event");
  expect(cudaStreamWaitEvent(later, event.get(), 0), "make a stream wait");
}

/// A call for a Sideline, which returns once all work on the device has finished.
inline auto device_synchronization(int device) {
  return [device] {
    cudaSetDevice(device);
    return cudaDeviceSynchronize();
  };
}

inline bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  expect(cudaStreamIsCapturing(stream, &status), "ask whether a stream is being captured");
  return status != cudaStreamCaptureStatusNone;
}

inline void enqueue_copy(const Copy& copy, cudaStream_t stream) {
  constexpr std::size_t widest_pitch = 0x7FFF'FFFF;  // cudaDevAttrMaxPitch
  if (copy.is_void()) return;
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

inline Allocation allocate_on_device(std::size_t bytes, int device) {
  if (bytes == 0) return nullptr;
  const DeviceScope scope{device};
  const RelaxedCapture relaxed;
  void* data = nullptr;
  if (const cudaError_t result = cudaMalloc(&data, bytes); result != cudaSuccess) {
    raise_cuda(result, {"allocate ", bytes, " bytes on device ", device});
  }
  // cudaFree waits until the device has finished with the memory.
  return {static_cast<std::byte*>(data), [device](std::byte* owned) {
            const DeviceScope owner{device};
            const RelaxedCapture relaxed_again;
            cudaFree(owned);
          }};
}

}  // namespace tutti::detail::nccl
