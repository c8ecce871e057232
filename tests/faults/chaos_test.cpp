// Random programs against a sequential model, then again with a fault, after which the survivors go on.
//
//   TUTTI_CHAOS_FAULTS  how many programs to run (12)
//   TUTTI_CHAOS_SEED    the first one's seed; each next one has the next (1)
#include <ctime>
#include <deque>
#include <optional>

#include "chaos_program.hpp"
#include "faults.hpp"

#ifdef SUITE_ON_NCCL
#include <tutti/backend/nccl/deferred_destroy.hpp>
#endif

using namespace chaos;
using namespace faults;
using namespace support;

namespace {

/// What goes wrong, where.
struct Fault {
  enum Type { kill, stop, disagree, none } type = none;
  int victim = -1;
  std::size_t step = 0;
  std::size_t detail = 0;  ///< the microseconds until the signal, or how to disagree
};

Fault plan(Fault::Type type, const Program& program, Rng& rng) {
  Fault fault{type, static_cast<int>(rng.below(to_size(program.ranks))), rng.below(program.steps.size()),
              rng.below(2000)};
  const auto has_peer = [&](const Step& step) {
    return !step.calls.empty() && program.members(step.communicator, fault.victim).size() > 1;
  };
  while (type == Fault::disagree && !has_peer(program.steps[fault.step])) ++fault.step;
  return fault;
}

Call mismatched(Call call, std::size_t how) {
  if (call.kind == Kind::barrier || (call.kind != Kind::send && how % 4 == 0)) {
    call.kind = static_cast<Kind>((static_cast<std::size_t>(call.kind) + 1 + how / 4 % 8) % 9);
  } else if (has_root(call.kind) && how % 4 == 1) {
    ++call.root;
  } else if (reduces(call.kind) && how % 4 == 2) {
    call.reduction = call.reduction == tutti::sum ? tutti::max : tutti::sum;
  } else {
    ++call.count;
  }
  return call;
}

/// A timer's signal can land in the middle of a call.
void signal_soon(int signal, std::size_t microseconds) {
  sigevent event{};
  event.sigev_notify = SIGEV_SIGNAL;
  event.sigev_signo = signal;
  timer_t timer{};
  const itimerspec when{{}, {0, static_cast<long>(microseconds * 1000 + 1)}};
  REQUIRE(timer_create(CLOCK_MONOTONIC, &event, &timer) == 0);
  REQUIRE(timer_settime(timer, 0, &when, nullptr) == 0);
}

/// One call, with its buffers.
struct BufferedCall {
  BufferedCall(const Comm& comm, const Model& call_model)
      : model{call_model},
        expected{model.output()},
        in{upload(comm, model.input())},
        out{upload(comm, std::vector<int>(expected.size(), Model::untouched))} {}

  template <tutti::Target To>
  auto call_on(To&& to) {
    const auto root = static_cast<int>(model.root());
    switch (model.call.kind) {
      case Kind::all_reduce: return tutti::all_reduce(to, in, out, model.call.reduction);
      case Kind::reduce: return tutti::reduce(to, in, out, root, model.call.reduction);
      case Kind::reduce_scatter: return tutti::reduce_scatter(to, in, out, model.call.reduction);
      case Kind::broadcast: return tutti::broadcast(to, in, out, root);
      case Kind::all_gather: return tutti::all_gather(to, in, out);
      case Kind::gather: return tutti::gather(to, in, out, root);
      case Kind::scatter: return tutti::scatter(to, in, out, root);
      case Kind::all_to_all: return tutti::all_to_all(to, in, out);
      default: return tutti::barrier(to);
    }
  }

  Model model;
  std::vector<int> expected;
  Array<int> in;
  Array<int> out;
};

/// One rank's run of a program.
class Runner {
 public:
  Runner(const Program& program, const Fault& fault, const tutti::Options& options, const Gate& started)
      : program_{program}, fault_{fault} {
    rank_ = comms_.emplace_back(start_with_long_init(options)).rank();
    started.meet(program.ranks);
  }

  Comm& world() { return comms_.front(); }

  void run() {
    const bool awaits_signal = rank_ == fault_.victim && fault_.type != Fault::disagree;
    for (std::size_t index = 0; index < program_.steps.size(); ++index) {
      Step step = program_.steps[index];
      if (rank_ == fault_.victim && index == fault_.step) inject(step);
      step.calls.empty() ? split(step) : launch(step);
      // An asynchronous launch stays under way beside the next step.
      while (checked_ + (step.asynchronous ? 1 : 0) < launches_.size()) check(launches_[checked_++]);
    }
    while (awaits_signal) pause();  // NOLINT(bugprone-infinite-loop): until its signal comes
    tutti::barrier(world());
  }

 private:
  struct Launch {
    Comm* comm = nullptr;
    std::deque<BufferedCall> calls{};
    tutti::Work work{};
  };

  void inject(Step& step) const {
    if (fault_.type != Fault::disagree)
      return signal_soon(fault_.type == Fault::kill ? SIGKILL : SIGSTOP, fault_.detail);
    Call& call = step.calls[fault_.detail / 32 % step.calls.size()];
    call = mismatched(call, fault_.detail);
  }

  void split(const Step& step) {
    comms_.push_back(comms_[step.communicator].split(step.colors[to_size(rank_)], step.keys[to_size(rank_)]));
    REQUIRE(comms_.back().global_ranks() == program_.members(comms_.size() - 1, rank_));
  }

  void launch(const Step& step) {
    Comm& comm = comms_[step.communicator];
    Launch& launch = launches_.emplace_back();
    launch.comm = &comm;
    for (const Call& call : step.calls)
      launch.calls.emplace_back(comm, Model{call, program_.members(step.communicator, rank_), rank_of(comm)});
    if (step.grouped && step.asynchronous) {
      tutti::Group group{comm.async()};
      record(group.with(comm), launch);
      launch.work = group.launch();
    } else if (step.grouped) {
      tutti::Group group{comm};
      record(group.with(comm), launch);
    } else if (step.asynchronous) {
      launch.work = launch.calls.front().call_on(comm.async());
    } else {
      launch.calls.front().call_on(comm);
    }
  }

  template <tutti::Target To>
  static void record(const To& group, Launch& launch) {
    for (BufferedCall& call : launch.calls) {
      if (call.model.call.kind == Kind::send) {
        tutti::send(group, call.in, (group.rank() + 1) % group.size());
        tutti::recv(group, call.out, (group.rank() + group.size() - 1) % group.size());
      } else {
        call.call_on(group);
      }
    }
  }

  static void check(Launch& launch) {
    launch.work.wait();
    for (BufferedCall& call : launch.calls) {
      if (download(*launch.comm, call.out) != call.expected)
        FAIL("a wrong result of " << name_of(call.model.call.kind) << " of " << call.model.call.count);
    }
  }

  const Program& program_;
  Fault fault_;
  int rank_ = 0;
  std::deque<Comm> comms_;
  std::deque<Launch> launches_;
  std::size_t checked_ = 0;
};

/// What a rank that has met the fault tells the others.
constexpr std::string_view secondary_error = survives_losses ? "has begun to shrink" : "has met the fault";

/// Runs until the error that the fault must bring. False if that was only a peer's report of it.
bool sees_root_cause(Runner& runner, Fault::Type type) {
  try {
    runner.run();
  } catch (const tutti::PeerError& error) {
    const bool is_secondary = std::string_view{error.what()}.find(secondary_error) != std::string_view::npos;
    if (!is_secondary && type != Fault::kill) FAIL(error.what());
    return !is_secondary;
  } catch (const tutti::TimeoutError&) {
    if (type == Fault::stop) return true;
    throw;
  } catch (const tutti::MismatchError&) {
    if (type == Fault::disagree) return true;
    throw;
  }
  FAIL("the fault went unnoticed");
  return false;
}

/// A communicator over a network outlasts destructors that its ranks did not run at the same time, as on a
/// loaded machine. This is what their next `init`, `split` or destructor does to free it.
void vote_on_destroys() {
#ifdef SUITE_ON_NCCL
  tutti::detail::nccl::DeferredDestroys::instance().vote();
#endif
}

void run(const Program& program, const Fault& fault, bool check) {
  std::vector<int> survivors;
  std::vector<int> casualties;
  for (int rank = 0; rank < program.ranks; ++rank)
    (rank == fault.victim && fault.type != Fault::disagree ? casualties : survivors).push_back(rank);
  const Gate started;
  const Gate ended;
  const Shared<std::atomic<int>> saw_root_cause;
  tutti::Options options = with_long_timeout(check);
  if (fault.type == Fault::stop)  // `split` and `shrink` run NCCL's init within this timeout
    options.timeout = on_host ? short_timeout() : std::max(short_timeout(), 5s);
  const auto body = [&] {
    const ResourceCounts before = baseline_resources();
    {
      Runner runner{program, fault, options, started};
      if (fault.type == Fault::none) {
        runner.run();
      } else {
        if (sees_root_cause(runner, fault.type)) saw_root_cause->fetch_add(1);
        if (survives_losses) {
          Comm rest = runner.world().shrink();
          check_works(rest, survivors);
        } else {
          runner.world().abort(secondary_error);
          ended.meet(static_cast<int>(survivors.size()));
        }
        REQUIRE(saw_root_cause->load() > 0);
      }
    }
    REQUIRE(eventually([&] {
      vote_on_destroys();
      return ResourceCounts{} == before;
    }));
  };
  tutti::on_ranks(program.ranks, body, {.casualties = casualties});
}

}  // namespace

TEST_CASE("random programs give the model's results, and survive a random fault", "[faults][chaos]") {
  const int programs = tutti::detail::env_int("TUTTI_CHAOS_FAULTS", 1).value_or(12);
  const int first_seed = tutti::detail::env_int("TUTTI_CHAOS_SEED", 0).value_or(1);
  struct Totals {
    std::atomic<int> begun, survived[3];
  };
  const Shared<Totals> totals;
  const auto worker = [&] {
    for (int index = totals->begun++; index < programs; index = totals->begun++) {
      const std::size_t seed = to_size(first_seed) + to_size(index);
      INFO("TUTTI_CHAOS_SEED=" << seed);
      Rng rng{seed};
      const Program program{rng, requested_ranks()};
      const auto type = static_cast<Fault::Type>(survives_losses ? seed % 3 : 1 + seed % 2);
      const Fault fault = plan(type, program, rng);
      const bool check = rng.below(2) == 0;
      run(program, {}, check);
      run(program, fault, check);
      ++totals->survived[fault.type];
    }
  };
  const int workers = requested_ranks() ? 1 : on_host ? 6 : 3;  // NCCL's init is bound by the CPU
  tutti::on_ranks(workers, worker, {.deadline = 5min + programs * 5 * short_timeout()});
  const int killed = totals->survived[Fault::kill];
  const int stopped = totals->survived[Fault::stop];
  const int disagreed = totals->survived[Fault::disagree];
  if (programs > 12) WARN(killed << " killed, " << stopped << " stopped, " << disagreed << " disagreed");
  CHECK(killed + stopped + disagreed == programs);
}
