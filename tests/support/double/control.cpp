#include "control.hpp"

#include "communicator.hpp"
#include "memory.hpp"
#include "nccl_call.hpp"
#include "streams.hpp"

namespace doubled {

Counters counters() {
  const std::lock_guard lock{process().mutex};
  return process().counters;
}

Live live() {
  const std::lock_guard lock{process().mutex};
  std::size_t registrations = immortal<NcclState>().leaked_windows;
  for (const auto& [handle, comm] : handles<Communicator>()) registrations += comm->registrations.size();
  return {.allocations = live_allocations(),
          .streams = handles<Stream>().size(),
          .events = handles<Event>().size(),
          .communicators = handles<Communicator>().size(),
          .registrations = registrations};
}

std::optional<ncclConfig_t> last_config() {
  const std::lock_guard lock{process().mutex};
  return immortal<NcclState>().last_config;
}

std::vector<int> stream_priorities() {
  const std::lock_guard lock{process().mutex};
  return process().stream_priorities;
}

std::vector<int> devices_with_context() {
  const std::lock_guard lock{process().mutex};
  return {process().contexts.begin(), process().contexts.end()};
}

Hold::Hold(cudaStream_t stream) {
  const auto lock = enter_runtime("doubled::Hold");
  const StreamPtr held = find_stream(stream);
  if (held->capture) violation("a stream that is being captured runs nothing, so it cannot be held");
  gate_ = Task::gate();
  held->wait(Mark{gate_});
}

void Hold::release() {
  const std::lock_guard lock{process().mutex};
  if (gate_) Task::open(std::exchange(gate_, nullptr));
}

void inject_async_error(ncclComm_t comm, ncclResult_t error) {
  const auto lock = enter_runtime("doubled::inject_async_error");
  if (comm != nullptr) {
    find_communicator(comm)->error = error;
  } else {
    for (const auto& [handle, each] : handles<Communicator>()) each->error = error;
  }
}

void fail_next_nccl_call(ncclResult_t error, int skip) {
  const std::lock_guard lock{process().mutex};
  immortal<NcclState>().planned_failure = PlannedFailure{error, skip};
}

void die_in(const char* entry_point) { process().fatal_call = entry_point; }

void unload_runtime() { process().unloaded = true; }

}  // namespace doubled
