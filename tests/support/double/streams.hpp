// Streams and events: what orders work, whether it runs now or is captured into a graph.
#pragma once

#include <optional>
#include <thread>

#include "graph.hpp"
#include "handles.hpp"

namespace doubled {

class Stream;
using StreamPtr = std::shared_ptr<Stream>;

/// A capture in progress, owned by the streams that take part in it.
struct Capture {
  const Stream* origin;
  cudaStreamCaptureMode mode;
  std::thread::id thread = std::this_thread::get_id();
  std::shared_ptr<Graph> graph = std::make_shared<Graph>();
  cudaGraph_t handle = handles<Graph>().add(graph);
  bool invalidated = false;
  static inline unsigned long long begun = 0;
  unsigned long long id = ++begun;

  /// Refuses the current call, which also spoils the capture.
  [[noreturn]] void invalidate(cudaError_t error) {
    invalidated = true;
    throw CudaError{error};
  }
};

/// A point in a stream's work: a task, or else a node of a capture.
struct Mark {
  TaskPtr task;
  std::weak_ptr<Capture> capture = {};
  Graph::NodeId node = Graph::root;
};

struct Event {
  using Handle = cudaEvent_t;
  static constexpr const char* noun = "event";

  int device;
  bool timed;
  std::optional<Mark> recorded = std::nullopt;
};

class Stream {
 public:
  using Handle = cudaStream_t;
  static constexpr const char* noun = "stream";

  /// The legacy stream and a device's blocking streams wait for each other's earlier work.
  enum class Kind { legacy, blocking, non_blocking };

  /// Makes a stream that its device knows of.
  static StreamPtr create(int device, Kind kind, int priority = 0);
  Stream(int device, Kind kind, int priority) : device{device}, kind{kind}, priority{priority} {}

  /// The point after all work so far.
  Mark mark();

  /// Orders all later work after `point`. A captured point draws this stream into its capture.
  void wait(const Mark& point);

  void enqueue(Work work);

  /// Adds a node to this stream's capture.
  void add_node(Kernel kernel);

  /// What the host waits for when it synchronises with this stream.
  TaskPtr pending();

  /// Ends this stream's part in a capture, and that of all others. A spoiled capture's graph goes too.
  void leave_capture();

  /// The capture that makes this stream unusable, if it is the legacy one.
  Capture* implicit_capture() const;

  /// What the host waits for when it synchronises with `device`.
  static TaskPtr pending_on(int device);

  const int device;
  const Kind kind;
  const int priority;
  std::shared_ptr<Capture> capture;
  bool destroyed = false;

 private:
  std::vector<TaskPtr> predecessors() const;
  void wait_in_capture(const Mark& point);

  TaskPtr last_ = Task::after({});
  Graph::NodeId last_node_ = Graph::root;
};

/// The stream that `handle` names. The default streams' handles name those of `device`.
StreamPtr find_stream(cudaStream_t handle, int device = this_thread.device);

/// A kernel that takes a place on several streams, which are all in one capture or in none.
struct Launch {
  std::vector<StreamPtr> streams;
  Kernel kernel;
};

void enqueue(const Launch& launch);

/// Blocks the host until `task` is done, and counts that.
void synchronize(const TaskPtr& task);

/// Throws if a capture's mode and this thread's forbid calls such as cudaMalloc.
void refuse_if_unsafe_for_capture();

/// Throws if one of `device`'s streams is being captured.
void refuse_if_capturing_on(int device);

}  // namespace doubled
