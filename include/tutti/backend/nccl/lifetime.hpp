#pragma once

#include <algorithm>
#include <exception>
#include <memory>
#include <numeric>
#include <utility>

#include <tutti/backend/nccl/engine.hpp>

// How communicators come to be, and how they end.
namespace tutti::detail::nccl {

inline std::unique_ptr<Engine> Engine::connect(const Options& options, const Site& site) {
  return connect(Job{options, site}, options, site);
}

inline std::unique_ptr<Engine> Engine::connect(const Job& job, const Options& options, const Site& site) {
  Settings settings = Settings{}.with(options);
  count_devices();
  expect_matching_library();
  const auto switchboard = std::make_shared<Switchboard>(job);
  switchboard->own_card.checks = settings.checks ? 1 : 0;
  const ncclUniqueId own_id = job.rank == 0 ? make_unique_id() : ncclUniqueId{};
  Meeting meeting = Rendezvous{job, site}.meet(switchboard->own_card, bytes_of(own_id));
  switchboard->cards = std::move(meeting.cards);
  for (const Card& card : switchboard->cards) settings.checks |= card.checks != 0;

  const int device = choose_device(options, job, switchboard->cards, site);
  expect(cudaSetDevice(device), "select the CUDA device");
  return create(std::move(meeting.team), switchboard, device, settings,
                Reader{meeting.gift}.take<ncclUniqueId>(), site);
}

inline std::unique_ptr<Engine> Engine::create(Team team, const std::shared_ptr<Switchboard>& switchboard,
                                              int device, const Settings& settings, const ncclUniqueId& id,
                                              const Site& site) {
  const auto handle = std::make_shared<Handle>(device);
  auto engine = std::make_unique<Engine>(std::move(team), switchboard, handle, settings);
  const Sideline creation{[handle, id, config = settings.config(), size = engine->team().size,
                           rank = engine->team().rank]() mutable {
    return handle->create(
        [&](ncclComm_t* comm) { return ncclCommInitRankConfig(comm, size, id, rank, &config); });
  }};
  try {
    engine->link_.await("init", site, [&] { return creation.done(); });
  } catch (const PeerError&) {
    // The peer may have failed after it was made. Others hold it then, and this rank must shrink it with
    // them.
    creation.await(Deadline{Milliseconds{500}});
    if (creation.result() != ncclSuccess) throw;
  }
  engine->link_.settle(static_cast<ncclResult_t>(creation.result()), "init", site);
  return engine;
}

inline std::unique_ptr<Engine> Engine::borrow(ncclComm_t comm, const Options& options, const Site& site) {
  if (comm == nullptr) refuse("borrow", site, {"the ncclComm_t is null"});
  expect_matching_library();
  Team team{.id = std::hash<std::string>{}(launch_id()),
            .name = options.name.empty() ? "borrowed" : options.name,
            .timeout = options.timeout};
  int device = 0;
  for (const ncclResult_t result : {ncclCommUserRank(comm, &team.rank), ncclCommCount(comm, &team.size),
                                    ncclCommCuDevice(comm, &device)}) {
    if (result != ncclSuccess) raise(Fault::backend, {"cannot borrow the ncclComm_t: ", explain(result)});
  }
  team.world_ranks.resize(to_size(team.size));
  std::iota(team.world_ranks.begin(), team.world_ranks.end(), 0);
  const DeviceScope scope{device};
  return std::make_unique<Engine>(std::move(team), nullptr, std::make_shared<Handle>(device, comm),
                                  Settings{}.with(options));
}

inline std::unique_ptr<Engine> Engine::split(const Team* child, int color, const Options& options,
                                             const Site& site) {
  const DeviceScope scope{device()};
  const Settings settings = settings_.with(options);
  const auto handle = std::make_shared<Handle>(device());
  std::unique_ptr<Engine> engine;
  if (child != nullptr)
    engine = std::make_unique<Engine>(*child, link_.mailbox ? link_.mailbox->switchboard() : nullptr, handle,
                                      settings);

  const Link::Use use{link_, "split", site};
  const Sideline creation{[handle, parent = use.comm, config = settings.config(),
                           color = child != nullptr ? color : NCCL_SPLIT_NOCOLOR,
                           key = child != nullptr ? child->rank : 0]() mutable {
    return handle->create([&](ncclComm_t* comm) { return ncclCommSplit(parent, color, key, comm, &config); },
                          parent);
  }};
  try {
    link_.await("split", site, [&] { return creation.done(); });
    link_.settle(static_cast<ncclResult_t>(creation.result()), "split", site);
  } catch (const Error& error) {
    if (engine) engine->fail({Fault::peer, error.what()});
    handle->end(false, Deadline{Milliseconds{0}});
    throw;
  }
  return engine;
}

inline std::unique_ptr<Engine> Engine::shrink(const Site& site) {
  if (!link_.mailbox)
    team().refuse("shrink", site,
                  {"the ranks of a borrowed communicator have no way to find each other; use tutti::init"});
  if (!link_.mailbox->own().get(link_.mailbox->key({"resigned"})).empty())
    team().raise(Fault::peer, "shrink", site, {left_behind});
  const DeviceScope scope{device()};
  for (constexpr std::size_t attempts = 8;;) {
    const std::size_t attempt = shrinks_++;
    const Survivors survivors{team(), *link_.mailbox, attempt};
    if (std::ranges::find(survivors.ranks, team().rank) == survivors.ranks.end())
      team().raise(Fault::peer, "shrink", site, {left_behind});
    try {
      return create(team().subset(survivors.ranks, ~attempt), link_.mailbox->switchboard(), device(),
                    settings_, survivors.id, site);
    } catch (const PeerError&) {  // one of them has died since
      if (shrinks_ >= attempts) throw;
    }
  }
}

/// Lets this rank's calls finish, since its peers need that, and then tells them that it has gone.
inline void Engine::leave() noexcept {
  if (process_ != ::getpid() || std::exchange(has_left_, true)) return;
  if (trace_) trace_->flush();
  try {
    const DeviceScope scope{device()};
    // An exception may be why this rank's calls will never be matched.
    const Deadline patience{std::uncaught_exceptions() > exceptions_ ? Milliseconds{500}
                                                                     : Milliseconds::max()};
    check("the destructor", {});
    const auto is_idle = idleness({});
    bool finished = false;
    link_.await("the destructor", {}, [&] {
      return (finished = is_idle() && !(cross_check_ && cross_check_->is_awaited())) || patience.passed();
    });
    if (!finished)
      fail({Fault::peer, text({team().who(team().rank), " of ", team().label(),
                               " left with an exception, before its calls had finished"})});
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it has failed, or CUDA has unloaded
  }
  if (!link_.health.has_failed()) link_.watchdog.say_farewell();
  link_.watchdog.stop();
  if (!link_.health.has_failed()) return;
  // Freeing device memory waits for stuck kernels. After `exit`, no destructor would abort them first.
  const Deadline brief{std::chrono::seconds{1}};
  link_.handle->end(false, brief);
  if (link_.handle->owned()) return;
  Sideline{[staging = std::move(staging_)]() mutable {  // only its owner may abort a borrowed one
    const Staging freed = std::move(staging);
    return 0;
  }}
      .await(brief);
}

}  // namespace tutti::detail::nccl
