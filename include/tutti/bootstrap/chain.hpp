#pragma once

#include <concepts>
#include <utility>

namespace tutti::detail {

template <class Node>
concept Linked = std::same_as<decltype(Node::next), Node*>;

/// Owns a list of nodes, newest first. Every program that calls `init` compiles the store, and this costs
/// a fraction of what the standard containers would.
template <Linked Node>
class Chain {
 public:
  Chain() = default;
  Chain(const Chain&) = delete;
  Chain& operator=(const Chain&) = delete;
  ~Chain() {
    while (first_ != nullptr) delete std::exchange(first_, first_->next);
  }

  [[nodiscard]] Node* first() const { return first_; }

  Node& add() {
    Node* node = new Node{};
    node->next = std::exchange(first_, node);
    return *node;
  }

  template <std::predicate<Node&> Condition>
  void erase_if(Condition condition) {
    for (Node** link = &first_; *link != nullptr;) {
      if (condition(**link)) {
        delete std::exchange(*link, (*link)->next);
      } else {
        link = &(*link)->next;
      }
    }
  }

 private:
  Node* first_ = nullptr;
};

}  // namespace tutti::detail
