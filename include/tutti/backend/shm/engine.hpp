#pragma once

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/backend/cpu/engine_base.hpp>
#include <tutti/backend/cpu/first_calls.hpp>
#include <tutti/backend/cpu/order_check.hpp>
#include <tutti/backend/cpu/task.hpp>
#include <tutti/backend/shm/algorithms.hpp>
#include <tutti/comm/backend.hpp>
#include <tutti/comm/trace.hpp>
#include <tutti/core/lazy.hpp>

namespace tutti::detail::shm {

using cpu::Stream;

/// One rank's end of a communicator in shared memory. See the Engine concept for its contracts.
template <Lazy Later = void>
class Engine : public cpu::EngineBase {
 public:
  using Calls = std::span<const Call<Engine, Stream>>;
  using Task = cpu::QueuedTask<Engine, Stream, Later>;

  [[gnu::cold]] Engine(const Engine* parent, CommInfo info, std::vector<int> processes, SharedMemory memory,
                       bool asks_for_check, const Site& site)
      : link_{std::move(info), std::move(processes), std::move(memory)},
        tallies_(2 * to_size(link_.info.size)) {
    Cores& cores = link_.board.notices().cores;
    cores.add_own();
    if (asks_for_check) link_.board.notices().checks.store(true);
    meet(site);
    link_.checks = link_.board.notices().checks.load();
    if (link_.checks) {
      run_ = run_one_checked;
      first_calls_.enable(link_.info.size);
    }
    link_.crowded = parent != nullptr ? parent->link_.crowded : link_.info.size > cores.count();
    link_.memory.disable_attach();
  }
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  [[gnu::cold]] ~Engine() { leave(); }

  [[gnu::cold]] static std::unique_ptr<Engine> connect(const Options& options, const Site& site);
  [[gnu::cold]] std::unique_ptr<Engine> split(const CommInfo* child, int color, const Options& options,
                                              const Site& site);
  [[gnu::cold]] std::unique_ptr<Engine> shrink(const Site& site);

  [[nodiscard]] const CommInfo& info() const { return link_.info; }

  void run(const Op& op, Stream /*stream*/ = {}) { run_(*this, op); }
  void run_on_host(const Op& op) { run(op); }

  static void run_all(Calls calls) {
    cpu::FirstCalls::before(calls);
    for (const auto& call : calls) call.engine->queue_.drain();
    calls.front().engine->run_in_turn_(calls);
  }

  void synchronize(const Site& site) {
    queue_.drain();
    check("synchronize", site);
    algorithms_.rounds.settle_in({.origin = origin_named<"synchronize">(), .site = site});
  }

  void check(std::string_view what, const Site& site) const { link_.check(what, site); }
  void look_for_failure() const { link_.look_for_deaths(); }
  void fail(const Failure& failure) const { link_.fail(failure.kind, failure.message); }
  void decline_shrink() const { link_.own_seat().resigned.store(true); }

  [[gnu::cold]] void leave() {
    if (trace_ && link_.is_own()) trace_->flush();
    link_.leave();
  }

  [[gnu::cold]] Allocation allocate_symmetric(std::size_t bytes, const Site& site);

 private:
  friend Task;
  friend cpu::FirstCalls;

  [[gnu::cold]] void meet(const Site& site);
  [[gnu::cold]] static std::unique_ptr<Engine> join(const Engine* parent, CommInfo info,
                                                    std::vector<int> processes, SharedMemory memory,
                                                    const SharedMemoryLocator& locator, bool asks_for_check,
                                                    const Site& site);
  [[gnu::cold]] std::unique_ptr<Engine> join_survivors(std::span<const int> survivors, std::size_t attempt,
                                                       const Site& site) const;
  [[nodiscard]] std::size_t place_of(int world_rank) const;
  [[nodiscard]] std::vector<int> processes_of(const CommInfo& child) const;
  std::vector<SharedMemoryLocator> gather_locators(const SharedMemory& own, Origin origin, const Site& site);

  /// What the system refuses this rank in the middle of a collective, the others must not wait for.
  template <std::invocable Step>
  std::invoke_result_t<Step> or_fail(Step step) const {
    try {
      return step();
    } catch (const BackendError& error) {
      fail_because(error);
      throw;
    }
  }

  [[gnu::cold]] void fail_because(const std::exception& error) const {
    link_.fail(ErrorKind::peer,
               text({info().who(info().rank), " of ", info().label(), " cannot go on: ", error.what()}));
  }

  cpu::Worker<Later>* worker_for(Calls /*calls*/) {
    if (!worker_) worker_ = std::make_shared<cpu::Worker<Later>>();
    return worker_.get();
  }

  static void run_one(Engine& engine, const Op& op) {
    engine.queue_.drain();
    const Trace::Span span{engine.trace_.get(), op, engine.info().size};
    if (is_transfer(op.kind)) {
      Transfer transfer = engine.begin_transfer(op);
      Transfers{{&transfer, 1}, true}.finish();
    } else {
      engine.algorithms_.run(op);
    }
  }

  static void run_one_checked(Engine& engine, const Op& op) {
    const Call<Engine, Stream> call{&engine, {}, op};
    run_all({&call, 1});
  }

  Transfer begin_transfer(const Op& op) {
    if (algorithms_.rounds.can_settle()) algorithms_.rounds.settle_in(op);
    return {link_, tallies_[2 * to_size(op.root) + (op.kind == Kind::send ? 0 : 1)], op, link_.checks};
  }

  /// Runs each communicator's collectives, in an order of communicators that all ranks share, while the
  /// sends and receives go on.
  static void run_in_turn(Calls calls) {
    Engine& first = *calls.front().engine;
    first.engines_.clear();
    first.transfers_.clear();
    try {
      if (std::ranges::any_of(calls, [](const auto& call) { return call.engine->link_.checks; })) [[unlikely]]
        return first.run_checked(calls);
      for (const auto& call : calls) first.enlist(call);
      const Trace::Span span{first.trace_.get(), calls.front().op, first.info().size, calls.size()};
      Transfers transfers{first.transfers_, first.engines_.size() == 1};
      for (Engine* engine : first.engines_) {
        engine->algorithms_.rounds.meanwhile = &transfers;
        engine->algorithms_.run(engine->collectives_);
        engine->algorithms_.rounds.meanwhile = nullptr;
      }
      transfers.finish();
    } catch (const std::exception& error) {
      for (const auto& call : calls) {  // each is left in the middle of a call
        call.engine->algorithms_.rounds.meanwhile = nullptr;
        if (!call.engine->link_.has_failed()) call.engine->fail_because(error);
      }
      throw;
    }
  }

  [[gnu::noinline]] void run_checked(Calls calls) {
    for (const auto& call : calls) call.engine->check(name_of(call.op), call.op.site);
    const Trace::Span span{trace_.get(), calls.front().op, info().size, calls.size()};
    const auto run_collective = [](const Call<Engine, Stream>& call, bool followed) {
      Engine& engine = *call.engine;
      engine.link_.checks ? engine.algorithms_.run_checked(call.op, followed)
                          : engine.algorithms_.run_alone(call.op);
    };
    const auto run_transfers = [&](std::uint64_t id) {
      transfers_.clear();
      for (const auto& call : calls) {
        if (call.engine->info().id == id && is_transfer(call.op.kind))
          transfers_.push_back(call.engine->begin_transfer(call.op));
      }
      Transfers{transfers_, true}.finish();
    };
    cpu::run_in_nccl_order(calls, run_collective, run_transfers);
  }

  void enlist(const Call<Engine, Stream>& call) {
    Engine* engine = call.engine;
    auto place = engines_.begin();
    while (place != engines_.end() && *place != engine && (*place)->info().id <= engine->info().id) ++place;
    if (place == engines_.end() || *place != engine) {
      engine->check(name_of(call.op), call.op.site);
      engine->collectives_.clear();
      engines_.insert(place, engine);
    }
    if (is_transfer(call.op.kind)) {
      transfers_.push_back(engine->begin_transfer(call.op));
    } else {
      engine->collectives_.push_back(&call.op);
    }
  }

  // Called through pointers, so that only the file that calls `init` compiles the algorithms.
  void (*run_)(Engine&, const Op&) = run_one;
  void (*run_in_turn_)(Calls) = run_in_turn;

  Link link_;
  std::unique_ptr<Trace> trace_ = Trace::open(link_.info);
  Algorithms<Later> algorithms_{link_};
  std::vector<Tally> tallies_;  // to and from each rank
  std::size_t shrinks_ = 0;

  // The launch under way. They are members so that their storage serves the next.
  std::vector<Engine*> engines_;
  std::vector<Transfer> transfers_;
  std::vector<const Op*> collectives_;

  cpu::FirstCalls first_calls_;
  cpu::Queue queue_;
  // Shared, so that a program without asynchronous calls compiles none of it.
  std::shared_ptr<cpu::Worker<Later>> worker_;
};

}  // namespace tutti::detail::shm
