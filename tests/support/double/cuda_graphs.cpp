// CUDA's entry points for stream capture and graphs.
#include "cuda_call.hpp"
#include "streams.hpp"

using namespace doubled;

namespace {

struct ExecutableGraph {
  using Handle = cudaGraphExec_t;
  static constexpr const char* noun = "executable graph";

  std::shared_ptr<const Graph> graph;
  TaskPtr last_launch = Task::after({});
};

template <Handled AnyGraph>
void destroy(typename AnyGraph::Handle handle) {
  require(handle != nullptr);
  handles<AnyGraph>().remove(handle);
  process().changed.notify_all();  // A communicator may be waiting for the graph to go.
}

}  // namespace

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  return cuda_call(__func__, [&] {
    const StreamPtr stream = find_stream(handle);
    require(stream->implicit_capture() == nullptr, cudaErrorStreamCaptureImplicit);
    output(status) = !stream->capture               ? cudaStreamCaptureStatusNone
                     : stream->capture->invalidated ? cudaStreamCaptureStatusInvalidated
                                                    : cudaStreamCaptureStatusActive;
  });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** /*dependencies*/,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData** /*edges*/,
#endif
                                     size_t* /*count*/) {
  if (const cudaError_t error = ::cudaStreamIsCapturing(handle, status); error != cudaSuccess) return error;
  return cuda_call(__func__, [&] {
    const StreamPtr stream = find_stream(handle);
    if (stream->capture && id != nullptr) *id = stream->capture->id;
    if (stream->capture && graph != nullptr) *graph = stream->capture->handle;
  });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  return cuda_call(__func__, [&] {
    const StreamPtr stream = find_stream(handle);
    require(stream->kind != Stream::Kind::legacy, cudaErrorStreamCaptureUnsupported);
    require(!stream->capture, cudaErrorIllegalState);
    stream->capture = std::make_shared<Capture>(Capture{stream.get(), mode});
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  return cuda_call(__func__, [&] {
    output(graph) = nullptr;
    const StreamPtr stream = find_stream(handle);
    const std::shared_ptr<Capture> capture = stream->capture;
    require(capture != nullptr, cudaErrorIllegalState);
    if (capture->origin != stream.get()) capture->invalidate(cudaErrorStreamCaptureUnmatched);
    require(capture->mode == cudaStreamCaptureModeRelaxed || capture->thread == std::this_thread::get_id(),
            cudaErrorStreamCaptureWrongThread);

    const bool spoiled = capture->invalidated;
    capture->invalidated = spoiled || !capture->graph->joins_at(stream->mark().node);
    stream->leave_capture();
    require(!spoiled, cudaErrorStreamCaptureInvalidated);
    require(!capture->invalidated, cudaErrorStreamCaptureUnjoined);
    *graph = capture->handle;
  });
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return call_without_context(__func__, [&] { std::swap(output(mode), this_thread.capture_mode); });
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph, unsigned long long flags) {
  return cudaGraphInstantiateWithFlags(executable, graph, flags);
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* executable, cudaGraph_t graph,
                                          unsigned long long /*flags*/) {
  return cuda_call(__func__, [&] {
    require(executable != nullptr && graph != nullptr);
    const ExecutableGraph instance{handles<Graph>().find(graph)};
    *executable = handles<ExecutableGraph>().add(std::make_shared<ExecutableGraph>(instance));
  });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t handle) {
  return cuda_call(__func__, [&] {
    require(executable != nullptr);
    const auto instance = handles<ExecutableGraph>().find(executable);
    const StreamPtr stream = find_stream(handle);
    if (stream->capture) stream->capture->invalidate(cudaErrorStreamCaptureUnsupported);
    // Launches of one executable graph never overlap, even on different streams.
    instance->last_launch =
        instance->graph->replay(Task::after({stream->mark().task, instance->last_launch}));
    stream->wait(Mark{instance->last_launch});
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return cuda_call(__func__, [&] { destroy<Graph>(graph); });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return cuda_call(__func__, [&] { destroy<ExecutableGraph>(executable); });
}
