#include "group.hpp"

#include <algorithm>
#include <random>

#include "kernels.hpp"

namespace doubled {
namespace {

using OpenGroups = std::map<std::thread::id, std::shared_ptr<Group>>;

/// Work that runs `kernel`, and ends quietly when the communicator is aborted.
template <std::invocable<Fabric&> Body>
Work abortable(CommunicatorPtr comm, Body kernel) {
  return [comm = std::move(comm), kernel = std::move(kernel)] {
    try {
      comm->abort.check();
      kernel(*comm->fabric);
    } catch (const NcclError&) {
      return;
    }
  };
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
  return group->close();
}

ncclResult_t Group::poll(Communicator& comm) {
  if (const std::shared_ptr<Group> group = comm.in_progress; group && comm.error == ncclSuccess) {
    if (!group->errands_done_->done() || group->polls_left_-- > 0) return ncclInProgress;
    group->settle();
  }
  return comm.error;
}

void Group::finish(Communicator& comm) {
  const std::shared_ptr<Group> group = comm.in_progress;
  if (!group) return;
  group->errands_done_->wait();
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
  (call.point_to_point() ? member.transfers : member.collectives).push_back(std::move(call));
}

ncclResult_t Group::close() {
  for (const auto& action : end_actions_) action();
  if (error_ != ncclSuccess) return settle();
  if (has_calls_) ++process().counters.group_launches;
  start_errands();
  // NCCL saves the caller's device and sets it again, which creates its context.
  if (!members_.empty() && members_.front().comm->blocking) bind_context();
  if (!defers()) {
    errands_done_->wait();
    return settle();
  }
  polls_left_ = 1 + draw() % 2;
  for (const Member& member : members_) member.comm->in_progress = shared_from_this();
  return ncclInProgress;
}

bool Group::defers() const {
  if (members_.empty() || members_.front().comm->blocking) return false;
  return !errands_.empty() || std::ranges::any_of(members_, [](const Member& member) {
    return !member.streams.empty() && (!member.comm->used || draw() % 8 == 0);
  });
}

void Group::start_errands() {
  std::vector<TaskPtr> tasks;
  for (const auto& attempt : errands_) {
    TaskPtr& last = attempt->errand.comm->last_errand;
    last = Task::after({last}, [attempt] {
      try {
        if (attempt->errand.work) attempt->errand.work();
      } catch (...) {
        attempt->failure = std::current_exception();
      }
    });
    tasks.push_back(last);
  }
  errands_done_ = Task::after(tasks);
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

  Kernel kernel{.strands = {}, .sequence = comm.sequence};
  if (!member.collectives.empty()) {
    kernel.strands.push_back(abortable(member.comm, [calls = std::move(member.collectives)](Fabric& fabric) {
      for (const Call& call : calls) run_collective(fabric, call);
    }));
  }
  if (!member.transfers.empty()) {
    kernel.strands.push_back(abortable(member.comm, [calls = std::move(member.transfers)](Fabric& fabric) {
      run_transfers(fabric, calls);
    }));
  }
  return {member.streams, std::move(kernel)};
}

void Group::complete() {
  for (const auto& attempt : errands_) {
    if (attempt->failure) std::rethrow_exception(attempt->failure);
    attempt->errand.comm->abort.check();
  }
  std::vector<Launch> launches;
  for (Member& member : members_) {
    if (!member.streams.empty()) launches.push_back(plan(member));
  }
  enqueue_together(launches);
}

// As in NCCL, an error sticks to a non-blocking communicator, even that of a bad argument.
ncclResult_t Group::settle() {
  try {
    if (error_ == ncclSuccess) complete();
  } catch (...) {
    error_ = report_failure();
  }
  for (const auto& attempt : errands_) {
    const auto& outcome = error_ == ncclSuccess ? attempt->errand.succeeded : attempt->errand.failed;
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
