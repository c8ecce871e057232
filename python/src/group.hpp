#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include <pthread.h>

#include "collective_queue.hpp"
#include "message_queue.hpp"

namespace tutti_torch {

/// The lifetime of a process group's queues. They are closed before the interpreter ends, since their threads
/// may need it, and a forked child, which lacks those threads, leaves them alone.
class Group {
 public:
  static std::shared_ptr<Group> open(const std::shared_ptr<Communicator>& comm) {
    static const int at_fork = ::pthread_atfork(nullptr, nullptr, [] { process() = new Process; });
    TORCH_CHECK(at_fork == 0, "tutti_torch cannot register its fork handler");
    auto group = std::make_shared<Group>(comm);
    const std::lock_guard lock{process()->mutex};
    std::erase_if(process()->groups, [](const auto& known) { return known->is_closed_.load(); });
    return process()->groups.emplace_back(std::move(group));
  }

  static void close_all_at_exit() {
    is_exiting = true;
    std::unique_lock lock{process()->mutex};
    const std::vector<std::shared_ptr<Group>> groups = process()->groups;
    lock.unlock();
    SignalPoll signals;
    for (const std::shared_ptr<Group>& group : groups) group->close(exit_grace, signals);
  }

  explicit Group(const std::shared_ptr<Communicator>& comm)
      : collectives_{std::make_shared<CollectiveQueue>(comm)},
        messages_{std::make_shared<MessageQueue>(comm)} {}

  [[nodiscard]] const std::shared_ptr<CollectiveQueue>& collectives() const {
    expect_usable();
    return collectives_;
  }

  [[nodiscard]] const std::shared_ptr<MessageQueue>& messages() const {
    expect_usable();
    return messages_;
  }

  void abort(const std::string& reason) const {
    if (owner_ == process()) collectives_->abort(reason);
  }

  /// Without a `grace`, each unfinished collective has its timeout.
  void close(std::optional<Milliseconds> grace, SignalPoll& signals) {
    if (owner_ != process()) return;
    const WithoutGil without_gil;
    collectives_->close(grace, signals);
    messages_->close();
    if (!SignalPoll::is_in_handler()) is_closed_ = true;
  }

 private:
  /// Never freed. It owns each group until that is closed.
  struct Process {
    std::mutex mutex;
    std::vector<std::shared_ptr<Group>> groups;
  };

  static Process*& process() {
    static auto* current = new Process;
    return current;
  }

  void expect_usable() const {
    TORCH_CHECK(owner_ == process(), "a forked child cannot use its parent's process group");
    TORCH_CHECK(
        !SignalPoll::is_in_handler(),
        "a signal handler that interrupts a wait cannot make calls of torch.distributed; let it set a flag");
  }

  const Process* owner_ = process();
  std::shared_ptr<CollectiveQueue> collectives_;
  std::shared_ptr<MessageQueue> messages_;
  std::atomic<bool> is_closed_{false};
};

}  // namespace tutti_torch
