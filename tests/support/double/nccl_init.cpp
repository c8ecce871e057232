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

/// Where a rank runs.
struct Location {
  std::size_t host;
  std::uint64_t process;
  int device;
};

Location location_of(int device) {
  static const std::uint64_t process_name =
      mix({std::random_device{}(), static_cast<std::uint64_t>(getpid())});
  char name[256]{};
  gethostname(name, sizeof name - 1);
  const char* const claimed = std::getenv("NCCL_HOSTID");
  return {std::hash<std::string_view>{}(claimed == nullptr ? name : claimed), process_name,
          setting("TUTTI_DOUBLE_FIRST_DEVICE", 0) + device};
}

/// Maps the ranks' shared memory, and waits until all have said there where they are.
void bootstrap(Communicator& comm, const Location& location) {
  const auto rank = static_cast<std::size_t>(comm.rank);
  const auto size = static_cast<std::size_t>(comm.size);
  Fabric& fabric = comm.fabric.emplace(share_file(comm.name, rank, size, Fabric::footprint(size), comm.abort),
                                       rank, size, comm.abort);
  RankState& own = fabric.state(rank);
  own.host = location.host;
  own.process = location.process;
  own.device = location.device;
  fabric.hosts.barrier({Kind::init});

  std::set<std::pair<std::size_t, int>> devices;
  for (std::size_t peer = 0; peer < size; ++peer)
    devices.emplace(fabric.state(peer).host, fabric.state(peer).device);
  if (devices.size() != size) {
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
void divide(Communicator& parent, Communicator& child, Choice mine, const Location& location) {
  std::vector<Choice> fellows = parent.fabric->hosts.all_gather(Kind::split, mine);
  if (mine.color == NCCL_SPLIT_NOCOLOR) return;
  std::erase_if(fellows, [&](const Choice& other) { return other.color != mine.color; });
  child.size = static_cast<int>(fellows.size());
  child.rank =
      static_cast<int>(std::ranges::count_if(fellows, [&](const Choice& other) { return other < mine; }));
  bootstrap(child, location);
}

/// An init that fails within a group, be it the entry point's own, leaves a handle to abort.
ncclResult_t init(const char* name, ncclComm_t* result, int size, const ncclUniqueId& id, int rank,
                  const ncclConfig_t* config, bool opens_group) {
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
    const auto failed = [comm, handle, result,
                         withdraws = comm->blocking && !opens_group && !group.nested()] {
      if (comm->blocking) comm->error = ncclInternalError;
      if (!withdraws || comm->abort.raised()) return;
      handles<Communicator>().remove(handle);
      *result = nullptr;
    };
    bind_context();
    group.add({.comm = comm,
               .work = [comm, location = location_of(comm->device)] { bootstrap(*comm, location); },
               .failed = failed});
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
  return init(__func__, comm, size, id, rank, nullptr, false);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  return init(__func__, comm, size, id, rank, config, true);
}

// A split that fails leaves a child to abort.
ncclResult_t ncclCommSplit(ncclComm_t handle, int color, int key, ncclComm_t* result, ncclConfig_t* config) {
  return hide_progress(grouped_call(__func__, [&](Group& group) {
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
    const bool has_child = color != NCCL_SPLIT_NOCOLOR;
    if (has_child) parent->unfinished_child = child;
    const auto succeeded = [=] {
      if (!has_child) return;
      parent->unfinished_child = nullptr;
      *result = handles<Communicator>().add(child);
    };
    const auto failed = [=] {
      child->error = ncclInternalError;
      if (has_child) *result = handles<Communicator>().add(child);
    };
    bind_context();
    group.add({.comm = parent,
               .work =
                   [=, location = location_of(child->device)] {
                     divide(*parent, *child, {color, key, parent->rank}, location);
                   },
               .succeeded = succeeded,
               .failed = failed});
  }));
}
