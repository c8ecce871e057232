// Groups. Every call that does something is recorded in one; a bare call is a group of its own.
#pragma once

#include <exception>
#include <list>

#include "communicator.hpp"
#include "streams.hpp"

namespace doubled {

/// Work between hosts, such as an init or a split.
struct AsyncJob {
  CommunicatorPtr comm;
  Work work = {};                        ///< starts when the group ends
  std::function<void()> succeeded = {};  ///< runs under the lock, when the caller learns the result
  std::function<void()> failed = {};
};

class Group : public std::enable_shared_from_this<Group> {
 public:
  /// Opens this thread's group, or nests in it.
  static Group& start();

  /// Leaves one level. The outermost launches everything, or returns ncclInProgress and leaves that to
  /// `poll`, so that a caller who does not poll always finds the work missing.
  static ncclResult_t end();

  /// ncclCommGetAsyncError: moves the group in progress on `comm` forward, and gives the state.
  static ncclResult_t poll(Communicator& comm);

  /// Waits for the group in progress on `comm`, if any, whose abort flag has been raised.
  static void finish(Communicator& comm);

  /// Makes `comm` part of the group. Throws unless it can take a call.
  void join(const CommunicatorPtr& comm);

  void add(const CommunicatorPtr& comm, const StreamPtr& stream, Call call);
  void add(AsyncJob job) { jobs_.push_back(std::make_shared<Attempt>(Attempt{std::move(job)})); }

  /// Runs `action` when the outermost level ends, before anything else and even after an error.
  void at_end(std::function<void()> action) { end_actions_.push_back(std::move(action)); }

  /// Whether the current call is inside a group of the program's.
  bool nested() const { return depth_ > 1; }

  /// Dooms the group: nothing in it will be launched.
  void fail(ncclResult_t error) {
    if (error_ == ncclSuccess) error_ = error;
  }

 private:
  /// The group's calls on one communicator.
  struct Member {
    CommunicatorPtr comm;
    std::vector<StreamPtr> streams = {};
    std::vector<Call> collectives = {};
    std::vector<Call> transfers = {};
  };

  struct Attempt {
    AsyncJob job;
    std::vector<CommunicatorPtr> aborts_on_failure = {};  ///< those of the jobs that run beside it
  };

  static Launch plan(Member& member);

  Member* find(const CommunicatorPtr& comm);
  ncclResult_t close();
  bool defers() const;
  /// One thread may leave the polling to another. False if this one has done so, and polls again.
  bool take_over_polling();
  void order_members();
  void start_jobs();
  TaskPtr start_job(const std::shared_ptr<Attempt>& attempt, std::vector<TaskPtr> before);
  void complete();
  ncclResult_t settle();

  int depth_ = 0;
  ncclResult_t error_ = ncclSuccess;
  bool has_calls_ = false;
  std::vector<Member> members_;
  std::vector<std::shared_ptr<Attempt>> jobs_;
  std::vector<std::function<void()>> end_actions_;
  TaskPtr jobs_done_;
  std::uint64_t polls_left_ = 0;
  std::vector<std::thread::id> pollers_;
  std::list<CallScope> scopes_;  // Until the outermost end returns.
  std::atomic<bool> job_failed_ = false;
  std::exception_ptr job_failure_;  // The first.
};

/// Runs the body of the entry point `name` inside a group. If the body throws, the group is doomed.
template <std::invocable<Group&> Body>
ncclResult_t grouped_call(const char* name, Body body) {
  return nccl_call(name, [&] {
    Group& group = Group::start();
    try {
      body(group);
    } catch (...) {
      const ncclResult_t error = report_failure();
      group.fail(error);
      Group::end();
      return error;
    }
    return Group::end();
  });
}

}  // namespace doubled
