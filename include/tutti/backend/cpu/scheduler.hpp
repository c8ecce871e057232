#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/backend/cpu/engine.hpp>
#include <tutti/backend/cpu/first_calls.hpp>
#include <tutti/backend/cpu/launch_queue.hpp>
#include <tutti/backend/cpu/lent_rounds.hpp>
#include <tutti/backend/cpu/order_check.hpp>
#include <tutti/backend/cpu/transport.hpp>
#include <tutti/backend/cpu/worker.hpp>
#include <tutti/comm/trace.hpp>
#include <tutti/core/failure_texts.hpp>

namespace tutti::detail::cpu {

/// Decides when, on which thread and in which order a communicator's calls reach its transport. A launch is
/// one call, or the calls of a Group, which may be on several communicators; the scheduler of its first call
/// runs it. Each communicator's collectives run in order, the communicators in the order of their ids, which
/// all ranks share, and the sends and receives advance during all waits.
///
/// A Group may also have calls of several ranks, which wait for each other. Each rank's are then a share of
/// the launch, and all but the first share run on threads of their own.
template <TransportTraits Traits>
class Engine<Traits>::Scheduler {
  static_assert(Transport<TransportType>);

 public:
  /// Which kinds of first call a launch has; see FirstCalls.
  struct FirstCallKinds {
    bool collective = false;
    bool transfer = false;
  };

  explicit Scheduler(TransportType& transport) : transport_{transport} {}

  static Scheduler& of(const Call<Engine, Stream>& call) { return *call.engine->scheduler_; }

  /// For the thread that makes a launch, before it starts.
  static FirstCallKinds prepare(Calls calls) {
    of(calls.front()).expect_allowed_thread(calls.front().op);
    FirstCallKinds firsts;
    for (const auto& call : calls) {
      if (of(call).first_calls_.add(call.op))
        (is_transfer(call.op.kind) ? firsts.transfer : firsts.collective) = true;
    }
    if (firsts.collective) FirstCalls::unfinished_transfers()->drain();
    return firsts;
  }

  [[nodiscard]] Trace* trace() const { return trace_.get(); }
  LaunchQueue& queue() { return queue_; }

  /// Null if the transport allows none, so that asynchronous launches must run at once.
  Worker* worker() {
    if constexpr (ThreadBoundTransport<TransportType>) {
      if (!transport_.allows_worker()) return nullptr;
    }
    if (!worker_) worker_ = std::make_unique<Worker>();
    return worker_.get();
  }

  /// A blocking launch of one call.
  [[gnu::always_inline]] void run_one(const Op& op) {
    prepare_blocking(op);
    try {
      const Trace::Span span{trace_.get(), op, info().size};
      if (is_transfer(op.kind)) {
        Transfer transfer = transport_.begin_transfer(op, checks_order_);
        TransferSet{{&transfer, 1}}.finish();
      } else {
        transport_.run(op);
        if (checks_order_) transport_.complete_round();
      }
      flush(op);
    } catch (const std::exception& error) {
      fail_for_own_error(error.what());
      throw;
    }
  }

  /// The same with an algorithm of the caller's.
  void run_rounds(const Op& op, const std::function<void(Rounds&)>& algorithm) {
    prepare_blocking(op);
    try {
      const Trace::Span span{trace_.get(), op, info().size};
      sources_.resize(to_size(info().size));
      LentRounds rounds{transport_.begin_rounds(op), sources_};
      algorithm(rounds);
      flush(op);
    } catch (const std::exception& error) {
      fail_for_own_error(error.what());
      throw;
    }
  }

  /// Runs a launch that is next on all of its communicators. Unless it `may_block`, the order check adds no
  /// waits: an asynchronous launch without a worker would hold up the caller's next calls.
  void run(Calls calls, bool may_block) {
    try {
      for (const auto& call : calls) call.engine->check(name_of(call.op), call.op.site);
      if constexpr (!ThreadBoundTransport<TransportType>) {
        const auto is_another_ranks = [&](const auto& call) { return of(call).world_rank_ != world_rank_; };
        if (std::ranges::any_of(calls, is_another_ranks)) [[unlikely]]
          return run_shares(calls, may_block);
      }
      const Trace::Span span{trace_.get(), calls.front().op, info().size, calls.size()};
      if (std::ranges::any_of(calls, [](const auto& call) { return of(call).checks_order_; })) [[unlikely]] {
        run_checked(calls, may_block);
      } else {
        run_overlapped(calls);
      }
    } catch (const std::exception& error) {
      for (const auto& call : calls) {  // each is left in the middle of a call
        of(call).transport_.advance_while_waiting(nullptr);
        of(call).fail_for_own_error(error.what());
      }
      throw;
    }
  }

  /// The peers must not wait for a rank that has dropped out of a call. An earlier failure stands.
  void fail_for_own_error(std::string_view reason) {
    transport_.fail(failures::cannot_go_on(info(), reason));
  }

  void flush_trace() {
    if (trace_) trace_->flush();
  }

 private:
  using Transfer = typename TransportType::Transfer;
  using TransferSet = typename TransportType::TransferSet;

  /// One rank's calls of a launch. It belongs to the scheduler of the first of them.
  struct Share final : Runnable {
    void run() noexcept override {
      try {
        of(calls.front()).run(calls, may_block);
      } catch (const std::exception&) {
        error = std::current_exception();
      }
      unfinished.finish_one();
    }

    std::vector<Call<Engine, Stream>> calls;
    bool may_block = false;
    std::exception_ptr error;
    LaunchQueue unfinished;
    std::unique_ptr<Worker> worker;  // not the scheduler's, where a later launch may be waiting for this one
  };

  [[nodiscard]] const CommInfo& info() const { return transport_.info(); }

  void expect_allowed_thread([[maybe_unused]] const Op& op) const {
    if constexpr (ThreadBoundTransport<TransportType>) transport_.expect_allowed_thread(op);
  }

  void flush([[maybe_unused]] const Op& op) {
    if constexpr (ManualProgressTransport<TransportType>) transport_.flush(op);
  }

  [[gnu::always_inline]] void prepare_blocking(const Op& op) {
    expect_allowed_thread(op);
    if (checks_order_) [[unlikely]]
      prepare_checked(op);
    queue_.drain();
    // A launch ahead may have failed since the caller's check, and left the transport inside a call.
    if (transport_.failure_word().load(std::memory_order_relaxed) != 0) [[unlikely]]
      transport_.check(name_of(op), op.site);
  }

  void prepare_checked(const Op& op) {
    if (first_calls_.add(op) && !is_transfer(op.kind)) FirstCalls::unfinished_transfers()->drain();
  }

  [[gnu::noinline]] void run_shares(Calls calls, bool may_block) {
    std::vector<Share*> shares;
    std::vector<Share*> by_world_rank;
    for (const auto& call : calls) {
      const std::size_t rank = to_size(of(call).world_rank_);
      if (rank >= by_world_rank.size()) by_world_rank.resize(rank + 1);
      Share*& share = by_world_rank[rank];
      if (share == nullptr) share = shares.emplace_back(&of(call).empty_share(may_block, !shares.empty()));
      share->calls.push_back(call);
    }

    for (Share* share : shares) share->unfinished.take_ticket();
    for (Share* share : std::span{shares}.subspan(1)) share->worker->add(*share);
    shares.front()->run();
    for (Share* share : shares) share->unfinished.drain();
    for (Share* share : shares) {
      if (share->error) std::rethrow_exception(std::exchange(share->error, nullptr));
    }
  }

  Share& empty_share(bool may_block, bool needs_worker) {
    if (!share_) share_ = std::make_shared<Share>();
    if (needs_worker && !share_->worker) share_->worker = std::make_unique<Worker>();
    share_->calls.clear();
    share_->may_block = may_block;
    share_->error = nullptr;
    return *share_;
  }

  void run_overlapped(Calls calls) {
    participants_.clear();
    transfers_.clear();
    for (const auto& call : calls) add_to_launch(of(call), call.op);
    TransferSet transfers{transfers_};
    for (Scheduler* participant : participants_) {
      participant->transport_.advance_while_waiting(&transfers);
      participant->transport_.run(participant->collectives_);
      participant->transport_.advance_while_waiting(nullptr);
    }
    transfers.finish();
    for (Scheduler* participant : participants_) participant->flush(*participant->last_op_);
  }

  void add_to_launch(Scheduler& owner, const Op& op) {
    const auto place = std::ranges::find_if(participants_, [&](const Scheduler* participant) {
      return participant == &owner || participant->info().id > owner.info().id;
    });
    if (place == participants_.end() || *place != &owner) {
      owner.collectives_.clear();
      participants_.insert(place, &owner);
    }
    owner.last_op_ = &op;
    if (is_transfer(op.kind)) {
      transfers_.push_back(owner.transport_.begin_transfer(op, false));
    } else {
      owner.collectives_.push_back(&op);
    }
  }

  void run_checked(Calls calls, bool may_block) {
    const auto run_collective = [&](const Call<Engine, Stream>& call, bool followed) {
      Scheduler& owner = of(call);
      owner.transport_.run_checked(call.op, owner.checks_order_ && followed);
      if (owner.checks_order_ && may_block) owner.transport_.complete_round();
    };
    const auto run_transfers = [&](std::uint64_t id) {
      transfers_.clear();
      for (const auto& call : calls) {
        Scheduler& owner = of(call);
        if (owner.info().id == id && is_transfer(call.op.kind))
          transfers_.push_back(owner.transport_.begin_transfer(call.op, owner.checks_order_ && may_block));
      }
      TransferSet{transfers_}.finish();
      for (const auto& call : calls) {
        if (of(call).info().id == id) of(call).flush(call.op);
      }
    };
    run_in_nccl_order(calls, run_collective, run_transfers);
  }

  TransportType& transport_;
  bool checks_order_ = transport_.checks_order();
  int world_rank_ = info().world_ranks[to_size(info().rank)];
  LaunchQueue queue_;
  std::unique_ptr<Trace> trace_ = Trace::open(transport_.info());
  FirstCalls first_calls_{transport_.info(), checks_order_};

  // The launch under way. They are members so that their storage serves the next.
  std::vector<Scheduler*> participants_;  // sorted by communicator id
  std::vector<Transfer> transfers_;       // of all participants
  std::vector<const Op*> collectives_;    // of this communicator, as is the next
  const Op* last_op_ = nullptr;
  std::vector<const std::byte*> sources_;
  std::shared_ptr<Share> share_;  // its deleter is erased, so a program without groups compiles none of it

  std::unique_ptr<Worker> worker_;
};

}  // namespace tutti::detail::cpu
