// NCCL's entry points that make communicators.
#include <algorithm>
#include <span>

#include "control.hpp"
#include "nccl_call.hpp"

namespace simulator {
namespace {

/// An id holds the twin's in these last bytes, which real NCCL leaves zero.
std::span<char, 32> twin_part(ncclUniqueId& id) { return std::span{id.internal}.last<32>(); }

/// Takes the twin's id out of `id`.
ncclUniqueId extract_twin_id(ncclUniqueId& id) {
  ncclUniqueId twin{};
  std::ranges::copy(twin_part(id), twin.internal);
  std::ranges::fill(twin_part(id), 0);
  return twin;
}

/// Makes the twin of `real`, in the open group.
ncclResult_t init_twin(ncclComm_t real, int size, const ncclUniqueId& id, int rank, ncclConfig_t* config) {
  const auto pair = std::make_shared<Pair>();
  pair->real = real;
  const ncclResult_t result = twin_ncclCommInitRankConfig(&pair->twin, size, id, rank, config);
  pair->publish();
  return result;
}

/// `init_real` makes a communicator at the address that it is given. As in NCCL, the program has the handle
/// before the call blocks, so that another thread can abort it.
template <std::invocable<ncclComm_t*> InitReal>
ncclResult_t init_pair(ncclComm_t* comm, int size, const ncclUniqueId& twin_id, int rank,
                       ncclConfig_t* config, InitReal init_real) {
  return in_group([&] {
    ncclComm_t real = nullptr;
    const ncclResult_t result = then_twin(init_real(comm != nullptr ? &real : nullptr),
                                          [&] { return init_twin(real, size, twin_id, rank, config); });
    if (comm != nullptr) __atomic_store_n(comm, real, __ATOMIC_RELEASE);
    return result;
  });
}

}  // namespace
}  // namespace simulator

using namespace simulator;

ncclResult_t pncclGetUniqueId(ncclUniqueId* id) {
  return then_twin(REAL(ncclGetUniqueId)(id), [&] {
    if (std::ranges::any_of(twin_part(*id), [](char byte) { return byte != 0; }))
      unsupported("this NCCL leaves no room in an ncclUniqueId");
    ncclUniqueId twin{};
    const ncclResult_t result = twin_ncclGetUniqueId(&twin);
    std::copy_n(twin.internal, twin_part(*id).size(), twin_part(*id).begin());
    return result;
  });
}
ALIAS_OF_PROFILING_NAME(ncclGetUniqueId);

ncclResult_t pncclCommInitRankConfig(ncclComm_t* comm, int size, ncclUniqueId id, int rank,
                                     ncclConfig_t* config) {
  return init_pair(comm, size, extract_twin_id(id), rank, config, [&](ncclComm_t* real) {
    return REAL(ncclCommInitRankConfig)(real, size, id, rank, config);
  });
}
ALIAS_OF_PROFILING_NAME(ncclCommInitRankConfig);

ncclResult_t pncclCommInitRank(ncclComm_t* comm, int size, ncclUniqueId id, int rank) {
  return pncclCommInitRankConfig(comm, size, id, rank, nullptr);
}
ALIAS_OF_PROFILING_NAME(ncclCommInitRank);

ncclResult_t pncclCommInitRankScalable(ncclComm_t* comm, int size, int rank, int id_count, ncclUniqueId* ids,
                                       ncclConfig_t* config) {
  std::vector<ncclUniqueId> real_ids(ids, ids + std::max(id_count, 0));
  ncclUniqueId twin_id{};
  for (ncclUniqueId& id : real_ids) twin_id = extract_twin_id(id);
  return init_pair(comm, size, twin_id, rank, config, [&](ncclComm_t* real) {
    return REAL(ncclCommInitRankScalable)(real, size, rank, id_count, real_ids.data(), config);
  });
}
ALIAS_OF_PROFILING_NAME(ncclCommInitRankScalable);

ncclResult_t pncclCommInitAll(ncclComm_t* comms, int count, const int* devices) {
  const auto init_twins = [&] {
    ncclUniqueId id{};
    ncclResult_t result = twin_ncclGetUniqueId(&id);
    int current = 0;
    cudaGetDevice(&current);
    for (int rank = 0; rank < count && !failed(result); ++rank) {
      cudaSetDevice(devices != nullptr ? devices[rank] : rank);
      result = init_twin(comms[rank], count, id, rank, nullptr);
    }
    cudaSetDevice(current);
    return result;
  };
  return in_group([&] { return then_twin(REAL(ncclCommInitAll)(comms, count, devices), init_twins); });
}
ALIAS_OF_PROFILING_NAME(ncclCommInitAll);

ncclResult_t pncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t* result, ncclConfig_t* config) {
  if (result == nullptr) return real_failed(REAL(ncclCommSplit)(comm, color, key, nullptr, config));
  *result = nullptr;
  const auto parent = Pair::of(comm);
  const auto child = std::make_shared<Pair>();
  return without_progress(in_group([&] {
    deliver_after_group(parent, [child, result] {
      child->publish();
      __atomic_store_n(result, child->real, __ATOMIC_RELEASE);
    });
    return then_twin(REAL(ncclCommSplit)(comm, color, key, &child->real, config),
                     [&] { return twin_ncclCommSplit(parent->twin, color, key, &child->twin, config); });
  }));
}
ALIAS_OF_PROFILING_NAME(ncclCommSplit);

ncclResult_t pncclCommShrink(ncclComm_t /*comm*/, int* /*excluded*/, int /*count*/, ncclComm_t* /*result*/,
                             ncclConfig_t* /*config*/, int /*flags*/) {
  unsupported("the program calls ncclCommShrink, which is not simulated");
}
ALIAS_OF_PROFILING_NAME(ncclCommShrink);
