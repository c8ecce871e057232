// NCCL's entry points for allocating and registering memory.
#include "../double/process.hpp"
#include "nccl_call.hpp"

namespace simulator {
namespace {

/// ncclMemAlloc's memory. The program has the twin's, which holds the data.
struct NcclAllocations {
  struct Real {
    std::byte* start;
    std::size_t bytes;
  };

  std::mutex mutex;
  std::map<const std::byte*, Real> by_twin_start;
};

struct WindowPair {
  ncclWindow_t real = nullptr;
  ncclWindow_t twin = nullptr;
};

}  // namespace

void* real_address(const void* buffer) {
  auto& allocations = doubled::immortal<NcclAllocations>();
  const auto* const address = static_cast<const std::byte*>(buffer);
  const std::lock_guard lock{allocations.mutex};
  if (const auto next = allocations.by_twin_start.upper_bound(address);
      next != allocations.by_twin_start.begin()) {
    const auto& [start, real] = *std::prev(next);
    if (address < start + real.bytes) return real.start + (address - start);
  }
  return const_cast<void*>(buffer);
}

}  // namespace simulator

using namespace simulator;

ncclResult_t pncclMemAlloc(void** pointer, size_t bytes) {
  void* real = nullptr;
  return then_twin(REAL(ncclMemAlloc)(pointer != nullptr ? &real : nullptr, bytes), [&] {
    const ncclResult_t result = twin_ncclMemAlloc(pointer, bytes);
    if (failed(result)) {
      REAL(ncclMemFree)(real);
    } else if (real != nullptr) {
      auto& allocations = doubled::immortal<NcclAllocations>();
      const std::lock_guard lock{allocations.mutex};
      allocations.by_twin_start[static_cast<std::byte*>(*pointer)] = {static_cast<std::byte*>(real), bytes};
    }
    return result;
  });
}
ALIAS_OF_PROFILING_NAME(ncclMemAlloc);

// The twin goes first, since it waits for the work that uses the memory.
ncclResult_t pncclMemFree(void* pointer) {
  void* const real = real_address(pointer);
  if (const ncclResult_t twin = twin_ncclMemFree(pointer); failed(twin)) return combine(ncclSuccess, twin);
  {
    auto& allocations = doubled::immortal<NcclAllocations>();
    const std::lock_guard lock{allocations.mutex};
    allocations.by_twin_start.erase(static_cast<std::byte*>(pointer));
  }
  return then_twin(REAL(ncclMemFree)(real), [] { return ncclSuccess; });
}
ALIAS_OF_PROFILING_NAME(ncclMemFree);

ncclResult_t pncclCommRegister(ncclComm_t comm, void* buffer, size_t bytes, void** registration) {
  return then_twin(REAL(ncclCommRegister)(comm, real_address(buffer), bytes, registration), [&] {
    if (*registration == nullptr) return ncclSuccess;  // Registration is switched off.
    const auto pair = Pair::of(comm);
    void* twin = nullptr;
    const ncclResult_t result = twin_ncclCommRegister(pair->twin, buffer, bytes, &twin);
    pair->add_registration(*registration, twin);
    return result;
  });
}
ALIAS_OF_PROFILING_NAME(ncclCommRegister);

ncclResult_t pncclCommDeregister(ncclComm_t comm, void* registration) {
  const auto pair = Pair::of(comm);
  return then_twin(REAL(ncclCommDeregister)(comm, registration), [&] {
    return twin_ncclCommDeregister(pair->twin, pair->remove_registration(registration));
  });
}
ALIAS_OF_PROFILING_NAME(ncclCommDeregister);

ncclResult_t pncclCommWindowRegister(ncclComm_t comm, void* buffer, size_t bytes, ncclWindow_t* result,
                                     int flags) {
  if (result == nullptr) return real_failed(ncclInvalidArgument);
  *result = nullptr;
  const auto pair = Pair::of(comm);
  const auto window = std::make_shared<WindowPair>();
  return without_progress(in_group([&] {
    deliver_after_group(pair, [owner = pair.get(), window, result] {
      if (window->real != nullptr) {
        owner->add_registration(window->real, window->twin);
      } else if (window->twin != nullptr) {
        twin_ncclCommWindowDeregister(owner->twin, window->twin);  // The program has nothing to deregister.
      }
      *result = window->real;
    });
    return then_twin(
        REAL(ncclCommWindowRegister)(comm, real_address(buffer), bytes, &window->real, flags),
        [&] { return twin_ncclCommWindowRegister(pair->twin, buffer, bytes, &window->twin, flags); });
  }));
}
ALIAS_OF_PROFILING_NAME(ncclCommWindowRegister);

ncclResult_t pncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window) {
  const auto pair = Pair::of(comm);
  return then_twin(REAL(ncclCommWindowDeregister)(comm, window), [&] {
    return twin_ncclCommWindowDeregister(pair->twin,
                                         static_cast<ncclWindow_t>(pair->remove_registration(window)));
  });
}
ALIAS_OF_PROFILING_NAME(ncclCommWindowDeregister);
