// Random programs against a sequential model, then again with a fault, after which the survivors go on.
//
//   TUTTI_CHAOS_FAULTS  how many programs to run (12)
//   TUTTI_CHAOS_SEED    the first one's seed; each next one has the next (1)
#include <ctime>
#include <deque>
#include <optional>

#include "chaos_program.hpp"
#include "faults.hpp"

using namespace chaos;
using namespace faults;
using namespace support;

namespace {

/// What goes wrong, where.
struct Mishap {
  enum Sort { kill, stop, disagree, none } sort = none;
  int victim = -1;
  std::size_t step = 0;
  std::size_t detail = 0;  ///< the microseconds until the signal, or how to disagree
};

Mishap plan(Mishap::Sort sort, const Program& program, Dice& dice) {
  Mishap mishap{sort, static_cast<int>(dice.below(to_size(program.ranks))), dice.below(program.steps.size()),
                dice.below(2000)};
  const auto has_opponent = [&](const Step& step) {
    return !step.calls.empty() && program.members(step.communicator, mishap.victim).size() > 1;
  };
  while (sort == Mishap::disagree && !has_opponent(program.steps[mishap.step])) ++mishap.step;
  return mishap;
}

Call distorted(Call call, std::size_t how) {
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
struct Issued {
  Issued(const Comm& comm, const Model& call_model)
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
class Player {
 public:
  Player(const Program& program, const Mishap& mishap, const tutti::Options& options, const Gate& started)
      : program_{program}, mishap_{mishap} {
    rank_ = comms_.emplace_back(start_with_long_init(options)).rank();
    started.meet(program.ranks);
  }

  Comm& world() { return comms_.front(); }

  void play() {
    const bool doomed = rank_ == mishap_.victim && mishap_.sort != Mishap::disagree;
    for (std::size_t index = 0; index < program_.steps.size(); ++index) {
      Step step = program_.steps[index];
      if (rank_ == mishap_.victim && index == mishap_.step) strike(step);
      // MPI_Comm_split cannot be given a time limit, so on Mpi the signal comes before a split, not inside
      // it.
      if (on_mpi && doomed && index >= mishap_.step && step.calls.empty()) break;
      step.calls.empty() ? split(step) : launch(step);
      // An asynchronous launch stays under way beside the next step.
      while (checked_ + (step.asynchronous ? 1 : 0) < launches_.size()) check(launches_[checked_++]);
    }
    while (doomed) pause();  // NOLINT(bugprone-infinite-loop): until its signal comes
    tutti::barrier(world());
  }

 private:
  struct Launch {
    Comm* comm = nullptr;
    std::deque<Issued> calls{};
    tutti::Work work{};
  };

  void strike(Step& step) const {
    if (mishap_.sort != Mishap::disagree)
      return signal_soon(mishap_.sort == Mishap::kill ? SIGKILL : SIGSTOP, mishap_.detail);
    Call& call = step.calls[mishap_.detail / 32 % step.calls.size()];
    call = distorted(call, mishap_.detail);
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
    for (Issued& call : launch.calls) {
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
    for (Issued& call : launch.calls) {
      if (download(*launch.comm, call.out) != call.expected)
        FAIL("a wrong result of " << name_of(call.model.call.kind) << " of " << call.model.call.count);
    }
  }

  const Program& program_;
  Mishap mishap_;
  int rank_ = 0;
  std::deque<Comm> comms_;
  std::deque<Launch> launches_;
  std::size_t checked_ = 0;
};

/// What a rank that has met the mishap tells the others.
constexpr std::string_view echo = survives_losses ? "has begun to shrink" : "has met the mishap";

/// Plays until the error that the mishap must bring. False if that was only a peer's echo of it.
bool meets_cause(Player& player, Mishap::Sort sort) {
  try {
    player.play();
  } catch (const tutti::PeerError& error) {
    const bool is_echo = std::string_view{error.what()}.find(echo) != std::string_view::npos;
    if (!is_echo && sort != Mishap::kill) FAIL(error.what());
    return !is_echo;
  } catch (const tutti::TimeoutError&) {
    if (sort == Mishap::stop) return true;
    throw;
  } catch (const tutti::MismatchError&) {
    if (sort == Mishap::disagree) return true;
    throw;
  }
  FAIL("the fault went unnoticed");
  return false;
}

void run(const Program& program, const Mishap& mishap, bool check) {
  std::vector<int> survivors;
  std::vector<int> casualties;
  for (int rank = 0; rank < program.ranks; ++rank)
    (rank == mishap.victim && mishap.sort != Mishap::disagree ? casualties : survivors).push_back(rank);
  const Gate started;
  const Gate ended;
  const Shared<std::atomic<int>> witnesses;
  tutti::Options options = with_long_timeout(check);
  if (mishap.sort == Mishap::stop)  // `split` and `shrink` run NCCL's init within this timeout
    options.timeout = on_host ? short_timeout() : std::max(short_timeout(), 5s);
  const auto body = [&] {
    const ResourceCounts before = baseline_resources();
    {
      Player player{program, mishap, options, started};
      if (mishap.sort == Mishap::none) {
        player.play();
      } else {
        if (meets_cause(player, mishap.sort)) witnesses->fetch_add(1);
        if (survives_losses) {
          Comm rest = player.world().shrink();
          check_works(rest, survivors);
        } else {
          player.world().abort(echo);
          ended.meet(static_cast<int>(survivors.size()));
        }
        REQUIRE(witnesses->load() > 0);
      }
    }
    REQUIRE(eventually([&] { return ResourceCounts{} == before; }));
  };
  tutti::on_ranks(program.ranks, body, {.casualties = casualties});
}

}  // namespace

TEST_CASE("random programs give the model's results, and survive a random fault", "[faults][chaos]") {
  const int programs = tutti::detail::env_int("TUTTI_CHAOS_FAULTS", 1).value_or(12);
  const int first_seed = tutti::detail::env_int("TUTTI_CHAOS_SEED", 0).value_or(1);
  struct Score {
    std::atomic<int> begun, survived[3];
  };
  const Shared<Score> score;
  const auto lane = [&] {
    for (int index = score->begun++; index < programs; index = score->begun++) {
      const std::size_t seed = to_size(first_seed) + to_size(index);
      INFO("TUTTI_CHAOS_SEED=" << seed);
      Dice dice{seed};
      const Program program{dice};
      const auto sort = static_cast<Mishap::Sort>(survives_losses ? seed % 3 : 1 + seed % 2);
      const Mishap mishap = plan(sort, program, dice);
      const bool check = dice.below(2) == 0;
      run(program, {}, check);
      run(program, mishap, check);
      ++score->survived[mishap.sort];
    }
  };
  constexpr int lanes = on_host ? 6 : 3;  // NCCL's init is bound by the CPU
  tutti::on_ranks(lanes, lane, {.deadline = 5min + programs * 5 * short_timeout()});
  const int killed = score->survived[Mishap::kill];
  const int stopped = score->survived[Mishap::stop];
  const int disagreed = score->survived[Mishap::disagree];
  if (programs > 12) WARN(killed << " killed, " << stopped << " stopped, " << disagreed << " disagreed");
  CHECK(killed + stopped + disagreed == programs);
}
