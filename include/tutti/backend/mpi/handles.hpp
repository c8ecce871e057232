#pragma once

#include <memory>
#include <numeric>
#include <string>

#include <tutti/backend/mpi/foreign_launcher.hpp>
#include <tutti/backend/mpi/runtime.hpp>
#include <tutti/bootstrap/job_config.hpp>

// Makes and inspects the MPI communicators beneath one of tutti's.
namespace tutti::detail::mpi {

/// Has MPI return its errors on a communicator for a while. Its default is to end the job.
class ErrorsReturnScope {
 public:
  ErrorsReturnScope(ThreadSupport& threads, MPI_Comm comm) : threads_{threads}, comm_{comm} {
    const auto serialized = threads_.serialize();
    expect_success(MPI_Comm_get_errhandler(comm_, &handler_), "MPI_Comm_get_errhandler");
    MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN);
  }
  ErrorsReturnScope(const ErrorsReturnScope&) = delete;
  ErrorsReturnScope& operator=(const ErrorsReturnScope&) = delete;
  ~ErrorsReturnScope() {
    const auto serialized = threads_.serialize();
    MPI_Comm_set_errhandler(comm_, handler_);
    MPI_Errhandler_free(&handler_);
  }

 private:
  ThreadSupport& threads_;
  MPI_Comm comm_;
  MPI_Errhandler handler_ = MPI_ERRHANDLER_NULL;
};

/// For a collective call of MPI's that makes a communicator.
inline Failure creation_timeout(const CommInfo& info) {
  return {ErrorKind::timeout, text({"not all ranks of ", info.label(), " came within ", to_text(info.timeout),
                                    "; MPI does not tell which are missing"})};
}

/// Collective. A communicator of the same ranks, whose messages no other sees and whose errors are returned.
inline MPI_Comm duplicate_comm(MpiRuntime& runtime, MPI_Comm comm, const CommInfo& info, const char* call,
                               const Site& site) {
  runtime.close_unused_contexts();  // MPI has only so many communicators
  ThreadSupport& threads = runtime.threads;
  const ErrorsReturnScope errors_return{threads, comm};
  auto* copy = new MPI_Comm{MPI_COMM_NULL};  // stays MPI's if this wait times out
  MPI_Request request = MPI_REQUEST_NULL;
  int done = 0;
  for (PollBackoff backoff; backoff.waited() < info.timeout; backoff.pause()) {
    const auto serialized = threads.serialize();
    int code = request == MPI_REQUEST_NULL ? MPI_Comm_idup(comm, copy, &request) : MPI_SUCCESS;
    if (code == MPI_SUCCESS) code = MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    if (code == MPI_SUCCESS && done == 0) continue;
    const std::unique_ptr<MPI_Comm> finished{copy};
    if (code != MPI_SUCCESS) info.raise(ErrorKind::backend, call, site, {error_text(code, "MPI_Comm_idup")});
    MPI_Comm_set_errhandler(*finished, MPI_ERRORS_RETURN);
    return *finished;
  }
  runtime.never_finalise();
  info.raise(ErrorKind::timeout, call, site, {creation_timeout(info).message});
}

/// Collective, and it blocks.
inline MPI_Comm split_comm(MPI_Comm whole, int color, int key) {
  MPI_Comm part = MPI_COMM_NULL;
  expect_success(MPI_Comm_split(whole, color, key, &part), "MPI_Comm_split");
  return part;
}

inline void copy_error_handler(ThreadSupport& threads, MPI_Comm from, MPI_Comm to) {
  const auto serialized = threads.serialize();
  MPI_Errhandler handler = MPI_ERRHANDLER_NULL;
  expect_success(MPI_Comm_get_errhandler(from, &handler), "MPI_Comm_get_errhandler");
  MPI_Comm_set_errhandler(to, handler);
  MPI_Errhandler_free(&handler);
}

/// The CommInfo of a user's MPI communicator, as yet without an id.
inline CommInfo comm_info_of(ThreadSupport& threads, MPI_Comm comm, const Options& options, const char* name,
                             const char* call, const Site& site) {
  if (comm == MPI_COMM_NULL || comm == MPI_Comm{}) refuse(call, site, {"the MPI_Comm is null"});
  const auto serialized = threads.serialize();
  CommInfo info{.name = options.name.empty() ? name : options.name, .timeout = timeout_of(options)};
  int is_inter = 0;
  expect_success(MPI_Comm_test_inter(comm, &is_inter), "MPI_Comm_test_inter");
  if (is_inter != 0)
    refuse(call, site, {"the MPI_Comm is an intercommunicator; MPI_Intercomm_merge makes one group of it"});
  expect_success(MPI_Comm_rank(comm, &info.rank), "MPI_Comm_rank");
  expect_success(MPI_Comm_size(comm, &info.size), "MPI_Comm_size");
  if (comm == MPI_COMM_WORLD && info.size == 1 && !options.size) expect_own_launcher(call, site);
  if (options.size.value_or(info.size) != info.size)
    refuse(call, site, {"Options::size is ", *options.size, ", but MPI has ", info.size, " ranks"});
  if (options.rank.value_or(info.rank) != info.rank)
    refuse(call, site, {"Options::rank is ", *options.rank, ", but this is MPI's rank ", info.rank});
  info.world_ranks.resize(to_size(info.size));
  std::iota(info.world_ranks.begin(), info.world_ranks.end(), 0);
  return info;
}

}  // namespace tutti::detail::mpi
