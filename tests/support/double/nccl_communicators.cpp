// NCCL's entry points that query and end communicators.
#include <algorithm>
#include <cstdio>
#include <thread>

#include "group.hpp"

using namespace doubled;

namespace {

ncclResult_t query(const char* name, ncclComm_t handle, int Communicator::* field, int* result) {
  return nccl_call(name, [&] {
    const CommunicatorPtr comm = find_communicator(handle);
    require_argument(result != nullptr, "there is nowhere to put the result");
    comm->require_ready();
    *result = *comm.*field;
  });
}

/// What keeps `comm` from being freed, or null.
const char* obstacle(Communicator& comm) {
  for (const TaskPtr& task : {comm.sequence->last, comm.last_job}) {
    task->watch();
    if (!task->done()) return "work that is stuck";
  }
  const bool captured = !std::ranges::all_of(comm.sequence->graphs, &std::weak_ptr<const Graph>::expired);
  return captured ? "a CUDA graph that captured its work" : nullptr;
}

/// Waits a fair while for `comm` to be free of obstacles, and returns the one that remains, or null.
const char* lasting_obstacle(Communicator& comm) {
  const std::chrono::milliseconds patience{setting("TUTTI_DOUBLE_PATIENCE_MS", 20'000)};
  wait_until([&] { return obstacle(comm) == nullptr; }, patience);
  return obstacle(comm);
}

/// Raises the abort flag, and that of a split's child, and waits for the group in progress.
void interrupt(Communicator& comm) {
  if (comm.unfinished_child) comm.unfinished_child->abort.raise();
  comm.abort.raise();
  Group::finish(comm);
}

void require_no_other_caller(const Communicator& comm) {
  if (comm.called_by_another_thread())
    violation("this frees the communicator during another thread's call on it");
}

/// NCCL frees pinned memory here, in its caller's capture mode, and only warns if CUDA refuses.
void free_pinned_memory(int device) {
  try {
    refuse_if_unsafe_for_capture();
  } catch (const CudaError&) {
    return;
  }
  Stream::pending_on(device)->wait();
}

/// What an abort does before it frees.
void drain(Communicator& comm) {
  if (const char* const what = lasting_obstacle(comm)) {
    std::fprintf(stderr, "ncclCommAbort is still waiting: the communicator has %s\n", what);
    wait_until([&] { return obstacle(comm) == nullptr; });
  }
}

/// While another thread's group holds the abort.
void finalize_during_abort(Group& group, const CommunicatorPtr& comm) {
  if (comm->aborted_in_progress) violation("NCCL frees the state of the call in progress a second time");
  group.at_end([comm] {
    const CallScope scope{comm};
    drain(*comm);
    comm->finalized = true;
  });
}

void discard(Communicator& comm, ncclComm_t handle) {
  if (comm.unfinished_child && comm.unfinished_child->freed)
    violation("the child of a failed split was freed before its parent, which writes to it");
  if (comm.fabric) comm.fabric->state(comm.fabric->rank).closed = true;
  free_pinned_memory(comm.device);
  handles<Communicator>().remove(handle);
  comm.freed = true;
  comm.in_progress = nullptr;
  comm.fabric.reset();
  const std::size_t windows = comm.registrations.clear();
  if (nccl_version() < NCCL_VERSION(2, 29, 7)) immortal<NcclState>().leaked_windows += windows;
}

}  // namespace

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  return query(__func__, comm, &Communicator::size, count);
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  return query(__func__, comm, &Communicator::rank, rank);
}

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int* device) {
  return query(__func__, comm, &Communicator::device, device);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  return nccl_call(__func__, [&] {
    require_argument(state != nullptr, "there is nowhere to put the state");
    *state = Group::poll(*find_communicator(handle));
  });
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  return grouped_call(__func__, [&](Group& group) {
    if (handle == nullptr) return;
    const CommunicatorPtr comm = find_communicator(handle);
    if (comm->aborting) return finalize_during_abort(group, comm);
    group.join(comm);
    require_argument(!comm->finalized, "the communicator has already been finalized");
    comm->finalized = true;
    comm->last_job = Task::after({comm->last_job, comm->sequence->last});
    group.add({.comm = comm});
  });
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  return grouped_call(__func__, [&](Group& group) {
    if (handle == nullptr) return;
    const CommunicatorPtr comm = find_communicator(handle);
    if (comm->error != ncclSuccess)
      violation("a communicator that has failed must be aborted, not destroyed");
    if (comm->aborting) violation("the communicator is being aborted");
    comm->require_ready();
    group.at_end([comm, handle] {
      require_no_other_caller(*comm);
      const CallScope scope{comm};
      if (const char* const what = lasting_obstacle(*comm))
        violation(std::string{"the communicator has "} + what);
      bool uses_network = false;
      if (comm->fabric) Task::after({}, [&] { uses_network = disconnect(*comm->fabric); })->wait();
      // NCCL's proxy thread frees the network's buffers, in CUDA's default capture mode.
      if (uses_network) std::thread{free_pinned_memory, comm->device}.join();
      discard(*comm, handle);
    });
  });
}

// Ends the communicator's calls and kernels at once, but waits for the kernels to leave their streams. So
// communicators that are stuck behind one another are aborted in one group, or from several threads.
ncclResult_t ncclCommAbort(ncclComm_t handle) {
  return grouped_call(__func__, [&](Group& group) {
    if (handle == nullptr) return;
    const CommunicatorPtr comm = find_communicator(handle);
    if (std::exchange(comm->aborting, true)) violation("the communicator is already being aborted");
    comm->aborted_in_progress = comm->in_progress != nullptr;
    interrupt(*comm);
    group.at_end([comm, handle] {
      require_no_other_caller(*comm);
      drain(*comm);
      discard(*comm, handle);
    });
  });
}
