#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include <tutti/backend/shm/engine.hpp>
#include <tutti/backend/shm/survivors.hpp>
#include <tutti/bootstrap/rendezvous.hpp>
#include <tutti/os/backoff.hpp>

// How communicators and their shared memory come to be.
namespace tutti::detail::shm {

inline constexpr const char* one_machine_only =
    "this job spans machines, but tutti::Host shares memory on one; use tutti::Mpi for CPUs or "
    "tutti::Nccl for GPUs, or start all ranks here";

template <Lazy Later>
std::unique_ptr<Engine<Later>> Engine<Later>::connect(const Options& options, const Site& site) {
  const bool asks_for_check = cpu::asks_for_check(options);
  JobConfig job{options, site};
  if (job.size > max_ranks)
    refuse("init", site,
           {job.size_source, " is ", job.size, ", but Host takes at most ", max_ranks, " ranks"});
  if (job.one_machine == false || (!job.one_machine && is_another_machine(job.master)))
    refuse("init", site, {one_machine_only});
  job.one_machine = true;

  SharedMemory memory = job.rank == 0 ? SharedMemory::create(Board::bytes_for(job.size)) : SharedMemory{};
  RendezvousResult rendezvous = run_rendezvous(job, {}, bytes_of(memory.locator()), site);
  std::vector<int> processes;
  for (const PeerInfo& card : rendezvous.peers) processes.push_back(card.process);
  return join(nullptr, std::move(rendezvous.info), std::move(processes), std::move(memory),
              ByteReader{rendezvous.root_payload}.take<SharedMemoryLocator>(), asks_for_check, site);
}

template <Lazy Later>
std::unique_ptr<Engine<Later>> Engine<Later>::split(const CommInfo* child, int /*color*/,
                                                    const Options& options, const Site& site) {
  const bool leads = child != nullptr && child->rank == 0;
  SharedMemory memory =
      or_fail([&] { return leads ? SharedMemory::create(Board::bytes_for(child->size)) : SharedMemory{}; });
  const std::vector<SharedMemoryLocator> locators =
      gather_locators(memory, origin_named<"split or new_group">(), site);
  if (child == nullptr) return nullptr;
  return or_fail([&] {
    return join(this, *child, processes_of(*child), std::move(memory),
                locators[place_of(child->world_ranks[0])], options.check.value_or(link_.checks), site);
  });
}

template <Lazy Later>
std::unique_ptr<Engine<Later>> Engine<Later>::shrink(const Site& site) {
  queue_.drain();
  while (shrinks_ < Seat::shrink_attempts) {
    const std::size_t attempt = shrinks_++;
    const std::vector<int> survivors = agree_on_survivors(link_, attempt);
    if (survivors.empty()) info().raise(ErrorKind::peer, "shrink", site, {left_behind});
    try {
      return join_survivors(survivors, attempt, site);
    } catch (const PeerError&) {  // one of them has died since
      if (shrinks_ == Seat::shrink_attempts) throw;
    }
  }
  info().refuse("shrink", site,
                {"this communicator has been shrunk too often; shrink the one that came of it"});
}

template <Lazy Later>
Allocation Engine<Later>::allocate_symmetric(std::size_t bytes, const Site& site) {
  if (info().size == 1) return allocate(bytes, 0);
  const std::size_t stride = (bytes + page - 1) / page * page;
  if (stride > SIZE_MAX / 2 / to_size(info().size))
    info().refuse("allocate_symmetric", site, {bytes, " bytes are too many"});
  const std::size_t total = stride * to_size(info().size);
  const auto memory = std::make_shared<SharedMemory>();
  if (info().rank == 0) *memory = or_fail([&] { return SharedMemory::create(total); });
  const SharedMemoryLocator locator = gather_locators(*memory, origin_named<"allocate_symmetric">(), site)[0];
  if (info().rank != 0) *memory = or_fail([&] { return SharedMemory::attach(locator, total); });
  if (!*memory) link_.look_for_deaths();
  if (!*memory)
    link_.fail(ErrorKind::peer,
               text({info().who(0), " of ", info().label(), " left during allocate_symmetric"}));
  check("allocate_symmetric", site);
  run({.origin = origin_named<"allocate_symmetric">(), .site = site});
  memory->disable_attach();
  std::byte* own = memory->data() + stride * to_size(info().rank);
  algorithms_.windows.add(memory, own, stride);
  return {memory, own};
}

/// Waits until all ranks have attached. Whenever a failure comes, either all of them throw or none does,
/// so that the survivors of a shrink never end up in different communicators.
template <Lazy Later>
void Engine<Later>::meet(const Site& site) {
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

/// Attaches to the memory that the communicator's rank 0 offers, unless this is that rank.
template <Lazy Later>
std::unique_ptr<Engine<Later>> Engine<Later>::join(const Engine* parent, CommInfo info,
                                                   std::vector<int> processes, SharedMemory memory,
                                                   const SharedMemoryLocator& locator, bool asks_for_check,
                                                   const Site& site) {
  if (!memory) memory = SharedMemory::attach(locator, Board::bytes_for(info.size));
  if (!memory) {
    info.raise(ErrorKind::peer, "init", site,
               {"the shared memory of ", info.who(0), " is out of reach: that rank has died, or runs as ",
                "another user or in another container"});
  }
  return std::make_unique<Engine>(parent, std::move(info), std::move(processes), std::move(memory),
                                  asks_for_check, site);
}

template <Lazy Later>
std::unique_ptr<Engine<Later>> Engine<Later>::join_survivors(std::span<const int> survivors,
                                                             std::size_t attempt, const Site& site) const {
  const CommInfo child = info().subset(survivors, ~attempt);
  Notices::Successor& successor = link_.board.notices().successors[attempt];
  SharedMemory memory;
  if (child.rank == 0) {
    memory = SharedMemory::create(Board::bytes_for(child.size));
    successor.locator = memory.locator();
    successor.offered.store(true);
  }
  const Deadline deadline{2 * std::min(info().timeout, Milliseconds::max() / 2)};
  for (Backoff backoff; !successor.offered.load(); backoff.pause()) {
    if (deadline.passed() || link_.has_left(survivors[0]) ||
        link_.state_of(survivors[0]) == Vitals::State::dead) {
      info().raise(ErrorKind::peer, "shrink", site,
                   {info().who(survivors[0]), " was lost during the shrink"});
    }
  }
  return join(this, child, processes_of(child), std::move(memory), successor.locator, link_.checks, site);
}

template <Lazy Later>
std::size_t Engine<Later>::place_of(int world_rank) const {
  return static_cast<std::size_t>(
      std::find(info().world_ranks.begin(), info().world_ranks.end(), world_rank) -
      info().world_ranks.begin());
}

template <Lazy Later>
std::vector<int> Engine<Later>::processes_of(const CommInfo& child) const {
  std::vector<int> processes;
  for (const int world_rank : child.world_ranks) processes.push_back(link_.processes[place_of(world_rank)]);
  return processes;
}

template <Lazy Later>
std::vector<SharedMemoryLocator> Engine<Later>::gather_locators(const SharedMemory& own, Origin origin,
                                                                const Site& site) {
  std::vector<SharedMemoryLocator> locators(to_size(info().size));
  const std::span one{&own.locator(), 1};
  run({.kind = Kind::all_gather,
       .origin = origin,
       .in = region_of(one),
       .out = region_of(locators),
       .site = site});
  return locators;
}

}  // namespace tutti::detail::shm
