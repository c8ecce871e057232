#include "pair.hpp"

#include <utility>

#include "../double/process.hpp"

namespace simulator {
namespace {

struct PublishedPairs {
  std::mutex mutex;
  std::map<ncclComm_t, std::shared_ptr<Pair>> by_real;
};

}  // namespace

std::shared_ptr<Pair> Pair::of(ncclComm_t comm) {
  auto& pairs = doubled::immortal<PublishedPairs>();
  const std::lock_guard lock{pairs.mutex};
  const auto found = pairs.by_real.find(comm);
  return found != pairs.by_real.end() ? found->second : std::make_shared<Pair>();
}

void Pair::publish() {
  auto& pairs = doubled::immortal<PublishedPairs>();
  const std::lock_guard lock{pairs.mutex};
  if (real != nullptr) pairs.by_real[real] = shared_from_this();
}

void Pair::withdraw() {
  auto& pairs = doubled::immortal<PublishedPairs>();
  const std::lock_guard lock{pairs.mutex};
  pairs.by_real.erase(real);
}

void Pair::add_registration(void* real_handle, void* twin_handle) {
  const std::lock_guard lock{mutex_};
  registrations_.emplace(real_handle, twin_handle);
}

void* Pair::remove_registration(void* real_handle) {
  const std::lock_guard lock{mutex_};
  const auto removed = registrations_.extract(real_handle);
  return removed.empty() ? nullptr : removed.mapped();
}

void Pair::add_operator(ncclRedOp_t real_op, ncclRedOp_t twin_op) {
  const std::lock_guard lock{mutex_};
  operators_[real_op] = twin_op;
}

ncclRedOp_t Pair::twin_operator(ncclRedOp_t real_op) const {
  const std::lock_guard lock{mutex_};
  const auto found = operators_.find(real_op);
  return found != operators_.end() ? found->second : real_op;
}

void Pair::defer(Delivery delivery) {
  const std::lock_guard lock{mutex_};
  deferred_.push_back(std::move(delivery));
}

void Pair::deliver() {
  std::unique_lock lock{mutex_};
  const std::vector<Delivery> due = std::exchange(deferred_, {});
  lock.unlock();
  for (const Delivery& delivery : due) delivery();
}

}  // namespace simulator
