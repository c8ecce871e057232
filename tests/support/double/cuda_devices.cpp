// CUDA's entry points for devices, versions and errors.
#include <utility>

#include "cuda_call.hpp"
#include "streams.hpp"

using namespace doubled;

namespace {

void require_device(int device) { require(device >= 0 && device < device_count(), cudaErrorInvalidDevice); }

int attribute_of_every_device(cudaDeviceAttr attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return compute_capability() / 10;
    case cudaDevAttrComputeCapabilityMinor: return compute_capability() % 10;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrMaxThreadsPerBlock: return 1024;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxPitch: return INT32_MAX;
    case cudaDevAttrUnifiedAddressing:
    case cudaDevAttrStreamPrioritiesSupported: return 1;
    default: violation("the double does not model device attribute " + std::to_string(attribute));
  }
}

struct ErrorText {
  cudaError_t code;
  const char* name;
  const char* meaning;
};

#define DOUBLED_ERROR(code, meaning) {code, #code, meaning}
constexpr ErrorText error_texts[] = {
    DOUBLED_ERROR(cudaSuccess, "no error"),
    DOUBLED_ERROR(cudaErrorInvalidValue, "invalid argument"),
    DOUBLED_ERROR(cudaErrorMemoryAllocation, "out of memory"),
    DOUBLED_ERROR(cudaErrorInitializationError, "initialization error"),
    DOUBLED_ERROR(cudaErrorCudartUnloading, "the runtime is unloading"),
    DOUBLED_ERROR(cudaErrorInvalidPitchValue, "invalid pitch"),
    DOUBLED_ERROR(cudaErrorInvalidMemcpyDirection, "invalid direction of copy"),
    DOUBLED_ERROR(cudaErrorNoDevice, "there is no device"),
    DOUBLED_ERROR(cudaErrorInvalidDevice, "invalid device ordinal"),
    DOUBLED_ERROR(cudaErrorInvalidResourceHandle, "invalid resource handle"),
    DOUBLED_ERROR(cudaErrorIllegalState, "not possible in this state"),
    DOUBLED_ERROR(cudaErrorNotReady, "the work has not finished"),
    DOUBLED_ERROR(cudaErrorStreamCaptureUnsupported, "not permitted during a capture"),
    DOUBLED_ERROR(cudaErrorStreamCaptureInvalidated, "an earlier error spoiled the capture"),
    DOUBLED_ERROR(cudaErrorStreamCaptureMerge, "two captures would merge"),
    DOUBLED_ERROR(cudaErrorStreamCaptureUnmatched, "the capture began on another stream"),
    DOUBLED_ERROR(cudaErrorStreamCaptureUnjoined, "the capture has unjoined work"),
    DOUBLED_ERROR(cudaErrorStreamCaptureIsolation, "a capture would depend on uncaptured work"),
    DOUBLED_ERROR(cudaErrorStreamCaptureImplicit, "the legacy stream would depend on a capture"),
    DOUBLED_ERROR(cudaErrorCapturedEvent, "the event was last recorded in a capture"),
    DOUBLED_ERROR(cudaErrorStreamCaptureWrongThread, "the capture began on another thread"),
};
#undef DOUBLED_ERROR

ErrorText text_of(cudaError_t code) {
  for (const ErrorText& text : error_texts) {
    if (text.code == code) return text;
  }
  return {code, "unrecognized error code", "unrecognized error code"};
}

cudaError_t report_version(int* version) {
  if (version == nullptr) return this_thread.last_error = cudaErrorInvalidValue;
  *version = CUDART_VERSION;
  return cudaSuccess;
}

}  // namespace

cudaError_t cudaGetDeviceCount(int* count) {
  if (count != nullptr) *count = 0;
  return call_without_context(__func__, [&] { output(count) = device_count(); });
}

cudaError_t cudaSetDevice(int device) {
  return call_without_context(__func__, [&] {
    require_device(device);
    this_thread.device = device;
    this_thread.has_context = false;
    bind_context();
  });
}

cudaError_t cudaGetDevice(int* device) {
  return call_without_context(__func__, [&] { output(device) = this_thread.device; });
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  return call_without_context(__func__, [&] {
    require_device(device);
    output(value) = attribute_of_every_device(attribute);
  });
}

cudaError_t cudaDeviceSynchronize() {
  return cuda_call(__func__, [] {
    refuse_if_capturing_on(this_thread.device);
    refuse_if_unsafe_for_capture();
    synchronize(Stream::pending_on(this_thread.device));
  });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return cuda_call(__func__, [&] {
    if (least != nullptr) *least = least_priority;
    if (greatest != nullptr) *greatest = greatest_priority;
  });
}

cudaError_t cudaRuntimeGetVersion(int* version) { return report_version(version); }
cudaError_t cudaDriverGetVersion(int* version) { return report_version(version); }

const char* cudaGetErrorName(cudaError_t error) { return text_of(error).name; }
const char* cudaGetErrorString(cudaError_t error) { return text_of(error).meaning; }
cudaError_t cudaGetLastError() { return std::exchange(this_thread.last_error, cudaSuccess); }
