#pragma once

#include "connections.hpp"
#include "graph.hpp"
#include "handles.hpp"
#include "registrations.hpp"

namespace doubled {

class Group;

struct Communicator {
  using Handle = ncclComm_t;
  static constexpr const char* noun = "communicator";

  /// Throws unless the communicator can take a call.
  void require_ready() const {
    if (aborting) throw NcclError{ncclInvalidUsage, "the communicator is being aborted"};
    if (error != ncclSuccess) throw NcclError{error, "the communicator has failed"};
    require_argument(!in_progress, "the communicator's previous call is still in progress");
  }

  bool called_by_another_thread() const { return callers.size() > callers.count(std::this_thread::get_id()); }

  std::uint64_t name = 0;  ///< the same on all ranks
  int rank = 0;
  int size = 0;
  int device = 0;
  bool blocking = true;
  bool checks_pointers = setting("NCCL_CHECK_POINTERS", 0) != 0;

  AbortFlag abort;
  std::optional<Fabric> fabric;  ///< empty until the ranks have met
  std::shared_ptr<Sequence> sequence = std::make_shared<Sequence>();
  TaskPtr last_job = Task::after({});
  std::shared_ptr<Group> in_progress;              ///< the group that polling will complete
  std::shared_ptr<Communicator> unfinished_child;  ///< of the last split, unless that succeeded
  Connections connections;
  Registrations registrations;
  std::map<ncclRedOp_t, Scalar> operators;  ///< from ncclRedOpCreatePreMulSum

  ncclResult_t error = ncclSuccess;
  bool used = false;
  bool finalized = false;
  bool aborting = false;
  bool aborted_in_progress = false;  ///< of a non-blocking call
  bool freed = false;
  std::multiset<std::thread::id>
      callers;  ///< the threads that are in a call on it, or have it in an open group
  std::uint64_t splits = 0;
  std::uint64_t collectives = 0;
};
using CommunicatorPtr = std::shared_ptr<Communicator>;

/// Makes this thread one of a communicator's callers.
class CallScope {
 public:
  explicit CallScope(CommunicatorPtr comm)
      : comm_{std::move(comm)}, entry_{comm_->callers.insert(std::this_thread::get_id())} {}
  CallScope(const CallScope&) = delete;
  CallScope& operator=(const CallScope&) = delete;
  ~CallScope() { comm_->callers.erase(entry_); }

 private:
  CommunicatorPtr comm_;
  std::multiset<std::thread::id>::iterator entry_;
};

inline CommunicatorPtr find_communicator(ncclComm_t handle) {
  require_argument(handle != nullptr, "the communicator is null");
  return handles<Communicator>().find(handle);
}

}  // namespace doubled
