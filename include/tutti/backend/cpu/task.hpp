#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include <tutti/backend/cpu/first_calls.hpp>
#include <tutti/backend/cpu/worker.hpp>
#include <tutti/comm/backend.hpp>

namespace tutti::detail::cpu {

/// An asynchronous launch. Its errors stay with the communicators, which have all failed. The engine has a
/// `queue_`, a `run_in_turn_` for calls, and a `worker_for` them, which is null if they must run at once.
template <Object Engine, std::semiregular Stream, Lazy Later>
class QueuedTask final : Worker<Later>::Errand {
 public:
  using Calls = std::span<const Call<Engine, Stream>>;

  void start(Calls calls) {
    Worker<Later>* worker = calls.front().engine->worker_for(calls);
    const FirstCalls::Found first = FirstCalls::before(calls);
    first_transfers_ = first.transfer ? FirstCalls::unfinished_transfers() : nullptr;
    if (first_transfers_) first_transfers_->take_ticket();
    calls_ = calls;
    tickets_.clear();
    for (const auto& call : calls) {
      Queue* queue = &call.engine->queue_;
      if (std::ranges::find(tickets_, queue, &Ticket::queue) == tickets_.end())
        tickets_.push_back({queue, queue->take_ticket()});
    }
    worker != nullptr ? worker->add(*this) : run();
    if (first.collective) synchronize();
  }

  void order(Stream /*stream*/) { synchronize(); }
  void synchronize() { tickets_.front().queue->await(tickets_.front().number + 1); }
  [[nodiscard]] bool done() const { return tickets_.front().queue->is_past(tickets_.front().number + 1); }

 private:
  struct Ticket {
    Queue* queue;
    std::uint32_t number;
  };

  void run() noexcept override {
    for (const Ticket& ticket : tickets_) ticket.queue->await(ticket.number);
    try {
      calls_.front().engine->run_in_turn_(calls_);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): whoever waits checks the communicators
    }
    if (first_transfers_) first_transfers_->finish_one();
    // The first ticket goes last, since this object may be reused as soon as that one is served.
    for (std::size_t index = tickets_.size(); index-- > 0;) tickets_[index].queue->finish_one();
  }

  Calls calls_;
  std::vector<Ticket> tickets_;
  std::shared_ptr<Queue> first_transfers_;
};

}  // namespace tutti::detail::cpu
