#pragma once

#include <cstddef>
#include <exception>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include <tutti/backend/cpu/engine.hpp>
#include <tutti/backend/cpu/scheduler.hpp>
#include <tutti/backend/cpu/task_impl.hpp>
#include <tutti/os/backoff.hpp>

namespace tutti::detail::cpu {

template <TransportTraits Traits>
Engine<Traits>::Engine(std::unique_ptr<TransportType> transport)
    : transport_{std::move(transport)},
      info_{transport_->info()},
      failure_word_{transport_->failure_word()},
      scheduler_{std::make_unique<Scheduler>(*transport_)} {}

template <TransportTraits Traits>
Engine<Traits>::~Engine() = default;

template <TransportTraits Traits>
auto Engine<Traits>::connect(const Options& options, const Site& site) -> std::unique_ptr<Engine>
  requires(!Traits::has_rendezvous)
{
  return std::make_unique<Engine>(TransportType::connect(options, site));
}

template <TransportTraits Traits>
auto Engine<Traits>::connect(const JobConfig& job, const Options& options, const Site& site)
    -> std::unique_ptr<Engine>
  requires Traits::has_rendezvous
{
  return std::make_unique<Engine>(TransportType::connect(job, options, site));
}

template <TransportTraits Traits>
auto Engine<Traits>::split(const CommInfo* child, int color, const Options& options, const Site& site)
    -> std::unique_ptr<Engine> {
  scheduler_->queue().drain();
  const Op traced{.origin = origin_named<"split or new_group">(), .site = site};
  const Trace::Span span{scheduler_->trace(), traced, info_.size};
  try {
    std::unique_ptr<TransportType> transport = transport_->split(child, color, options, site);
    return transport ? std::make_unique<Engine>(std::move(transport)) : nullptr;
  } catch (const BackendError& error) {
    scheduler_->fail_for_own_error(reason_of(error));
    throw;
  }
}

template <TransportTraits Traits>
void Engine<Traits>::run(const Op& op, Stream /*stream*/) {
  scheduler_->run_one(op);
}

template <TransportTraits Traits>
void Engine<Traits>::run_all(Calls calls) {
  Scheduler::prepare(calls);
  for (const auto& call : calls) Scheduler::of(call).queue().drain();
  Scheduler::of(calls.front()).run(calls, true);
}

template <TransportTraits Traits>
void Engine<Traits>::run_rounds(const Op& op, const std::function<void(Rounds&)>& algorithm) {
  scheduler_->run_rounds(op, algorithm);
}

template <TransportTraits Traits>
void Engine<Traits>::synchronize(const Site& site) {
  scheduler_->queue().drain();
  transport_->synchronize({.origin = origin_named<"synchronize">(), .site = site});
}

template <TransportTraits Traits>
[[gnu::cold]] void Engine<Traits>::raise_failure(std::string_view what, const Site& site) const {
  transport_->check(what, site);
}

template <TransportTraits Traits>
[[gnu::cold]] void Engine<Traits>::look_for_failure() const {
  transport_->look_for_failure();
}

template <TransportTraits Traits>
[[gnu::cold]] void Engine<Traits>::fail(const Failure& failure) const {
  transport_->fail(failure);
}

/// A rank that only sent in its last call has not compared it with its peers'. Of ranks that disagree, the
/// last to make its call finds the others' at once, so the wait can be short.
template <TransportTraits Traits>
[[gnu::cold]] std::string Engine<Traits>::find_mismatch() noexcept try {
  try {
    transport_->check("", {});
    if (!scheduler_->queue().is_idle()) return {};
    const Deadline deadline{failures::mismatch_grace};
    const Op none{};
    for (Backoff backoff; !transport_->try_complete_round(none) && !deadline.passed();) backoff.pause();
    scheduler_->flush_trace();  // the transport may leave next
    if (const std::optional<Failure> failure = transport_->find_unreceived_send())
      info_.raise(failure->kind, "", {}, {failure->message});
    return {};
  } catch (const MismatchError& error) {
    const std::string_view message = error.what();
    return std::string{message.substr(0, message.rfind('\n'))};  // the last line would name a call
  }
} catch (const std::exception&) {
  return {};
}

template <TransportTraits Traits>
[[gnu::cold]] void Engine<Traits>::leave() {
  scheduler_->flush_trace();
  transport_->leave();
}

template <TransportTraits Traits>
PeerStatus Engine<Traits>::probe(int peer)
  requires Traits::can_probe
{
  scheduler_->queue().drain();
  return transport_->probe(peer);
}

template <TransportTraits Traits>
auto Engine<Traits>::shrink(const Site& site) -> std::unique_ptr<Engine>
  requires Traits::can_shrink
{
  scheduler_->queue().drain();
  return std::make_unique<Engine>(transport_->shrink(site));
}

template <TransportTraits Traits>
void Engine<Traits>::decline_shrink() const
  requires Traits::can_shrink
{
  transport_->decline_shrink();
}

template <TransportTraits Traits>
Allocation Engine<Traits>::allocate_symmetric(std::size_t bytes, const Site& site)
  requires Traits::has_symmetric_memory
{
  if (info_.size == 1) return allocate(bytes, device());
  scheduler_->queue().drain();
  const Op traced{.origin = origin_named<"allocate_symmetric">(), .site = site};
  const Trace::Span span{scheduler_->trace(), traced, info_.size};
  return transport_->allocate_symmetric(bytes, site);
}

template <TransportTraits Traits>
typename Traits::NativeHandle Engine<Traits>::native_handle() const
  requires(!std::is_void_v<typename Traits::NativeHandle>)
{
  return transport_->native_handle();
}

}  // namespace tutti::detail::cpu
