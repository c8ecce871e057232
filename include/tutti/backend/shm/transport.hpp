#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/backend/cpu/order_check.hpp>
#include <tutti/backend/shm/algorithms.hpp>
#include <tutti/backend/shm/survivors.hpp>
#include <tutti/bootstrap/rendezvous.hpp>
#include <tutti/comm/backend.hpp>
#include <tutti/os/backoff.hpp>

namespace tutti::detail::shm {

/// Host's cpu::Transport. A communicator's rank 0 creates its shared memory, and the others attach to it with
/// a locator that they get from the rendezvous or from the parent communicator.
class ShmTransport {
 public:
  using Transfer = shm::Transfer;
  using TransferSet = shm::TransferSet;

  /// Collective. `parent` is null for the world.
  ShmTransport(const ShmTransport* parent, CommInfo info, std::vector<int> processes, SharedMemory memory,
               bool asks_for_check, const Site& site)
      : context_{std::move(info), std::move(processes), std::move(memory)},
        counters_(2 * to_size(context_.info.size)) {
    ControlBlock& control = context_.layout.control();
    control.cpus.add_own_affinity();
    if (asks_for_check) control.checks_order.store(true);
    wait_until_all_attached(site);
    context_.checks_order = control.checks_order.load();
    context_.is_oversubscribed =
        parent != nullptr ? parent->context_.is_oversubscribed : context_.info.size > control.cpus.count();
    context_.memory.disable_attach();
  }

  [[gnu::cold]] static std::unique_ptr<ShmTransport> connect(const Options& options, const Site& site) {
    return connect(JobConfig{options, site}, options, site);
  }

  [[gnu::cold]] static std::unique_ptr<ShmTransport> connect(JobConfig job, const Options& options,
                                                             const Site& site) {
    const bool asks_for_check = cpu::asks_for_check(options);
    if (job.size > max_ranks)
      refuse("init", site,
             {job.size_source, " is ", job.size, ", but Host takes at most ", max_ranks, " ranks"});
    if (job.one_machine == false || (!job.one_machine && is_another_machine(job.master))) {
      refuse("init", site,
             {"this job spans machines, but tutti::Host shares memory on one; use tutti::Mpi for CPUs or "
              "tutti::Nccl for GPUs, or start all ranks here"});
    }
    job.one_machine = true;

    SharedMemory memory =
        job.rank == 0 ? SharedMemory::create(ShmLayout::bytes_for(job.size)) : SharedMemory{};
    RendezvousResult rendezvous = run_rendezvous(job, {}, bytes_of(memory.locator()), site);
    std::vector<int> processes;
    for (const PeerInfo& peer : rendezvous.peers) processes.push_back(peer.process);
    return attach(nullptr, std::move(rendezvous.info), std::move(processes), std::move(memory),
                  ByteReader{rendezvous.root_payload}.take<SharedMemoryLocator>(), asks_for_check, site);
  }

  std::unique_ptr<ShmTransport> split(const CommInfo* child, int /*color*/, const Options& options,
                                      const Site& site) {
    const bool creates = child != nullptr && child->rank == 0;
    SharedMemory memory = creates ? SharedMemory::create(ShmLayout::bytes_for(child->size)) : SharedMemory{};
    const auto locators = gather_locators(memory, origin_named<"split or new_group">(), site);
    if (child == nullptr) return nullptr;
    return attach(this, *child, processes_of(*child), std::move(memory),
                  locators[index_of(child->world_ranks[0])], options.check.value_or(checks_order()), site);
  }

  std::unique_ptr<ShmTransport> shrink(const Site& site) {
    while (shrink_attempts_ < max_shrink_attempts) {
      const std::size_t attempt = shrink_attempts_++;
      const std::vector<int> survivors = agree_on_survivors(context_, attempt);
      if (survivors.empty()) info().raise(ErrorKind::peer, "shrink", site, {left_behind});
      try {
        return connect_survivors(survivors, attempt, site);
      } catch (const PeerError&) {  // one of them has died since
        if (shrink_attempts_ == max_shrink_attempts) throw;
      }
    }
    info().refuse("shrink", site,
                  {"this communicator has been shrunk too often; shrink the one that came of it"});
  }
  void decline_shrink() const { context_.own_slot().declines_shrink.store(true); }

  /// Collective. Rank 0 creates one window, with a buffer for each rank.
  Allocation allocate_symmetric(std::size_t bytes, const Site& site) {
    constexpr Origin origin = origin_named<"allocate_symmetric">();
    const std::size_t stride = (bytes + page_bytes - 1) / page_bytes * page_bytes;
    if (stride > SIZE_MAX / 2 / to_size(info().size))
      info().refuse(origin.name, site, {bytes, " bytes are too many"});
    const std::size_t total = stride * to_size(info().size);
    const auto memory = std::make_shared<SharedMemory>();
    if (info().rank == 0) *memory = SharedMemory::create(total);
    const SharedMemoryLocator locator = gather_locators(*memory, origin, site)[0];
    if (info().rank != 0) *memory = SharedMemory::attach(locator, total);
    if (!*memory) {
      look_for_failure();
      fail(failures::lost(info(), 0, {" left during ", origin.name}));
    }
    check(origin.name, site);
    algorithms_.run_unfused({.kind = Kind::barrier, .origin = origin, .site = site});
    memory->disable_attach();
    std::byte* own = memory->data() + stride * to_size(info().rank);
    algorithms_.windows.add(memory, own, stride);
    return {memory, own};
  }

  [[nodiscard]] const CommInfo& info() const { return context_.info; }
  [[nodiscard]] bool checks_order() const { return context_.checks_order; }
  [[nodiscard]] bool is_own_process() const { return context_.is_own_process(); }

  [[gnu::always_inline]] void run(const Op& op) { algorithms_.run(op); }
  void run(std::span<const Op* const> ops) { algorithms_.run(ops); }
  void run_checked(const Op& op, bool followed) { algorithms_.run_checked(op, followed); }
  void complete_round() { algorithms_.rounds.complete_round(); }

  void synchronize(const Op& op) {
    check(name_of(op), op.site);
    algorithms_.rounds.complete_round_in(op);
  }

  Transfer begin_transfer(const Op& op, bool synchronous) {
    if (algorithms_.rounds.have_all_posted()) algorithms_.rounds.complete_round_in(op);
    return {context_, counters_[2 * to_size(op.root) + (op.kind == Kind::send ? 0 : 1)], op, synchronous};
  }
  void advance_while_waiting(TransferSet* transfers) { algorithms_.rounds.advance_while_waiting(transfers); }

  [[nodiscard]] const std::atomic<std::uint32_t>& failure_word() const {
    return context_.layout.control().health;
  }
  void check(std::string_view what, const Site& site) const { context_.check(what, site); }
  void look_for_failure() const { context_.look_for_deaths(); }
  void fail(const Failure& failure) const { context_.fail(failure); }
  void leave() const { context_.leave(); }

 private:
  /// Attaches to the memory of the communicator's rank 0, unless this is that rank and has `memory`.
  [[gnu::cold]] static std::unique_ptr<ShmTransport> attach(const ShmTransport* parent, CommInfo info,
                                                            std::vector<int> processes, SharedMemory memory,
                                                            const SharedMemoryLocator& locator,
                                                            bool asks_for_check, const Site& site) {
    if (!memory) memory = SharedMemory::attach(locator, ShmLayout::bytes_for(info.size));
    if (!memory) {
      info.raise(ErrorKind::peer, "init", site,
                 {"the shared memory of ", info.who(0), " is out of reach: that rank has died, or runs as ",
                  "another user or in another container"});
    }
    return std::make_unique<ShmTransport>(parent, std::move(info), std::move(processes), std::move(memory),
                                          asks_for_check, site);
  }

  /// Whenever a failure comes, either all ranks throw or none does, so that the survivors of a shrink never
  /// end up in different communicators.
  [[gnu::cold]] void wait_until_all_attached(const Site& site) {
    std::atomic<KeepOrDrop>& creation = context_.layout.control().creation;
    RoundProtocol& rounds = algorithms_.rounds;
    const Op barrier{.site = site};
    rounds.begin(barrier, {});
    rounds.post();
    try {
      rounds.complete_round();
    } catch (const Error&) {
      if (decide(creation, KeepOrDrop::drop) == KeepOrDrop::drop) throw;
      rounds.complete_round();
    }
    if (decide(creation, KeepOrDrop::keep) == KeepOrDrop::drop) check("init", site);
  }

  /// The first survivor creates the memory, and publishes its locator in this communicator's.
  [[nodiscard]] std::unique_ptr<ShmTransport> connect_survivors(std::span<const int> survivors,
                                                                std::size_t attempt, const Site& site) const {
    const CommInfo child = info().subset(survivors, ~attempt);
    ControlBlock::ShrunkCommLocator& shrunk = context_.layout.control().shrunk_comms[attempt];
    SharedMemory memory;
    if (child.rank == 0) {
      memory = SharedMemory::create(ShmLayout::bytes_for(child.size));
      shrunk.locator = memory.locator();
      shrunk.is_published.store(true);
    }
    const int creator = survivors[0];
    const Deadline deadline{2 * std::min(info().timeout, Milliseconds::max() / 2)};
    for (Backoff backoff; !shrunk.is_published.load(); backoff.pause()) {
      if (deadline.passed() || context_.has_left(creator) || context_.state_of(creator) == ProcessState::dead)
        info().raise(ErrorKind::peer, "shrink", site, {info().who(creator), " was lost during the shrink"});
    }
    return attach(this, child, processes_of(child), std::move(memory), shrunk.locator, checks_order(), site);
  }

  /// A world rank's rank in this communicator.
  [[nodiscard]] std::size_t index_of(int world_rank) const {
    return static_cast<std::size_t>(std::ranges::find(info().world_ranks, world_rank) -
                                    info().world_ranks.begin());
  }

  [[nodiscard]] std::vector<int> processes_of(const CommInfo& child) const {
    std::vector<int> processes;
    for (const int world_rank : child.world_ranks)
      processes.push_back(context_.processes[index_of(world_rank)]);
    return processes;
  }

  std::vector<SharedMemoryLocator> gather_locators(const SharedMemory& own, Origin origin, const Site& site) {
    std::vector<SharedMemoryLocator> locators(to_size(info().size));
    const std::span one{&own.locator(), 1};
    algorithms_.run_unfused({.kind = Kind::all_gather,
                             .origin = origin,
                             .in = region_of(one),
                             .out = region_of(locators),
                             .site = site});
    return locators;
  }

  ShmContext context_;
  Algorithms algorithms_{context_};
  std::vector<P2pCounters> counters_;  // to and from each rank
  std::size_t shrink_attempts_ = 0;
};

}  // namespace tutti::detail::shm
