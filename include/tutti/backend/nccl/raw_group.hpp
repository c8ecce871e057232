#pragma once

#include <memory>
#include <utility>
#include <vector>

#include <tutti/backend/nccl/dtype.hpp>

// Between a program's own ncclGroupStart and ncclGroupEnd, NCCL puts nothing on a stream, so whatever tutti
// enqueued behind a call would run before it. NCCL cannot be asked whether such a group is open. Its
// profiling interface lets a program define the two functions, though, and call NCCL's as `pnccl...`.
namespace tutti::detail::nccl {

/// The group that this thread has opened with NCCL's own calls.
struct NcclGroupState {
  int depth = 0;
  /// Launches the calls that tutti has deferred. It takes and returns the group's result.
  ncclResult_t (*at_end)(ncclResult_t) = nullptr;
  /// Memory that has been dropped since the group began, which its calls may use.
  std::vector<std::shared_ptr<void>>* dropped = nullptr;

  void keep(std::shared_ptr<void> memory) {
    if (dropped == nullptr) dropped = new std::vector<std::shared_ptr<void>>;
    dropped->push_back(std::move(memory));
  }
};

[[gnu::visibility("default")]] inline constinit thread_local NcclGroupState raw_group;

}  // namespace tutti::detail::nccl

// They are hidden, so they concern only the executable or shared library that includes this header.
extern "C" {

[[gnu::used, gnu::visibility("hidden")]] inline ncclResult_t ncclGroupStart() {
  ++tutti::detail::nccl::raw_group.depth;
  return pncclGroupStart();
}

[[gnu::used, gnu::visibility("hidden")]] inline ncclResult_t ncclGroupEnd() {
  auto& group = tutti::detail::nccl::raw_group;
  const ncclResult_t result = pncclGroupEnd();
  if (group.depth == 0) return result;
  --group.depth;
  if (group.depth != 0) return result;
  const std::unique_ptr<std::vector<std::shared_ptr<void>>> dropped{std::exchange(group.dropped, nullptr)};
  return group.at_end == nullptr ? result : std::exchange(group.at_end, nullptr)(result);
}
}
