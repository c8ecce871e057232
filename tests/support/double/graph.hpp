// Kernels, and graphs of them that can be replayed.
#pragma once

#include <driver_types.h>

#include "task.hpp"

namespace doubled {

class Graph;

/// Kernels that run in the order of their launches, whatever their streams: a communicator's.
struct Sequence {
  TaskPtr last = Task::after({});
  std::vector<std::weak_ptr<const Graph>> graphs;  ///< those that captured one of the kernels
};

/// Whatever takes one place on a stream.
struct Kernel {
  Work work = {};
  std::shared_ptr<Sequence> sequence = nullptr;
  std::function<void(const TaskPtr&)> launched = {};  ///< is given the result of each launch

  /// Starts the work after `before`.
  TaskPtr launch(std::vector<TaskPtr> before) const;
};

class Graph : public std::enable_shared_from_this<Graph> {
 public:
  using Handle = cudaGraph_t;
  static constexpr const char* noun = "graph";

  using NodeId = std::size_t;
  static constexpr NodeId root = 0;

  NodeId add(std::vector<NodeId> before, Kernel kernel = {});

  /// Whether `end` comes after every kernel.
  bool joins_at(NodeId end) const;

  /// Launches every node, starting after `start`. The result is done when they all are.
  TaskPtr replay(const TaskPtr& start) const;

  /// Keeps `object` for as long as the graph or one of its replays lasts.
  void retain(std::shared_ptr<const void> object) { retained_.push_back(std::move(object)); }

 private:
  struct Node {
    std::vector<NodeId> before;
    Kernel kernel;
  };

  std::vector<Node> nodes_{Node{}};  // Each comes after those that it depends on.
  std::vector<std::shared_ptr<const void>> retained_;
};

}  // namespace doubled
