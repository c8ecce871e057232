#pragma once

#include "fabric.hpp"
#include "graph.hpp"
#include "handles.hpp"

namespace doubled {

class Group;

/// Memory that a communicator knows of, and that must not be freed meanwhile.
class Registration {
 public:
  explicit Registration(std::shared_ptr<Allocation> allocation) : allocation_{std::move(allocation)} {
    ++allocation_->registrations;
  }
  Registration(const Registration&) = delete;
  Registration& operator=(const Registration&) = delete;
  ~Registration() { --allocation_->registrations; }

 private:
  std::shared_ptr<Allocation> allocation_;
};

struct Communicator {
  using Handle = ncclComm_t;
  static constexpr const char* noun = "communicator";

  /// Throws unless the communicator can take a call.
  void require_ready() const {
    if (revoked) throw NcclError{ncclInvalidUsage, "the communicator was revoked"};
    if (aborting) throw NcclError{ncclInvalidUsage, "the communicator is being aborted"};
    if (error != ncclSuccess) throw NcclError{error, "the communicator has failed"};
    require_argument(!in_progress, "the communicator's previous call is still in progress");
  }

  std::uint64_t name = 0;  ///< the same on all ranks
  int rank = 0;
  int size = 0;
  int device = 0;
  bool blocking = true;

  AbortFlag abort;
  std::optional<Fabric> fabric;  ///< empty until the ranks have met
  std::shared_ptr<Sequence> sequence = std::make_shared<Sequence>();
  TaskPtr last_errand = Task::after({});
  std::shared_ptr<Group> in_progress;  ///< the group that polling will complete
  std::map<const void*, Registration> registrations;
  std::map<ncclRedOp_t, Scalar> operators;  ///< from ncclRedOpCreatePreMulSum

  ncclResult_t error = ncclSuccess;
  bool used = false;
  bool finalized = false;
  bool revoked = false;
  bool aborting = false;
  std::uint64_t splits = 0;
  std::uint64_t collectives = 0;
};
using CommunicatorPtr = std::shared_ptr<Communicator>;

inline CommunicatorPtr find_communicator(ncclComm_t handle) {
  require_argument(handle != nullptr, "the communicator is null");
  return handles<Communicator>().find(handle);
}

}  // namespace doubled
