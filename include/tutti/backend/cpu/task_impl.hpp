#pragma once

#include <algorithm>
#include <cstddef>
#include <exception>

#include <tutti/backend/cpu/engine.hpp>
#include <tutti/backend/cpu/scheduler.hpp>

namespace tutti::detail::cpu {

template <TransportTraits Traits>
void Engine<Traits>::Task::start(Calls calls) {
  Worker* worker = Scheduler::of(calls.front()).worker();
  const auto firsts = Scheduler::prepare(calls);
  first_transfers_ = firsts.transfer ? FirstCalls::unfinished_transfers() : nullptr;
  calls_ = calls;
  has_worker_ = worker != nullptr;
  tickets_.clear();
  for (const auto& call : calls) {
    LaunchQueue* queue = &Scheduler::of(call).queue();
    if (std::ranges::find(tickets_, queue, &Ticket::queue) == tickets_.end()) tickets_.push_back({queue, 0});
  }

  // Nothing below throws, as later launches would wait for these tickets for ever.
  if (first_transfers_) first_transfers_->take_ticket();
  for (Ticket& ticket : tickets_) ticket.number = ticket.queue->take_ticket();
  worker != nullptr ? worker->add(*this) : run();
  if (firsts.collective) synchronize();
}

template <TransportTraits Traits>
void Engine<Traits>::Task::synchronize() {
  tickets_.front().queue->wait_for(tickets_.front().number + 1);
}

template <TransportTraits Traits>
bool Engine<Traits>::Task::done() const {
  return tickets_.front().queue->has_reached(tickets_.front().number + 1);
}

template <TransportTraits Traits>
void Engine<Traits>::Task::run() noexcept {
  for (const Ticket& ticket : tickets_) ticket.queue->wait_for(ticket.number);
  try {
    Scheduler::of(calls_.front()).run(calls_, has_worker_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): whoever waits checks the communicators
  }
  if (first_transfers_) first_transfers_->finish_one();
  // The first ticket goes last, since this object may be reused as soon as that one has finished.
  for (std::size_t index = tickets_.size(); index-- > 0;) tickets_[index].queue->finish_one();
}

}  // namespace tutti::detail::cpu
