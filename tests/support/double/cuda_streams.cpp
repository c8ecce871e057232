// CUDA's entry points for streams and events.
#include <algorithm>

#include "cuda_call.hpp"
#include "streams.hpp"

using namespace doubled;

namespace {

/// The work that the host asks about when it queries or synchronises a stream or an event.
TaskPtr observe(cudaStream_t stream) {
  TaskPtr task = find_stream(stream)->pending();
  refuse_if_unsafe_for_capture();
  return task;
}

TaskPtr observe(cudaEvent_t event) {
  const std::optional<Mark> recorded = handles<Event>().find(event)->recorded;
  if (recorded && !recorded->task) {
    if (const auto capture = recorded->capture.lock()) capture->invalidate(cudaErrorCapturedEvent);
    throw CudaError{cudaErrorCapturedEvent};
  }
  refuse_if_unsafe_for_capture();
  return recorded ? recorded->task : Task::after({});
}

cudaError_t status_of(const TaskPtr& task) { return task->done() ? cudaSuccess : cudaErrorNotReady; }

/// An external record is a node of the graph, and records the event anew at each launch.
void record_event(cudaEvent_t handle, cudaStream_t stream, unsigned flags) {
  require(flags == cudaEventRecordDefault || flags == cudaEventRecordExternal);
  const auto event = handles<Event>().find(handle);
  const StreamPtr source = find_stream(stream);
  require(event->device == source->device, cudaErrorInvalidResourceHandle);
  if (flags == cudaEventRecordDefault) {
    event->recorded = source->mark();
    return;
  }
  require(source->capture != nullptr, cudaErrorIllegalState);
  const auto launched = [handle](const TaskPtr& task) {
    handles<Event>().find(handle)->recorded = Mark{task};
  };
  source->add_node({.launched = launched});
}

}  // namespace

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return cudaStreamCreateWithFlags(stream, cudaStreamDefault);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, least_priority);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority) {
  return cuda_call(__func__, [&] {
    require(stream != nullptr && (flags == cudaStreamDefault || flags == cudaStreamNonBlocking));
    const auto kind = flags == cudaStreamNonBlocking ? Stream::Kind::non_blocking : Stream::Kind::blocking;
    const int clamped = std::clamp(priority, greatest_priority, least_priority);
    *stream = handles<Stream>().add(Stream::create(this_thread.device, kind, clamped));
    process().stream_priorities.push_back(clamped);
  });
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  return cuda_call(__func__, [&] { output(priority) = find_stream(stream)->priority; });
}

cudaError_t cudaStreamDestroy(cudaStream_t handle) {
  return cuda_call(__func__, [&] {
    require(handle != cudaStreamLegacy && handle != cudaStreamPerThread, cudaErrorInvalidResourceHandle);
    const StreamPtr stream = handles<Stream>().remove(handle);
    stream->destroyed = true;
    if (stream->capture && stream->capture->origin == stream.get()) {
      stream->capture->invalidated = true;
      stream->leave_capture();
    }
    stream->capture = nullptr;
  });
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  return cuda_call(__func__, [&] { synchronize(observe(stream)); });
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return cuda_call(__func__, [&] { return status_of(observe(stream)); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  return cuda_call(__func__, [&] {
    if (flags != cudaEventWaitDefault) violation("the double does not model external event nodes");
    const StreamPtr waiter = find_stream(stream);
    if (const auto recorded = handles<Event>().find(event)->recorded) waiter->wait(*recorded);
  });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void* argument) {
  return cuda_call(__func__, [&] {
    require(function != nullptr);
    find_stream(stream)->enqueue(host_function(function, argument));
  });
}

cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, cudaEventDefault); }

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  return cuda_call(__func__, [&] {
    constexpr unsigned known = cudaEventBlockingSync | cudaEventDisableTiming | cudaEventInterprocess;
    require(event != nullptr && (flags & ~known) == 0);
    const bool timed = (flags & cudaEventDisableTiming) == 0;
    *event = handles<Event>().add(std::make_shared<Event>(Event{this_thread.device, timed}));
  });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return cuda_call(__func__, [&] { record_event(event, stream, cudaEventRecordDefault); });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return cuda_call(__func__, [&] { record_event(event, stream, flags); });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return cuda_call(__func__, [&] { return status_of(observe(event)); });
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return cuda_call(__func__, [&] { synchronize(observe(event)); });
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  return cuda_call(__func__, [&] {
    for (cudaEvent_t handle : {start, end}) {
      const auto event = handles<Event>().find(handle);
      require(event->timed && event->recorded, cudaErrorInvalidResourceHandle);
    }
    const TaskPtr first = observe(start);
    const TaskPtr last = observe(end);
    if (!first->done() || !last->done()) return cudaErrorNotReady;
    const std::chrono::duration<float, std::milli> elapsed = last->finished_at() - first->finished_at();
    output(milliseconds) = elapsed.count();
    return cudaSuccess;
  });
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return cuda_call(__func__, [&] { handles<Event>().remove(event); });
}
