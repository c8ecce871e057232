#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include <tutti/backend/cpu/order_check.hpp>
#include <tutti/backend/shm/algorithms.hpp>
#include <tutti/backend/shm/handover.hpp>
#include <tutti/backend/shm/survivors.hpp>
#include <tutti/backend/shm/world.hpp>
#include <tutti/comm/backend.hpp>
#include <tutti/os/backoff.hpp>

namespace tutti::detail::shm {

/// Host's cpu::Transport. A communicator's rank 0 creates its shared memory, and hands it over. The others
/// get the locator from the rendezvous or from the parent communicator.
class ShmTransport {
 public:
  using Transfer = shm::Transfer;
  using TransferSet = shm::TransferSet;

  /// How a communicator comes to be.
  struct Creation {
    Op op;                     ///< the barrier that ends it
    const ShmContext* parent;  ///< see handover.hpp
    bool asks_for_check;
  };

  /// Collective. Only rank 0 has a `server`.
  ShmTransport(Members members, SharedMemory memory, const DescriptorServer* server, const Creation& creation)
      : context_{std::move(members), std::move(memory)}, counters_(2 * to_size(context_.info.size)) {
    ControlBlock& control = context_.layout.control();
    control.cpus.add_this_rank();
    if (creation.asks_for_check) control.checks_order.store(true);
    wait_until_all_attached(server, creation);
    context_.checks_order = control.checks_order.load();
    context_.wait_policy = WaitPolicy::of(control.cpus, info().size);
    context_.memory.close_file();
  }

  [[gnu::cold]] static std::unique_ptr<ShmTransport> connect(const JobConfig& job, const Options& options,
                                                             const Site& site) {
    const Creation creation{
        {.origin = origin_named<"init">(), .site = site}, nullptr, cpu::asks_for_check(options)};
    OfferedMemory offered;
    const World world = meet_world(job, offered, site);
    try {
      return attach(world.members, offered, world.locator, creation);
    } catch (const BackendError& error) {
      world.members.info.raise(ErrorKind::backend, "init", site, {reason_of(error)});
    }
  }

  std::unique_ptr<ShmTransport> split(const CommInfo* child, int /*color*/, const Options& options,
                                      const Site& site) {
    const Op op{.origin = origin_named<"split or new_group">(), .site = site};
    OfferedMemory offered;
    try {
      if (child != nullptr && child->rank == 0)
        offered.create(ShmLayout::bytes_for(child->size), child->size);
      const std::vector<DescriptorLocator> locators = gather_locators(offered.locator(), op);
      if (child == nullptr) return nullptr;
      return attach_child(*child, offered, locators[context_.index_of(child->world_ranks[0])],
                          {op, &context_, options.check.value_or(checks_order())});
    } catch (const BackendError& error) {
      fail_for_own_error(error, op);
    }
  }

  std::unique_ptr<ShmTransport> shrink(const Site& site) {
    const Op op{.origin = origin_named<"shrink">(), .site = site};
    while (shrink_attempts_ < max_shrink_attempts) {
      const std::size_t attempt = shrink_attempts_++;
      const std::vector<int> survivors = agree_on_survivors(context_, attempt);
      if (survivors.empty()) info().raise(ErrorKind::peer, "shrink", site, {left_behind});
      try {
        return connect_survivors(survivors, attempt, op);
      } catch (const PeerError&) {  // one of them has died or failed since
        if (shrink_attempts_ == max_shrink_attempts) throw;
      } catch (const BackendError& error) {
        decline_shrink();
        fail_for_own_error(error, op);
      }
    }
    info().refuse("shrink", site,
                  {"this communicator has been shrunk too often; shrink the one that came of it"});
  }
  void decline_shrink() const { context_.own_slot().declines_shrink.store(true); }

  /// Collective. Rank 0 creates one window, with a buffer for each rank.
  Allocation allocate_symmetric(std::size_t bytes, const Site& site) {
    const Op op{.origin = origin_named<"allocate_symmetric">(), .site = site};
    const std::size_t stride = round_up_to_page(bytes);
    if (bytes > SIZE_MAX / 2 / to_size(info().size))
      info().refuse(name_of(op), site, {bytes, " bytes are too many"});
    const std::size_t total = stride * to_size(info().size);
    OfferedMemory offered;
    try {
      if (info().rank == 0) offered.create(total, info().size);
      const DescriptorLocator locator = gather_locators(offered.locator(), op)[0];
      if (offered.server) {
        serve_memory(context_, &context_, *offered.server, offered.memory.file(), op);
        offered.server.reset();
        offered.memory.close_file();
      } else {
        offered.memory = fetch_memory(context_, &context_, locator, total, op);
      }
    } catch (const BackendError& error) {
      fail_for_own_error(error, op);
    }
    check(name_of(op), site);
    algorithms_.run_unfused(op);
    const auto window = std::make_shared<WindowMemory>(std::move(offered.memory), stride, info().rank);
    context_.peer_memory.windows.add(window, {window->own, bytes}, stride);
    return {window, window->own};
  }

  [[nodiscard]] const CommInfo& info() const { return context_.info; }
  [[nodiscard]] bool checks_order() const { return context_.checks_order; }

  [[gnu::always_inline]] void run(const Op& op) { algorithms_.run(op); }
  void run(std::span<const Op* const> ops) { algorithms_.run(ops); }
  void run_checked(const Op& op, bool followed) { algorithms_.run_checked(op, followed); }
  RoundProtocol& begin_rounds(const Op& op) { return algorithms_.begin_rounds(op); }
  void complete_round() { algorithms_.rounds.complete_round(); }

  bool try_complete_round(const Op& op) {
    check(name_of(op), op.site);
    if (!algorithms_.rounds.try_complete_round_in(op)) return false;
    if (const std::optional<Failure> leaver = algorithms_.rounds.find_leaver())
      info().raise(ErrorKind::mismatch, name_of(op), op.site,
                   {leaver->message});  // they made different calls
    return true;
  }

  /// The later of a sender and its receiver to leave finds it. A sender marks its receiver and then looks
  /// whether that has left; a receiver leaves and then looks for the mark, so it need not read unused rings.
  [[nodiscard, gnu::cold]] std::optional<Failure> find_unreceived_send() const {
    const int rank = info().rank;
    std::optional<Failure> found;
    leave();
    for (int peer = 0; peer < info().size; ++peer) {
      if (counters_[2 * to_size(peer)].chunks == 0) continue;
      context_.layout.rank_slot(peer).has_lost_sender.store(true);
      if (!found && context_.has_left(peer)) found = unreceived_send(context_, rank, peer);
    }
    for (int peer = 0; !found && peer < info().size && context_.own_slot().has_lost_sender.load(); ++peer)
      found = unreceived_send(context_, peer, rank);
    return found;
  }

  void synchronize(const Op& op) {
    check(name_of(op), op.site);
    algorithms_.rounds.complete_round_in(op);
  }

  [[nodiscard]] PeerStatus probe(int peer) const {
    return peer_status(context_, peer, counters_[2 * to_size(peer)], counters_[2 * to_size(peer) + 1]);
  }

  Transfer begin_transfer(const Op& op, bool synchronous) {
    algorithms_.rounds.collect_posted_in(op);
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
  [[gnu::cold]] static std::unique_ptr<ShmTransport> attach(Members members, OfferedMemory& offered,
                                                            const DescriptorLocator& locator,
                                                            const Creation& creation) {
    if (!offered.memory) {
      offered.memory = fetch_memory(members, creation.parent, locator,
                                    ShmLayout::bytes_for(members.info.size), creation.op);
    }
    return std::make_unique<ShmTransport>(std::move(members), std::move(offered.memory),
                                          offered.server ? &*offered.server : nullptr, creation);
  }

  /// A child shares the machine with all of the job's ranks, so it waits as they do.
  [[gnu::cold]] std::unique_ptr<ShmTransport> attach_child(const CommInfo& info, OfferedMemory& offered,
                                                           const DescriptorLocator& locator,
                                                           const Creation& creation) const {
    std::unique_ptr<ShmTransport> child = attach(context_.of(info), offered, locator, creation);
    child->context_.wait_policy = context_.wait_policy;
    return child;
  }

  /// Whenever a failure comes, either all ranks throw or none does, so that the survivors of a shrink never
  /// end up in different communicators. Rank 0 posts before it serves, so that no rank takes it for late.
  [[gnu::cold]] void wait_until_all_attached(const DescriptorServer* server, const Creation& creation) {
    std::atomic<KeepOrDrop>& decision = context_.layout.control().creation;
    RoundProtocol& rounds = algorithms_.rounds;
    const Op& barrier = creation.op;
    rounds.begin(barrier, {});
    rounds.post();
    try {
      if (server != nullptr)
        serve_memory(context_, creation.parent, *server, context_.memory.file(), barrier);
      rounds.complete_round();
    } catch (const Error& error) {
      fail(failures::cannot_go_on(info(),
                                  reason_of(error)));  // unless the error is the communicator's failure
      if (decide(decision, KeepOrDrop::drop) == KeepOrDrop::drop) throw;
      rounds.complete_round();
    }
    if (decide(decision, KeepOrDrop::keep) == KeepOrDrop::drop) check(name_of(barrier), barrier.site);
  }

  /// The first survivor creates the memory, and publishes its locator in this communicator's.
  [[nodiscard]] std::unique_ptr<ShmTransport> connect_survivors(std::span<const int> survivors,
                                                                std::size_t attempt, const Op& op) const {
    const CommInfo child = info().subset(survivors, ~attempt);
    ControlBlock::ShrunkCommLocator& shrunk = context_.layout.control().shrunk_comms[attempt];
    OfferedMemory offered;
    if (child.rank == 0) {
      offered.create(ShmLayout::bytes_for(child.size), child.size);
      shrunk.locator = offered.locator();
      shrunk.is_published.store(true);
    }
    const int creator = survivors[0];
    const Deadline deadline{2 * std::min(info().timeout, Milliseconds::max() / 2)};
    for (Backoff backoff; !shrunk.is_published.load(); backoff.pause()) {
      if (deadline.passed() || is_out_of_shrink(context_, creator))
        info().raise(ErrorKind::peer, "shrink", op.site,
                     {info().who(creator), " was lost during the shrink"});
    }
    return attach_child(child, offered, shrunk.locator, {op, nullptr, checks_order()});
  }

  std::vector<DescriptorLocator> gather_locators(const DescriptorLocator& own, const Op& op) {
    std::vector<DescriptorLocator> locators(to_size(info().size));
    const std::span one{&own, 1};
    algorithms_.run_unfused({.kind = Kind::all_gather,
                             .origin = op.origin,
                             .in = region_of(one),
                             .out = region_of(locators),
                             .site = op.site});
    return locators;
  }

  /// Tells the peers of an error that is this rank's alone, and throws it with the name of the call.
  [[noreturn, gnu::cold]] void fail_for_own_error(const BackendError& error, const Op& op) const {
    fail(failures::cannot_go_on(info(), reason_of(error)));
    info().raise(ErrorKind::backend, name_of(op), op.site, {reason_of(error)});
  }

  ShmContext context_;
  Algorithms algorithms_{context_};
  std::vector<P2pCounters> counters_;  // to and from each rank
  std::size_t shrink_attempts_ = 0;
};

}  // namespace tutti::detail::shm
