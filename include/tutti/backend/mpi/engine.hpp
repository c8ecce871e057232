#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <exception>
#include <memory>
#include <mutex>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/backend/cpu/engine_base.hpp>
#include <tutti/backend/cpu/first_calls.hpp>
#include <tutti/backend/cpu/order_check.hpp>
#include <tutti/backend/cpu/task.hpp>
#include <tutti/backend/mpi/algorithms.hpp>
#include <tutti/backend/mpi/handles.hpp>
#include <tutti/comm/trace.hpp>
#include <tutti/os/random.hpp>

namespace tutti::detail::mpi {

using cpu::Stream;

/// One rank's end of a communicator over MPI. See the Engine concept for its contracts.
template <Lazy Later = void>
class Engine : public cpu::EngineBase {
 public:
  using Calls = std::span<const Call<Engine, Stream>>;
  using Task = cpu::QueuedTask<Engine, Stream, Later>;

  [[gnu::cold]] Engine(Session& session, CommInfo info, const Handles& handles)
      : session_{session}, link_{session.add(std::move(info), handles)} {}
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  [[gnu::cold]] ~Engine() { leave(); }

  [[gnu::cold]] static std::unique_ptr<Engine> connect(const Options& options, const Site& site) {
    return over(MPI_COMM_WORLD, options, "world", "init", site);
  }

  /// Collective. `name` is the communicator's unless the options give one.
  [[gnu::cold]] static std::unique_ptr<Engine> over(MPI_Comm comm, const Options& options, const char* name,
                                                    const char* call, const Site& site) {
    const bool asks_for_check = cpu::asks_for_check(options);
    Session& session = Session::open(call, site);
    CommInfo info = team_of(session.threading, comm, options, name, call, site);
    const MPI_Comm wire = duplicate(session, comm, info, call, site);
    if (comm == MPI_COMM_WORLD && session.wants_lifeline())
      session.add(info, {comm, duplicate(session, wire, info, call, site)});
    auto engine = std::make_unique<Engine>(session, std::move(info), Handles{comm, wire});
    engine->meet(asks_for_check, site);
    engine->trace_ = Trace::open(engine->info());
    return engine;
  }

  [[gnu::cold]] std::unique_ptr<Engine> split(const CommInfo* child, int color, const Options& options,
                                              const Site& site) {
    try {
      const bool checks = commit_to_split(color, options.check.value_or(link_->checks), site);
      const MPI_Comm native =
          cut(session_.threading, link_->mail.comm(), link_->native(),
              child != nullptr ? color : MPI_UNDEFINED, child != nullptr ? child->rank : 0);
      if (child == nullptr) return nullptr;
      const MPI_Comm wire = duplicate(session_, native, *child, "split", site);
      auto engine = std::make_unique<Engine>(session_, *child, Handles{native, wire, true});
      engine->link_->checks = checks;
      if (checks) engine->first_calls_.enable(child->size);
      engine->trace_ = Trace::open(*child);
      return engine;
    } catch (const Error& error) {
      give_up(reason_of(error));
      throw;
    }
  }

  static constexpr const char* cannot_shrink =
      "tutti::Mpi cannot go on without a rank, as MPI ends the job when one dies; start the job again from a "
      "checkpoint, or use tutti::Host or tutti::Nccl";

  [[nodiscard]] const CommInfo& info() const { return link_->info; }

  [[nodiscard]] MPI_Comm native_handle() const {
    const std::lock_guard lock{link_->mutex};
    return link_->native();
  }

  void run(const Op& op, Stream stream = {}) {
    const Call<Engine, Stream> call{this, stream, op};
    run_all({&call, 1});
  }
  void run_on_host(const Op& op) { run(op); }

  static void run_all(Calls calls) {
    calls.front().engine->expect_right_thread(calls.front().op);
    cpu::FirstCalls::before(calls);
    for (const auto& call : calls) call.engine->queue_.drain();
    calls.front().engine->run_in_turn_(calls);
  }

  void synchronize(const Site& site) {
    const Op op{.origin = origin_named<"synchronize">(), .site = site};
    queue_.drain();
    look_for_failure();
    link_->check(op);
    expect_right_thread(op);
    algorithms_.rounds.settle_in(op);
  }

  void check(std::string_view what, const Site& site) const {
    if (!link_->has_failed()) [[likely]]
      return;
    announce([&] { link_->poll(); });  // it may have failed on a thread that MPI does not admit
    link_->check(what, site);
  }

  void look_for_failure() const {
    const std::lock_guard lock{link_->mutex};
    link_->catch_up();
  }

  [[gnu::cold]] void fail(const Failure& failure) const {
    announce([&] { link_->fail(failure); });
  }

  [[gnu::cold]] void leave() {
    if (!session_.threading.is_own_process()) return;
    if (trace_) trace_->flush();
    announce([&] { link_->leave("this rank has left the communicator, as its process is ending"); });
    session_.sweep();
  }

  /// Ranks on other machines cannot reach it directly, so it is memory like any other.
  [[gnu::cold]] Allocation allocate_symmetric(std::size_t bytes, const Site& /*site*/) {
    try {
      return allocate(bytes, 0);
    } catch (const BackendError& error) {
      give_up(reason_of(error));
      throw;
    }
  }

 private:
  friend Task;
  friend cpu::FirstCalls;

  /// A round that no call counts, in which all learn rank 0's id and whether any asks for the check, and MPI
  /// connects every pair of ranks.
  [[gnu::cold]] void meet(bool asks_for_check, const Site& site) {
    Rounds& rounds = algorithms_.rounds;
    const Op met{.site = site};
    std::uint64_t& id = link_->info.id;
    id = random_u64();
    rounds.begin(met, {}, 0);
    std::byte* outbox = rounds.outbox_for_all(sizeof id + 1);
    std::memcpy(outbox, &id, sizeof id);
    outbox[sizeof id] = static_cast<std::byte>(asks_for_check);
    rounds.post();
    rounds.collect();
    if (info().rank != 0) std::memcpy(&id, rounds.inbox(0), sizeof id);
    link_->checks = asks_for_check;
    for (int peer = rounds.next(info().rank); peer != info().rank; peer = rounds.next(peer))
      link_->checks = link_->checks || rounds.inbox(peer)[sizeof id] != std::byte{0};
    if (link_->checks) first_calls_.enable(info().size);
    rounds.flush(met);
  }

  /// The barrier before MPI_Comm_split. Returns whether any rank of this `color` asks for the check.
  [[gnu::cold]] bool commit_to_split(int color, bool asks_for_check, const Site& site) {
    const Op commitment{.origin = origin_named<"split or new_group">(), .site = site};
    const int request[] = {color, asks_for_check ? 1 : 0};
    const int asking[] = {color, 1};
    algorithms_.commit(commitment, std::as_bytes(std::span{request}));
    const Rounds& rounds = algorithms_.rounds;
    bool checks = asks_for_check;
    for (int peer = rounds.next(info().rank); peer != info().rank; peer = rounds.next(peer))
      checks = checks || std::memcmp(rounds.inbox(peer), asking, sizeof asking) == 0;
    return checks;
  }

  /// Has `step` send notices, and gives MPI a moment to get them out, since this rank may not call it again
  /// soon.
  template <std::invocable Step>
  [[gnu::cold]] void announce(Step step) const {
    std::unique_lock lock{link_->mutex};
    const std::uint64_t before = link_->mail.activity();
    step();
    if (link_->mail.activity() == before) return;
    for (Pauses pauses; link_->may_call_mpi() && pauses.waited() < Milliseconds{50}; lock.lock()) {
      link_->poll();
      if (link_->has_sent_all()) return;
      lock.unlock();
      pauses.take();
    }
  }

  /// What goes wrong for this rank in the middle of a call, the others must not wait for.
  [[gnu::cold]] void give_up(std::string_view reason) const { fail(link_->excuse(reason)); }

  void expect_right_thread(const Op& op) const {
    if (!session_.threading.admits_this_thread()) [[unlikely]]
      info().refuse(name_of(op), op.site, {Threading::wrong_thread});
  }

  /// A thread of tutti's may call MPI only if any thread may at any time.
  cpu::Worker<Later>* worker_for(Calls calls) {
    expect_right_thread(calls.front().op);
    if (!worker_ && session_.threading.is_free()) worker_ = std::make_shared<cpu::Worker<Later>>();
    if (!worker_) runs_at_once_ = true;
    return worker_.get();
  }

  /// Runs each communicator's collectives, in an order of communicators that all ranks share, while the
  /// sends and receives go on.
  static void run_in_turn(Calls calls) {
    Engine& first = *calls.front().engine;
    first.engines_.clear();
    first.transfers_.clear();
    try {
      const bool may_wait = !std::exchange(first.runs_at_once_, false);
      if (std::ranges::any_of(calls, [](const auto& call) { return call.engine->link_->checks; }))
          [[unlikely]]
        return first.run_checked(calls, may_wait);
      for (const auto& call : calls) first.enlist(call);
      const Trace::Span span{first.trace_.get(), calls.front().op, first.info().size, calls.size()};
      Transfers transfers{first.transfers_};
      for (Engine* engine : first.engines_) {
        engine->algorithms_.rounds.meanwhile = &transfers;
        for (const auto& call : calls) {
          if (call.engine == engine && !is_transfer(call.op.kind)) engine->algorithms_.run(call.op);
        }
        engine->algorithms_.rounds.meanwhile = nullptr;
      }
      transfers.finish();
      for (Engine* engine : first.engines_) engine->algorithms_.rounds.flush(*engine->latest_);
    } catch (const std::exception& error) {
      for (const auto& call : calls) {  // each is left in the middle of a call
        call.engine->algorithms_.rounds.meanwhile = nullptr;
        call.engine->give_up(error.what());
      }
      throw;
    }
  }

  /// Unless the launch `may_wait`, its calls finish as early as without the check.
  [[gnu::noinline]] void run_checked(Calls calls, bool may_wait) {
    for (const auto& call : calls) call.engine->link_->check(call.op);
    const Trace::Span span{trace_.get(), calls.front().op, info().size, calls.size()};
    const auto run_collective = [&](const Call<Engine, Stream>& call, bool followed) {
      const bool checks = call.engine->link_->checks;
      call.engine->algorithms_.run(call.op, checks && followed);
      if (checks && may_wait) call.engine->algorithms_.rounds.settle();
    };
    const auto run_transfers = [&](std::uint64_t id) {
      transfers_.clear();
      for (const auto& call : calls) {
        if (call.engine->info().id != id || !is_transfer(call.op.kind)) continue;
        Link& link = *call.engine->link_;
        call.engine->algorithms_.rounds.try_to_settle_in(call.op);
        transfers_.emplace_back(link, call.op, link.checks && may_wait);
      }
      Transfers{transfers_}.finish();
      for (const auto& call : calls) {
        if (call.engine->info().id == id) call.engine->algorithms_.rounds.flush(call.op);
      }
    };
    cpu::run_in_nccl_order(calls, run_collective, run_transfers);
  }

  void enlist(const Call<Engine, Stream>& call) {
    Engine* engine = call.engine;
    engine->latest_ = &call.op;
    auto place = engines_.begin();
    while (place != engines_.end() && *place != engine && (*place)->info().id <= engine->info().id) ++place;
    if (place == engines_.end() || *place != engine) {
      engine->link_->check(call.op);
      engines_.insert(place, engine);
    }
    if (!is_transfer(call.op.kind)) return;
    engine->algorithms_.rounds.try_to_settle_in(call.op);
    transfers_.emplace_back(*engine->link_, call.op);
  }

  // Called through a pointer, so that only the file that calls `init` compiles the algorithms.
  void (*run_in_turn_)(Calls) = run_in_turn;

  Session& session_;
  std::shared_ptr<Link> link_;
  Algorithms algorithms_{*link_};
  std::unique_ptr<Trace> trace_;

  // The launch under way. They are members so that their storage serves the next.
  std::vector<Engine*> engines_;
  std::vector<Transfer> transfers_;
  const Op* latest_ = nullptr;
  bool runs_at_once_ = false;  // it is asynchronous but has no thread, so a wait would hold up the next calls

  cpu::FirstCalls first_calls_;
  cpu::Queue queue_;
  // Shared, so that a program without asynchronous calls compiles none of it.
  std::shared_ptr<cpu::Worker<Later>> worker_;
};

}  // namespace tutti::detail::mpi
