#include "streams.hpp"

namespace doubled {
namespace {

struct Streams {
  std::vector<StreamPtr> all;  ///< with the destroyed ones whose work may still be pending
  std::map<int, StreamPtr> legacy;
  std::map<std::pair<std::thread::id, int>, StreamPtr> per_thread;
};

std::vector<StreamPtr>& all_streams() { return immortal<Streams>().all; }

bool wait_implicitly(const Stream& one, const Stream& other) {
  using enum Stream::Kind;
  return one.device == other.device &&
         ((one.kind == legacy && other.kind == blocking) || (one.kind == blocking && other.kind == legacy));
}

Mark start(const Launch& launch) {
  std::vector<TaskPtr> tasks;
  std::vector<Graph::NodeId> nodes;
  for (const StreamPtr& stream : launch.streams) {
    const Mark before = stream->mark();
    tasks.push_back(before.task);
    nodes.push_back(before.node);
  }
  const auto& capture = launch.streams.front()->capture;
  if (capture) return {nullptr, capture, capture->graph->add(std::move(nodes), launch.kernel)};
  return {launch.kernel.launch(std::move(tasks))};
}

}  // namespace

StreamPtr Stream::create(int device, Kind kind, int priority) {
  std::erase_if(all_streams(), [](const StreamPtr& old) { return old->destroyed && old->last_->done(); });
  return all_streams().emplace_back(std::make_shared<Stream>(device, kind, priority));
}

Capture* Stream::implicit_capture() const {
  if (kind != Kind::legacy) return nullptr;
  for (const StreamPtr& other : all_streams()) {
    if (other->capture && wait_implicitly(*this, *other)) return other->capture.get();
  }
  return nullptr;
}

std::vector<TaskPtr> Stream::predecessors() const {
  if (Capture* const disturbed = implicit_capture()) disturbed->invalidate(cudaErrorStreamCaptureImplicit);
  std::vector<TaskPtr> tasks{last_};
  for (const StreamPtr& other : all_streams()) {
    if (wait_implicitly(*this, *other) && !other->last_->done()) tasks.push_back(other->last_);
  }
  return tasks;
}

Mark Stream::mark() {
  if (!capture) return {last_ = Task::after(predecessors())};
  require(!capture->invalidated, cudaErrorStreamCaptureInvalidated);
  return {nullptr, capture, last_node_};
}

void Stream::wait(const Mark& point) {
  if (capture || !point.task) return wait_in_capture(point);
  std::vector<TaskPtr> before = predecessors();
  before.push_back(point.task);
  last_ = Task::after(before);
}

void Stream::wait_in_capture(const Mark& point) {
  if (point.task) capture->invalidate(cudaErrorStreamCaptureIsolation);
  const std::shared_ptr<Capture> source = point.capture.lock();
  require(source != nullptr);
  require(!source->invalidated, cudaErrorStreamCaptureInvalidated);
  if (kind == Kind::legacy) source->invalidate(cudaErrorStreamCaptureImplicit);
  if (capture && capture != source) capture->invalidate(cudaErrorStreamCaptureMerge);
  capture = source;
  last_node_ = capture->graph->add({last_node_, point.node});
}

void Stream::enqueue(Work work) {
  if (capture) return add_node(Kernel{std::move(work)});
  last_ = Task::after({mark().task}, std::move(work));
}

void Stream::add_node(Kernel kernel) { last_node_ = capture->graph->add({mark().node}, std::move(kernel)); }

TaskPtr Stream::pending() {
  if (capture) capture->invalidate(cudaErrorStreamCaptureUnsupported);
  return kind == Kind::legacy ? Task::after(predecessors()) : last_;
}

void Stream::leave_capture() {
  const std::shared_ptr<Capture> ended = capture;
  if (ended->invalidated) handles<Graph>().remove(ended->handle);
  for (const StreamPtr& stream : all_streams()) {
    if (stream->capture != ended) continue;
    stream->capture = nullptr;
    stream->last_node_ = Graph::root;
  }
  process().changed.notify_all();  // A communicator may be waiting for the graph to go.
}

TaskPtr Stream::pending_on(int device) {
  std::vector<TaskPtr> tasks;
  for (const StreamPtr& stream : all_streams()) {
    if (stream->device == device) tasks.push_back(stream->last_);
  }
  return Task::after(tasks);
}

StreamPtr find_stream(cudaStream_t handle, int device) {
  const bool legacy = handle == nullptr || handle == cudaStreamLegacy;
  if (!legacy && handle != cudaStreamPerThread) return handles<Stream>().find(handle);
  auto& streams = immortal<Streams>();
  StreamPtr& stream =
      legacy ? streams.legacy[device] : streams.per_thread[{std::this_thread::get_id(), device}];
  if (!stream) stream = Stream::create(device, legacy ? Stream::Kind::legacy : Stream::Kind::blocking);
  return stream;
}

void enqueue(const Launch& launch) {
  const Mark end = start(launch);
  for (const StreamPtr& stream : launch.streams) stream->wait(end);
}

void synchronize(const TaskPtr& task) {
  ++process().counters.host_syncs;
  task->wait();
}

void refuse_if_unsafe_for_capture() {
  if (this_thread.capture_mode == cudaStreamCaptureModeRelaxed) return;
  for (const StreamPtr& stream : all_streams()) {
    Capture* const capture = stream->capture.get();
    if (capture == nullptr || capture->mode == cudaStreamCaptureModeRelaxed) continue;
    const bool both_global = capture->mode == cudaStreamCaptureModeGlobal &&
                             this_thread.capture_mode == cudaStreamCaptureModeGlobal;
    if (both_global || capture->thread == std::this_thread::get_id()) {
      capture->invalidate(cudaErrorStreamCaptureUnsupported);
    }
  }
}

void refuse_if_capturing_on(int device) {
  for (const StreamPtr& stream : all_streams()) {
    if (stream->capture && stream->device == device) {
      stream->capture->invalidate(cudaErrorStreamCaptureUnsupported);
    }
  }
}

}  // namespace doubled
