#pragma once

#include <nccl.h>

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <vector>

namespace simulator {

/// Hands the program a handle that NCCL writes only when its call has finished.
using Delivery = std::function<void()>;

/// A communicator of real NCCL and its twin in the double.
class Pair : public std::enable_shared_from_this<Pair> {
 public:
  /// The pair whose real communicator is `comm`. If there is none, a new one whose twin is null.
  static std::shared_ptr<Pair> of(ncclComm_t comm);

  /// Lets `of` find this pair, if it has a real communicator.
  void publish();
  /// Comes before the real communicator is freed, since the next may have the same address.
  void withdraw();

  /// Notes that `real`, which is a window or a registration, is `twin` to the twin.
  void add_registration(void* real, void* twin);
  /// Forgets one such registration, and returns the twin's; null if there is none.
  void* remove_registration(void* real);

  void add_operator(ncclRedOp_t real, ncclRedOp_t twin);
  [[nodiscard]] ncclRedOp_t twin_operator(ncclRedOp_t real) const;

  /// Keeps `delivery` until the non-blocking call in progress has finished.
  void defer(Delivery delivery);
  void deliver();

  // The libraries write these, perhaps after the call that makes them has returned.
  ncclComm_t real = nullptr;
  ncclComm_t twin = nullptr;

 private:
  mutable std::mutex mutex_;
  std::multimap<void*, void*> registrations_;  // real NCCL gives one handle for a buffer registered twice
  std::map<ncclRedOp_t, ncclRedOp_t> operators_;
  std::vector<Delivery> deferred_;
};

}  // namespace simulator
