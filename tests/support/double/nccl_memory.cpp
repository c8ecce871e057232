// NCCL's entry points for allocating and registering memory.
#include "group.hpp"

using namespace doubled;

namespace {

Region registrable(const Communicator& comm, const void* buffer, std::size_t bytes) {
  require_argument(buffer != nullptr && bytes > 0, "the buffer is empty");
  const std::optional<Region> region = locate(buffer, bytes);
  if (!region || !region->on_device() || region->allocation->device != comm.device) {
    violation("the buffer is not within one allocation on the communicator's device");
  }
  return *region;
}

void remove_registration(ncclComm_t comm, const void* handle) {
  const CommunicatorPtr owner = find_communicator(comm);
  if (owner->aborting && !owner->finalized)
    violation("during an abort, NCCL sends a peer's proxy thread only part of this request");
  bind_context();
  if (handle != nullptr && !owner->registrations.remove(handle)) {
    throw NcclError{ncclInvalidUsage, "the communicator has no such registration"};
  }
}

}  // namespace

ncclResult_t ncclMemAlloc(void** pointer, size_t bytes) {
  return nccl_call(__func__, [&] {
    require_version(NCCL_VERSION(2, 19, 0));
    fail_if_planned();
    require(pointer != nullptr);
    *pointer = allocate(Allocator::nccl_mem_alloc, bytes);
  });
}

ncclResult_t ncclMemFree(void* pointer) {
  return nccl_call(__func__, [&] {
    require_version(NCCL_VERSION(2, 19, 0));
    deallocate(Allocator::nccl_mem_alloc, pointer);
  });
}

ncclResult_t ncclCommRegister(ncclComm_t handle, void* buffer, size_t bytes, void** registration) {
  return nccl_call(__func__, [&] {
    require_version(NCCL_VERSION(2, 19, 0));
    const CommunicatorPtr comm = find_communicator(handle);
    comm->require_ready();
    fail_if_planned();
    require_argument(registration != nullptr, "there is nowhere to put the registration");
    *registration = comm->registrations.add(registrable(*comm, buffer, bytes), Placement::In::buffer);
  });
}

ncclResult_t ncclCommDeregister(ncclComm_t comm, void* registration) {
  return nccl_call(__func__, [&] {
    require_version(NCCL_VERSION(2, 19, 0));
    remove_registration(comm, registration);
  });
}

// Collective. On a non-blocking communicator, it reports success, and `window` is written later.
ncclResult_t ncclCommWindowRegister(ncclComm_t handle, void* buffer, size_t bytes, ncclWindow_t* window,
                                    int /*flags*/) {
  return hide_progress(grouped_call(__func__, [&](Group& group) {
    bind_context();
    require_version(NCCL_VERSION(2, 27, 0));
    const CommunicatorPtr comm = find_communicator(handle);
    group.join(comm);
    fail_if_planned();
    require_argument(window != nullptr, "there is nowhere to put the window");
    *window = nullptr;
    const Region region = registrable(*comm, buffer, bytes);
    require_argument(region.allocation->allocator == Allocator::nccl_mem_alloc,
                     "a window needs ncclMemAlloc's memory");
    require_argument(reinterpret_cast<std::uintptr_t>(buffer) % NCCL_WIN_REQUIRED_ALIGNMENT == 0,
                     "the window is misaligned");
    group.add({.comm = comm,
               .work = [comm] { comm->fabric->hosts.barrier({Kind::register_window}); },
               .succeeded =
                   [=] {
                     *window =
                         static_cast<ncclWindow_t>(comm->registrations.add(region, Placement::In::window));
                   }});
  }));
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window) {
  return nccl_call(__func__, [&] {
    require_version(NCCL_VERSION(2, 27, 0));
    remove_registration(comm, window);
  });
}
