#include "group.hpp"

#include <algorithm>
#include <random>

#include "kernels.hpp"

namespace doubled {
namespace {

using OpenGroups = std::map<std::thread::id, std::shared_ptr<Group>>;

/// One launch's kernel. An abort ends it at once, and its peers' kernels too if they are in the same step.
struct LaunchKernel {
  CommunicatorPtr comm;
  std::vector<Call> collectives;
  std::vector<Call> transfers;

  void operator()() const {
    try {
      for (const Call& call : collectives) run_collective(*comm->fabric, call);
      run_transfers(*comm->fabric, transfers);
    } catch (const NcclError&) {
      comm->fabric->kernels.abandon_round();
      for (const auto* const calls : {&collectives, &transfers}) {
        for (const Call& call : *calls) std::fill_n(call.out.data(), call.out.size, garbage);
      }
    }
  }
};

/// Appends the sends and receives that a gather, a scatter or an all-to-all is on this rank.
void append_transfers(const Call& call, const Communicator& comm, std::vector<Call>& transfers) {
  const bool everyone = call.kind == Kind::all_to_all;
  const bool gathers = call.kind == Kind::gather;
  const auto part = [&](const Region& buffer, int peer) {
    return buffer.part(static_cast<std::size_t>(peer), static_cast<std::size_t>(comm.size));
  };
  for (int peer = 0; peer < comm.size; ++peer) {
    if (everyone || (gathers ? peer : comm.rank) == call.root) {
      transfers.push_back({{.kind = Kind::send, .root = peer}, gathers ? call.in : part(call.in, peer), {}});
    }
    if (everyone || (gathers ? comm.rank : peer) == call.root) {
      transfers.push_back(
          {{.kind = Kind::recv, .root = peer}, {}, everyone || gathers ? part(call.out, peer) : call.out});
    }
  }
}

void require_matched_self_sends(const std::vector<Call>& transfers, int rank) {
  const auto count = [&](Kind kind) {
    return std::ranges::count_if(transfers,
                                 [&](const Call& call) { return call.kind == kind && call.root == rank; });
  };
  if (count(Kind::send) != count(Kind::recv)) {
    throw NcclError{ncclInvalidUsage, "a rank's send to itself needs its receive in the same group"};
  }
}

}  // namespace

Group& Group::start() {
  std::shared_ptr<Group>& group = immortal<OpenGroups>()[std::this_thread::get_id()];
  if (!group) group = std::make_shared<Group>();
  ++group->depth_;
  return *group;
}

ncclResult_t Group::end() {
  auto& open = immortal<OpenGroups>();
  const auto found = open.find(std::this_thread::get_id());
  if (found == open.end()) throw NcclError{ncclInvalidUsage, "no group is open"};
  const std::shared_ptr<Group> group = found->second;
  if (--group->depth_ > 0) return ncclSuccess;
  open.erase(found);
  const ncclResult_t result = group->close();
  group->scopes_.clear();
  return result;
}

ncclResult_t Group::poll(Communicator& comm) {
  // NCCL frees a finished group in this call, without a lock.
  const bool interleaved = comm.in_progress && !comm.in_progress->take_over_polling();
  if (!comm.blocking && (interleaved || comm.called_by_another_thread())) {
    violation("another thread is in a call on this non-blocking communicator");
  }
  if (const std::shared_ptr<Group> group = comm.in_progress; group && comm.error == ncclSuccess) {
    if (!group->jobs_done_->done() || group->polls_left_-- > 0) return ncclInProgress;
    group->settle();
  }
  return comm.error;
}

bool Group::take_over_polling() {
  const std::thread::id self = std::this_thread::get_id();
  if (std::ranges::count(pollers_, self) == 0) pollers_.push_back(self);
  return pollers_.back() == self;
}

void Group::finish(Communicator& comm) {
  const std::shared_ptr<Group> group = comm.in_progress;
  if (!group) return;
  group->jobs_done_->wait();
  if (comm.in_progress == group) group->settle();
}

Group::Member* Group::find(const CommunicatorPtr& comm) {
  const auto found = std::ranges::find(members_, comm, &Member::comm);
  return found == members_.end() ? nullptr : &*found;
}

void Group::join(const CommunicatorPtr& comm) {
  if (find(comm) == nullptr) {
    for (const auto& [thread, group] : immortal<OpenGroups>()) {
      if (group->find(comm) != nullptr) violation("another thread has this communicator in an open group");
    }
    members_.push_back({comm});
    scopes_.emplace_back(comm);
  }
  comm->require_ready();
  require_argument(comm->blocking == members_.front().comm->blocking,
                   "a group cannot mix blocking and non-blocking communicators");
}

void Group::add(const CommunicatorPtr& comm, const StreamPtr& stream, Call call) {
  has_calls_ = true;
  if (!call.point_to_point()) {
    if (call.count == 0) return;
    if (comm->size == 1) return stream->enqueue([call] { run_alone(call); });
  }
  Member& member = *find(comm);
  if (std::ranges::count(member.streams, stream) == 0) member.streams.push_back(stream);
  if (call.made_of_transfers()) return append_transfers(call, *comm, member.transfers);
  (call.point_to_point() ? member.transfers : member.collectives).push_back(std::move(call));
}

ncclResult_t Group::close() {
  // NCCL saves the caller's device and sets it again, which creates its context.
  if (!end_actions_.empty() || (!members_.empty() && members_.front().comm->blocking)) bind_context();
  for (const auto& action : end_actions_) action();
  if (error_ != ncclSuccess) return settle();
  if (std::ranges::any_of(members_, [](const Member& member) { return member.comm->freed; })) {
    violation("a group uses a communicator that has been freed");
  }
  if (has_calls_) ++process().counters.group_launches;
  order_members();
  start_jobs();
  if (!defers()) {
    jobs_done_->wait();
    return settle();
  }
  polls_left_ = 1 + draw() % 2;
  for (const Member& member : members_) member.comm->in_progress = shared_from_this();
  return ncclInProgress;
}

bool Group::defers() const {
  if (members_.empty() || members_.front().comm->blocking) return false;
  return !jobs_.empty() || std::ranges::any_of(members_, [](const Member& member) {
    return !member.streams.empty() && (!member.comm->used || draw() % 8 == 0);
  });
}

void Group::order_members() {
  if (nccl_version() < NCCL_VERSION(2, 26, 0)) return;
  std::ranges::sort(members_, {}, [](const Member& member) { return member.comm->name; });
}

// Sends and receives connect side by side with the other jobs. Then collectives do, one communicator at a
// time.
void Group::start_jobs() {
  std::vector<AsyncJob> later;
  for (const Member& member : members_) {
    const CommunicatorPtr& comm = member.comm;
    const Connections added = comm->connections.add(member.collectives, member.transfers, comm->rank);
    if (!added.sends.empty() || !added.receives.empty())
      add({comm, [=] { connect_peers(*comm->fabric, added); }});
    if (!added.algorithms.empty()) later.push_back({comm, [=] { connect_algorithms(*comm->fabric, added); }});
  }
  std::vector<TaskPtr> tasks;
  for (const auto& attempt : jobs_) {
    if (jobs_.size() > 1) {
      for (const auto& other : jobs_) attempt->aborts_on_failure.push_back(other->job.comm);
    }
    tasks.push_back(start_job(attempt, {}));
  }
  jobs_done_ = Task::after(tasks);
  for (AsyncJob& job : later) {
    add(std::move(job));
    jobs_done_ = start_job(jobs_.back(), {jobs_done_});
  }
}

TaskPtr Group::start_job(const std::shared_ptr<Attempt>& attempt, std::vector<TaskPtr> before) {
  TaskPtr& last = attempt->job.comm->last_job;
  before.push_back(last);
  return last = Task::after(before, [group = shared_from_this(), attempt] {
           try {
             if (attempt->job.work && !group->job_failed_) attempt->job.work();
           } catch (...) {
             if (!group->job_failed_.exchange(true)) group->job_failure_ = std::current_exception();
             for (const CommunicatorPtr& comm : attempt->aborts_on_failure) comm->abort.raise();
           }
         });
}

Launch Group::plan(Member& member) {
  for (const StreamPtr& stream : member.streams) {
    if (stream->destroyed) violation("a stream was destroyed before its call had been launched");
    if (stream->capture != member.streams.front()->capture) {
      throw NcclError{ncclInvalidUsage, "a group's streams must all be in one capture, or in none"};
    }
  }
  Communicator& comm = *member.comm;
  require_matched_self_sends(member.transfers, comm.rank);
  comm.used = true;

  // Seeded by the position in the communicator's history, on which all ranks agree.
  std::ranges::shuffle(member.collectives, std::minstd_rand{seeded(comm.collectives)});
  comm.collectives += member.collectives.size();

  for (Call& call : member.collectives) call.launch_size = member.collectives.size();
  const Work work = LaunchKernel{member.comm, std::move(member.collectives), std::move(member.transfers)};
  return {member.streams, {.work = work, .sequence = comm.sequence}};
}

void Group::complete() {
  if (job_failure_) std::rethrow_exception(job_failure_);
  for (const auto& attempt : jobs_) attempt->job.comm->abort.check();
  std::vector<Launch> launches;
  for (Member& member : members_) {
    if (!member.streams.empty()) launches.push_back(plan(member));
  }
  for (const Launch& launch : launches) enqueue(launch);
}

// As in NCCL, an error sticks to a non-blocking communicator, even that of a bad argument.
ncclResult_t Group::settle() {
  try {
    if (error_ == ncclSuccess) complete();
  } catch (...) {
    error_ = report_failure();
  }
  for (const auto& attempt : jobs_) {
    const auto& outcome = error_ == ncclSuccess ? attempt->job.succeeded : attempt->job.failed;
    if (outcome) outcome();
  }
  for (const Member& member : members_) {
    Communicator& comm = *member.comm;
    if (comm.in_progress.get() == this) comm.in_progress = nullptr;
    if (!comm.blocking && comm.error == ncclSuccess) comm.error = error_;
  }
  return error_;
}

}  // namespace doubled

ncclResult_t pncclGroupStart() {
  return doubled::nccl_call("ncclGroupStart", [] { doubled::Group::start(); });
}

ncclResult_t pncclGroupEnd() { return doubled::nccl_call("ncclGroupEnd", doubled::Group::end); }

// Weak as in NCCL, whose profiling interface lets a program define them.
__attribute__((weak)) ncclResult_t ncclGroupStart() { return pncclGroupStart(); }
__attribute__((weak)) ncclResult_t ncclGroupEnd() { return pncclGroupEnd(); }
