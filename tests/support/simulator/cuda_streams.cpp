// Streams, events and graphs. Real NCCL's work is done as soon as it is enqueued, so its own streams and
// events are only numbers. The program's streams and graphs are the double's.
#include <cuda_runtime_api.h>

#include <atomic>
#include <cstdint>

#include "functions.hpp"

namespace simulator {
namespace {

/// Far above the double's handles.
constexpr std::uintptr_t first_own_handle = std::uintptr_t{1} << 56;

void make_handle(std::uintptr_t* handle) {
  static std::atomic<std::uintptr_t> next = first_own_handle;
  *handle = next += alignof(std::max_align_t);
}

cudaError_t find_capture(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                         cudaGraph_t* graph) {
  if (reinterpret_cast<std::uintptr_t>(stream) < first_own_handle)
    return cudaStreamGetCaptureInfo(stream, status, id, graph);
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

void add_captures(Functions& cuda) {
  cuda.add_cuda("cudaThreadExchangeStreamCaptureMode",
                [](cudaStreamCaptureMode* mode) { return cudaThreadExchangeStreamCaptureMode(mode); });
  cuda.add_cuda("cudaStreamIsCapturing", [](cudaStream_t stream, cudaStreamCaptureStatus* status) {
    return find_capture(stream, status, nullptr, nullptr);
  });
  cuda.add_cuda("cudaStreamGetCaptureInfo",
                [](cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long* id,
                   cudaGraph_t* graph) { return find_capture(stream, status, id, graph); });
  cuda.add_alias("cudaStreamGetCaptureInfo_v2", "cudaStreamGetCaptureInfo");
  cuda.add_alias("cudaStreamGetCaptureInfo_v3", "cudaStreamGetCaptureInfo");

  // Through these a graph tells NCCL that it is gone, which ncclCommDestroy and ncclCommAbort wait for.
  cuda.add_cuda("cudaUserObjectCreate", [](cudaUserObject_t* object, void* argument, cudaHostFn_t destroy,
                                           unsigned references, unsigned flags) {
    return cudaUserObjectCreate(object, argument, destroy, references, flags);
  });
  cuda.add_cuda("cudaGraphRetainUserObject",
                [](cudaGraph_t graph, cudaUserObject_t object, unsigned references, unsigned flags) {
                  return cudaGraphRetainUserObject(graph, object, references, flags);
                });

  cuda.add_cuda("cudaGraphAddEventRecordNode", [](std::uintptr_t* node) { make_handle(node); });
  cuda.add_cuda_no_ops({"cudaGraphAddDependencies", "cudaGraphAddDependencies_v2",
                        "cudaStreamUpdateCaptureDependencies", "cudaStreamUpdateCaptureDependencies_v2"});
}

}  // namespace

void add_stream_functions(Functions& cuda) {
  cuda.add_cuda("cudaStreamCreateWithFlags", [](std::uintptr_t* stream) { make_handle(stream); });
  cuda.add_cuda("cudaEventCreate", [](std::uintptr_t* event) { make_handle(event); });
  cuda.add_cuda("cudaEventCreateWithFlags", [](std::uintptr_t* event) { make_handle(event); });
  cuda.add_cuda("cudaMemPoolCreate", [](std::uintptr_t* pool) { make_handle(pool); });
  cuda.add_cuda("cudaStreamGetId", [](std::uintptr_t stream, unsigned long long* id) { *id = stream; });
  cuda.add_cuda("cudaLaunchHostFunc",
                [](cudaStream_t /*stream*/, cudaHostFn_t function, void* argument) { function(argument); });
  cuda.add_cuda_no_ops({"cudaStreamDestroy", "cudaStreamSynchronize", "cudaStreamWaitEvent",
                        "cuStreamBatchMemOp", "cudaDeviceSynchronize", "cudaEventDestroy", "cudaEventQuery",
                        "cudaEventRecord", "cudaEventSynchronize", "cudaMemPoolDestroy",
                        "cudaMemPoolSetAttribute"});
  add_captures(cuda);
}

}  // namespace simulator
