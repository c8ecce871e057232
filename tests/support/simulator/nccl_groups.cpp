// Groups, and how the two libraries' results make one.
#include <atomic>
#include <utility>

#include "control.hpp"
#include "nccl_call.hpp"

namespace simulator {
namespace {

struct OpenGroup {
  int depth = 0;
  std::vector<std::pair<std::shared_ptr<Pair>, Delivery>> deliveries;
  std::vector<std::shared_ptr<Pair>> aborted;
};

/// Owns the group. A plain pointer, because a thread's locals are destroyed before the static objects.
thread_local OpenGroup* open_group = nullptr;

constinit std::atomic<bool> latest_failure_is_twins = false;

/// A group cannot be cancelled, but one bad call in it keeps the others from being launched.
void discard_twin_group() {
  twin_ncclSend(nullptr, 0, ncclInt8, 0, nullptr, nullptr);
  twin_ncclGroupEnd();
}

ncclResult_t end_outermost_group() {
  const std::unique_ptr<OpenGroup> group{std::exchange(open_group, nullptr)};
  for (const auto& pair : group->aborted) pair->withdraw();
  const ncclResult_t real = REAL(ncclGroupEnd)();
  if (failed(real)) discard_twin_group();
  const ncclResult_t result = then_twin(real, twin_ncclGroupEnd);
  for (auto& [pair, delivery] : group->deliveries) {
    if (real == ncclInProgress) {
      pair->defer(std::move(delivery));
    } else {
      delivery();
    }
  }
  return result;
}

}  // namespace

ncclResult_t real_failed(ncclResult_t error) {
  latest_failure_is_twins = false;
  return error;
}

ncclResult_t combine(ncclResult_t real, ncclResult_t twin) {
  if (failed(twin)) latest_failure_is_twins = true;
  return twin == ncclSuccess ? real : twin;
}

bool twin_failed_last() { return latest_failure_is_twins; }

void deliver_after_group(const std::shared_ptr<Pair>& pair, Delivery delivery) {
  open_group->deliveries.emplace_back(pair, std::move(delivery));
}

void withdraw_at_group_end(const std::shared_ptr<Pair>& pair) { open_group->aborted.push_back(pair); }

}  // namespace simulator

using namespace simulator;

ncclResult_t pncclGroupStart() {
  if (const ncclResult_t real = REAL(ncclGroupStart)(); failed(real)) return real_failed(real);
  if (open_group == nullptr) {
    open_group = new OpenGroup;
    twin_ncclGroupStart();  // If it fails, so do the twin's calls.
  }
  ++open_group->depth;
  return ncclSuccess;
}

ncclResult_t pncclGroupEnd() {
  if (open_group != nullptr && --open_group->depth == 0) return end_outermost_group();
  const ncclResult_t real = REAL(ncclGroupEnd)();
  return failed(real) ? real_failed(real) : real;
}

ncclResult_t pncclGroupSimulateEnd(ncclSimInfo_t* /*info*/) {
  unsupported("the program calls ncclGroupSimulateEnd, which is not simulated");
}
ALIAS_OF_PROFILING_NAME(ncclGroupSimulateEnd);
