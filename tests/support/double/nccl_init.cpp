// NCCL's entry points that make communicators.
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <random>

#include "group.hpp"
#include "rendezvous.hpp"

using namespace doubled;

namespace {

/// What an ncclUniqueId holds.
struct UniqueId {
  static constexpr std::uint64_t genuine = 0x7475747469646f75;

  std::uint64_t seal;
  std::uint64_t name;
};

void remember(ncclConfig_t config) {
  auto& state = immortal<NcclState>();
  for (const char** const text : {&config.netName, &config.commName}) {
    if (*text != nullptr) *text = state.config_strings.emplace(*text).first->c_str();
  }
  state.last_config = config;
}

/// Checks `config`, and says whether a communicator made with it blocks.
bool configure(const ncclConfig_t* config, bool blocking_without_config) {
  bool blocking = blocking_without_config;
  if (config != nullptr) {
    constexpr int unset = NCCL_CONFIG_UNDEF_INT;
    const ncclConfig_t defaults = NCCL_CONFIG_INITIALIZER;
    require_argument(config->magic == defaults.magic, "the config lacks NCCL_CONFIG_INITIALIZER");
    remember(*config);
    require_argument(config->blocking == unset || config->blocking == 0 || config->blocking == 1,
                     "invalid value of blocking");
    for (const int limit : {config->minCTAs, config->maxCTAs}) {
      require_argument(limit == unset || limit > 0, "a limit on CTAs must be positive");
    }
    require_argument(config->maxCTAs == unset || config->minCTAs <= config->maxCTAs,
                     "minCTAs exceeds maxCTAs");
    blocking = config->blocking != 0;
  }
  return setting("NCCL_COMM_BLOCKING", blocking ? 1 : 0) != 0;
}

void connect(Communicator& comm, const AbortFlag& abort) {
  const auto rank = static_cast<std::size_t>(comm.rank);
  const auto size = static_cast<std::size_t>(comm.size);
  comm.fabric.emplace(share_memory(comm.name, rank, size, Fabric::footprint(size), abort), rank, size,
                      comm.abort);
}

struct Seat {
  std::size_t host;
  int device;

  auto operator<=>(const Seat&) const = default;
};

Seat seat_of_this_thread() {
  char name[256]{};
  gethostname(name, sizeof name - 1);
  const char* const claimed = std::getenv("NCCL_HOSTID");
  return {std::hash<std::string_view>{}(claimed == nullptr ? name : claimed),
          setting("TUTTI_DOUBLE_FIRST_DEVICE", 0) + this_thread.device};
}

void meet(Communicator& comm, Seat seat) {
  connect(comm, comm.abort);
  const std::vector<Seat> seats = comm.fabric->hosts.exchange(Kind::init, seat);
  if (std::set(seats.begin(), seats.end()).size() != seats.size()) {
    throw NcclError{ncclInvalidUsage, "Duplicate GPU detected: two ranks of one host share a device"};
  }
}

struct Choice {
  int color;
  int key;
  int parent_rank;

  auto operator<=>(const Choice&) const = default;
};

/// Finds `child`'s place among the ranks that chose its color, and connects it to them.
void divide(Communicator& parent, Communicator& child, Choice mine) {
  std::vector<Choice> fellows = parent.fabric->hosts.exchange(Kind::split, mine);
  if (mine.color == NCCL_SPLIT_NOCOLOR) return;
  std::erase_if(fellows, [&](const Choice& other) { return other.color != mine.color; });
  child.size = static_cast<int>(fellows.size());
  child.rank =
      static_cast<int>(std::ranges::count_if(fellows, [&](const Choice& other) { return other < mine; }));
  connect(child, parent.abort);
}

ncclResult_t init(const char* name, ncclComm_t* result, int size, const ncclUniqueId& id, int rank,
                  const ncclConfig_t* config) {
  return grouped_call(name, [&](Group& group) {
    require_argument(result != nullptr, "there is nowhere to put the communicator");
    *result = nullptr;
    fail_if_planned();
    if (config != nullptr) require_version(NCCL_VERSION(2, 14, 0));
    require_argument(rank >= 0 && rank < size, "invalid rank or number of ranks");
    UniqueId unique{};
    std::memcpy(&unique, id.internal, sizeof unique);
    if (unique.seal != UniqueId::genuine) violation("the id did not come from ncclGetUniqueId");

    const auto comm = std::make_shared<Communicator>();
    comm->name = unique.name;
    comm->rank = rank;
    comm->size = size;
    comm->device = this_thread.device;
    comm->blocking = configure(config, true);
    group.join(comm);

    // Written at once, so that an init whose peers never come can be aborted.
    ncclComm_t handle = *result = handles<Communicator>().add(comm);
    const auto withdraw = [comm, handle, result] {
      if (!comm->blocking || comm->abort.raised()) return;
      handles<Communicator>().remove(handle);
      *result = nullptr;
    };
    group.add({.comm = comm,
               .work = [comm, seat = seat_of_this_thread()] { meet(*comm, seat); },
               .failed = withdraw});
  });
}

}  // namespace

// Leaves CUDA alone, so a parent can make an id and then fork its ranks.
ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  if (id == nullptr) return ncclInvalidArgument;
  std::random_device entropy;
  const UniqueId unique{UniqueId::genuine, mix({entropy(), entropy()})};
  *id = {};
  std::memcpy(id->internal, &unique, sizeof unique);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return init(__func__, comm, size, id, rank, nullptr);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return init(__func__, comm, size, id, rank, config);
}

ncclResult_t ncclCommSplit(ncclComm_t handle, int color, int key, ncclComm_t* result, ncclConfig_t* config) {
  return grouped_call(__func__, [&](Group& group) {
    require_argument(result != nullptr, "there is nowhere to put the communicator");
    *result = nullptr;
    require_version(NCCL_VERSION(2, 18, 0));
    const CommunicatorPtr parent = find_communicator(handle);
    group.join(parent);
    fail_if_planned();
    if (color < NCCL_SPLIT_NOCOLOR) violation("a color is NCCL_SPLIT_NOCOLOR or not negative");

    const auto child = std::make_shared<Communicator>();
    child->blocking = configure(config, parent->blocking);
    child->name = mix({parent->name, ++parent->splits, static_cast<std::uint64_t>(color)});
    child->device = parent->device;
    const auto deliver = [child, result] {
      if (child->fabric) *result = handles<Communicator>().add(child);
    };
    group.add({.comm = parent,
               .work = [=] { divide(*parent, *child, {color, key, parent->rank}); },
               .succeeded = deliver});
  });
}
