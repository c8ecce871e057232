#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/backend/cpu/allocation.hpp>
#include <tutti/backend/cpu/kernels.hpp>
#include <tutti/backend/cpu/scaled_sum.hpp>
#include <tutti/backend/cpu/task.hpp>
#include <tutti/backend/host/algorithms.hpp>
#include <tutti/backend/host/survivors.hpp>
#include <tutti/comm/backend.hpp>
#include <tutti/core/lazy.hpp>
#include <tutti/launch/rendezvous.hpp>
#include <tutti/launch/trace.hpp>

namespace tutti::detail::host {

/// The host has one stream, the calling thread.
struct Stream {};

/// One rank's end of a communicator in shared memory. See the Engine concept for its contracts.
template <Lazy Later = void>
class Engine {
 public:
  using Calls = std::span<const Call<Engine, Stream>>;
  using Task = QueuedTask<Engine, Stream, Later>;

  [[gnu::cold]] Engine(const Engine* parent, Team team, std::vector<int> processes, SharedMemory memory,
                       const Site& site)
      : link_{std::move(team), std::move(processes), std::move(memory)},
        tallies_(2 * to_size(link_.team.size)) {
    Cores& cores = link_.board.notices().cores;
    cores.add_own();
    meet(site);
    link_.crowded = parent != nullptr ? parent->link_.crowded : link_.team.size > cores.count();
    link_.memory.stop_offering();
  }
  Engine(const Engine&) = delete;
  Engine& operator=(const Engine&) = delete;
  [[gnu::cold]] ~Engine() { leave(); }

  [[gnu::cold]] static std::unique_ptr<Engine> connect(const Options& options, const Site& site) {
    Job job{options, site};
    if (job.size > max_ranks)
      refuse("init", site,
             {job.size_source, " is ", job.size, ", but Host takes at most ", max_ranks, " ranks"});
    if (job.one_machine == false || (!job.one_machine && is_another_machine(job.master)))
      refuse("init", site, {one_machine_only});
    job.one_machine = true;

    SharedMemory memory = job.rank == 0 ? SharedMemory::create(Board::bytes_for(job.size)) : SharedMemory{};
    Meeting meeting = Rendezvous{job, site}.meet({}, bytes_of(memory.locator()));
    std::vector<int> processes;
    for (const Card& card : meeting.cards) processes.push_back(card.process);
    return join(nullptr, std::move(meeting.team), std::move(processes), std::move(memory),
                Reader{meeting.gift}.take<Locator>(), site);
  }

  [[gnu::cold]] std::unique_ptr<Engine> split(const Team* child, int /*color*/, const Options& /*options*/,
                                              const Site& site) {
    const bool leads = child != nullptr && child->rank == 0;
    SharedMemory memory =
        or_fail([&] { return leads ? SharedMemory::create(Board::bytes_for(child->size)) : SharedMemory{}; });
    const std::vector<Locator> locators = gather_locators(memory, Origin::split, site);
    if (child == nullptr) return nullptr;
    return or_fail([&] {
      return join(this, *child, processes_of(*child), std::move(memory),
                  locators[place_of(child->world_ranks[0])], site);
    });
  }

  [[gnu::cold]] std::unique_ptr<Engine> shrink(const Site& site) {
    queue_.drain();
    while (shrinks_ < Seat::shrink_attempts) {
      const std::size_t attempt = shrinks_++;
      const std::vector<int> survivors = agree_on_survivors(link_, attempt);
      if (survivors.empty()) team().raise(Fault::peer, "shrink", site, {left_behind});
      try {
        return join_survivors(survivors, attempt, site);
      } catch (const PeerError&) {  // one of them has died since
        if (shrinks_ == Seat::shrink_attempts) throw;
      }
    }
    team().refuse("shrink", site,
                  {"this communicator has been shrunk too often; shrink the one that came of it"});
  }

  [[nodiscard]] const Team& team() const { return link_.team; }
  static int device() { return 0; }
  static int current_device() { return 0; }

  template <DType dtype>
  static constexpr Kernel kernel() {
    return reduce<dtype>;
  }

  template <DType dtype>
  static constexpr ScaledKernel scaled_kernel() {
    return ScaledSum<dtype>::run;
  }

  static void inspect(const Op& /*op*/) {}

  void run(const Op& op, Stream /*stream*/ = {}) { run_(*this, op); }
  void run_on_host(const Op& op) { run(op); }

  static void run_all(Calls calls) {
    for (const auto& call : calls) call.engine->queue_.drain();
    calls.front().engine->run_in_turn_(calls);
  }

  void copy(const Copy& copy, Stream /*stream*/, std::string_view /*what*/, const Site& /*site*/) const {
    copy_on_host(copy);
  }
  void finish(Stream /*stream*/, std::string_view /*what*/, const Site& /*site*/) const {}

  void synchronize(const Site& site) {
    queue_.drain();
    check("synchronize", site);
    algorithms_.rounds.settle_in({.origin = Origin::synchronize, .site = site});
  }

  void check(std::string_view what, const Site& site) const { link_.check(what, site); }
  void look_for_failure() const { link_.look_for_deaths(); }
  void fail(const Failure& failure) const { link_.fail(failure.fault, failure.message); }
  void resign() const { link_.own_seat().resigned.store(true); }

  [[gnu::cold]] void leave() {
    if (trace_ && link_.is_own()) trace_->flush();
    link_.leave();
  }

  static Allocation allocate(std::size_t bytes, int /*device*/) { return allocate_aligned(bytes); }

  [[gnu::cold]] Allocation allocate_symmetric(std::size_t bytes, const Site& site) {
    if (team().size == 1) return allocate(bytes, 0);
    const std::size_t stride = (bytes + page - 1) / page * page;
    if (stride > SIZE_MAX / 2 / to_size(team().size))
      team().refuse("allocate_symmetric", site, {bytes, " bytes are too many"});
    const std::size_t total = stride * to_size(team().size);
    const auto memory = std::make_shared<SharedMemory>();
    if (team().rank == 0) *memory = or_fail([&] { return SharedMemory::create(total); });
    const Locator locator = gather_locators(*memory, Origin::allocate_symmetric, site)[0];
    if (team().rank != 0) *memory = or_fail([&] { return SharedMemory::attach(locator, total); });
    if (!*memory) link_.look_for_deaths();
    if (!*memory)
      link_.fail(Fault::peer,
                 text({team().who(0), " of ", team().label(), " left during allocate_symmetric"}));
    check("allocate_symmetric", site);
    run({.origin = Origin::allocate_symmetric, .site = site});
    memory->stop_offering();
    std::byte* own = memory->data() + stride * to_size(team().rank);
    algorithms_.windows.add(memory, own, stride);
    return {memory, own};
  }

 private:
  friend Task;

  static constexpr const char* one_machine_only =
      "this job spans machines, but tutti::Host shares memory on one; use tutti::Mpi for CPUs or "
      "tutti::Nccl for GPUs, or start all ranks here";

  /// Waits until all ranks have attached. Whenever a failure comes, either all of them throw or none does,
  /// so that the survivors of a shrink never end up in different communicators.
  [[gnu::cold]] void meet(const Site& site) {
    std::atomic<Verdict>& founding = link_.board.notices().founding;
    const Op attached{.site = site};
    algorithms_.rounds.begin(attached, {});
    algorithms_.rounds.post();
    try {
      algorithms_.rounds.collect();
    } catch (const Error&) {
      if (decide(founding, Verdict::dropped) == Verdict::dropped) throw;
      algorithms_.rounds.collect();
    }
    if (decide(founding, Verdict::survives) == Verdict::dropped) check("init", site);
  }

  /// Attaches to the memory that the team's rank 0 offers, unless this is that rank.
  [[gnu::cold]] static std::unique_ptr<Engine> join(const Engine* parent, Team team,
                                                    std::vector<int> processes, SharedMemory memory,
                                                    const Locator& locator, const Site& site) {
    if (!memory) memory = SharedMemory::attach(locator, Board::bytes_for(team.size));
    if (!memory) {
      team.raise(Fault::peer, "init", site,
                 {"the shared memory of ", team.who(0), " is out of reach: that rank has died, or runs as ",
                  "another user or in another container"});
    }
    return std::make_unique<Engine>(parent, std::move(team), std::move(processes), std::move(memory), site);
  }

  [[gnu::cold]] std::unique_ptr<Engine> join_survivors(std::span<const int> survivors, std::size_t attempt,
                                                       const Site& site) const {
    const Team child = team().subset(survivors, ~attempt);
    Notices::Successor& successor = link_.board.notices().successors[attempt];
    SharedMemory memory;
    if (child.rank == 0) {
      memory = SharedMemory::create(Board::bytes_for(child.size));
      successor.locator = memory.locator();
      successor.offered.store(true);
    }
    const Deadline deadline{2 * std::min(team().timeout, Milliseconds::max() / 2)};
    for (Naps naps; !successor.offered.load(); naps.take()) {
      if (deadline.passed() || link_.has_left(survivors[0]) ||
          link_.state_of(survivors[0]) == Vitals::State::dead) {
        team().raise(Fault::peer, "shrink", site, {team().who(survivors[0]), " was lost during the shrink"});
      }
    }
    return join(this, child, processes_of(child), std::move(memory), successor.locator, site);
  }

  [[nodiscard]] std::size_t place_of(int world_rank) const {
    return static_cast<std::size_t>(
        std::find(team().world_ranks.begin(), team().world_ranks.end(), world_rank) -
        team().world_ranks.begin());
  }

  [[nodiscard]] std::vector<int> processes_of(const Team& child) const {
    std::vector<int> processes;
    for (const int world_rank : child.world_ranks) processes.push_back(link_.processes[place_of(world_rank)]);
    return processes;
  }

  std::vector<Locator> gather_locators(const SharedMemory& own, Origin origin, const Site& site) {
    std::vector<Locator> locators(to_size(team().size));
    const std::span one{&own.locator(), 1};
    run({.kind = Kind::all_gather,
         .origin = origin,
         .in = region_of(one),
         .out = region_of(locators),
         .site = site});
    return locators;
  }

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
    link_.fail(Fault::peer,
               text({team().who(team().rank), " of ", team().label(), " cannot go on: ", error.what()}));
  }

  Worker<Later>* worker_for(Calls /*calls*/) {
    if (!worker_) worker_ = std::make_shared<Worker<Later>>();
    return worker_.get();
  }

  static void run_one(Engine& engine, const Op& op) {
    engine.queue_.drain();
    const Trace::Span span{engine.trace_.get(), op, engine.team().size};
    if (is_transfer(op.kind)) {
      Transfer transfer = engine.begin_transfer(op);
      Transfers{{&transfer, 1}, true}.finish();
    } else {
      engine.algorithms_.run(op);
    }
  }

  Transfer begin_transfer(const Op& op) {
    if (algorithms_.rounds.can_settle()) algorithms_.rounds.settle_in(op);
    return {link_, tallies_[2 * to_size(op.root) + (op.kind == Kind::send ? 0 : 1)], op};
  }

  /// Runs each communicator's collectives, in an order of communicators that all ranks share, while the
  /// sends and receives go on.
  static void run_in_turn(Calls calls) {
    Engine& first = *calls.front().engine;
    first.engines_.clear();
    first.transfers_.clear();
    try {
      for (const auto& call : calls) first.enlist(call);
      const Trace::Span span{first.trace_.get(), calls.front().op, first.team().size, calls.size()};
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

  void enlist(const Call<Engine, Stream>& call) {
    Engine* engine = call.engine;
    auto place = engines_.begin();
    while (place != engines_.end() && *place != engine && (*place)->team().id <= engine->team().id) ++place;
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
  std::unique_ptr<Trace> trace_ = Trace::open(link_.team);
  Algorithms<Later> algorithms_{link_};
  std::vector<Tally> tallies_;  // to and from each rank
  std::size_t shrinks_ = 0;

  // The launch under way. They are members so that their storage serves the next.
  std::vector<Engine*> engines_;
  std::vector<Transfer> transfers_;
  std::vector<const Op*> collectives_;

  Queue queue_;
  // Shared, so that a program without asynchronous calls compiles none of it.
  std::shared_ptr<Worker<Later>> worker_;
};

}  // namespace tutti::detail::host
