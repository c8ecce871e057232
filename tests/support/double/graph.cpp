#include "graph.hpp"

namespace doubled {

TaskPtr Kernel::launch(std::vector<TaskPtr> before) const {
  if (sequence) before.push_back(sequence->last);
  TaskPtr end = Task::after(before, work);
  if (sequence) sequence->last = end;
  if (launched) launched(end);
  return end;
}

Graph::NodeId Graph::add(std::vector<NodeId> before, Kernel kernel) {
  if (kernel.sequence) {
    std::erase_if(kernel.sequence->graphs, [](const auto& graph) { return graph.expired(); });
    kernel.sequence->graphs.push_back(weak_from_this());
  }
  nodes_.push_back({std::move(before), std::move(kernel)});
  return nodes_.size() - 1;
}

bool Graph::joins_at(NodeId end) const {
  std::vector<bool> precedes_end(nodes_.size());
  precedes_end[end] = true;
  for (NodeId id = nodes_.size() - 1; id > root; --id) {
    if (precedes_end[id]) {
      for (const NodeId earlier : nodes_[id].before) precedes_end[earlier] = true;
    } else if (nodes_[id].kernel.work || nodes_[id].kernel.launched) {
      return false;
    }
  }
  return true;
}

TaskPtr Graph::replay(const TaskPtr& start) const {
  std::vector<TaskPtr> tasks{start};
  for (NodeId id = root + 1; id < nodes_.size(); ++id) {
    std::vector<TaskPtr> before;
    before.reserve(nodes_[id].before.size());
    for (const NodeId earlier : nodes_[id].before) before.push_back(tasks[earlier]);
    tasks.push_back(nodes_[id].kernel.launch(std::move(before)));
  }
  TaskPtr end = Task::after(tasks);
  if (!retained_.empty()) Task::after({end}, [kept = retained_] {});
  return end;
}

}  // namespace doubled
