#pragma once

#include <algorithm>
#include <atomic>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include <tutti/backend/nccl/comm_handle.hpp>
#include <tutti/backend/nccl/watchdog/comm_control_plane.hpp>
#include <tutti/backend/nccl/watchdog/rank_tree.hpp>
#include <tutti/os/exit_hooks.hpp>

// ncclCommDestroy of a communicator that spans machines waits for other ranks. Then NCCL's proxy thread frees
// pinned memory, which invalidates any stream capture that the program has begun meanwhile. So such a
// communicator is destroyed only while all of its ranks wait for that inside tutti.
//
// They agree in a vote, which a rank holds in each destructor and before it makes a communicator. A rank is
// "ready" until its vote ends. Each tells its parent in the RankTree how long its whole subtree stays ready.
// If enough time is left, the root commits, and that is passed down. Otherwise the handle waits for the next
// vote, or for the process to exit.
namespace tutti::detail::nccl {

/// A handle that this rank has left and not yet destroyed, and its part in the votes.
class DeferredDestroy {
 public:
  DeferredDestroy(std::shared_ptr<CommHandle> handle, const CommInfo& info,
                  const std::shared_ptr<ControlPlane>& plane)
      : handle_{std::move(handle)},
        info_{info},
        vote_info_{info},
        comm_control_{plane, info_},
        control_{plane, vote_info_} {
    vote_info_.id = mix(info_.id, UINT64_MAX);  // peers must see that the communicator itself has gone
    control_.serve(Topic::destroy_ready, [this](int child, ByteReader body) {
      const std::lock_guard lock{mutex_};
      ready_until_[child] = Clock::now() + body.take<Clock::duration>();
      return std::string{};
    });
    control_.serve(Topic::destroy_commit, [this](int /*parent*/, ByteReader /*body*/) {
      is_committed_ = true;
      return std::string{};
    });
    control_.open();
  }
  DeferredDestroy(const DeferredDestroy&) = delete;
  DeferredDestroy& operator=(const DeferredDestroy&) = delete;
  ~DeferredDestroy() { control_.close(); }

  /// One step of a vote that ends at `end`. True once it is committed.
  bool vote(Clock::time_point end) {
    // After a failure the others abort their handles, and never vote.
    if (control_.plane()->has_heard_of_failure(info_.id)) return true;
    if (!is_committed_) {
      const Clock::time_point until = subtree_ready_until(end);
      const Clock::duration left = until - Clock::now();
      if (left < time_to_commit) return false;
      if (!tree_.is_root()) {
        if (until > reported_ &&
            control_.call_once(tree_.parent, Topic::destroy_ready, bytes_of(left)).answered())
          reported_ = until;
        return false;
      }
    }
    for (const int child : tree_.children) control_.call_once(child, Topic::destroy_commit);
    return true;
  }

  /// Returns at once.
  std::shared_ptr<const CommHandle> begin_destroy() {
    handle_->destroy(Deadline{Milliseconds{0}});
    return handle_;
  }

  /// After `begin_destroy`, at exit. This rank's last data may still be with NCCL's proxy thread. It has been
  /// delivered once the destroy has ended, or once no rank has unfinished calls, which can be sooner: the
  /// destroy also waits for the other ranks of this machine to leave.
  void await_delivery(WaitClock::TimePoint start) const {
    constexpr Milliseconds before_asking{250};  // the ranks of a job that ends together ask nothing
    const Deadline deadline{info_.timeout -
                            std::chrono::duration_cast<Milliseconds>(WaitClock::now() - start)};
    Backoff backoff;
    for (int rank = 0; rank < info_.size && !handle_->has_ended() && !deadline.passed();) {
      if (WaitClock::now() - start > before_asking && has_finished(rank)) {
        ++rank;
      } else {
        backoff.pause();
      }
    }
  }

 private:
  static constexpr Milliseconds time_to_commit{100};

  [[nodiscard]] bool has_finished(int rank) const {
    const Reply reply = comm_control_.call_once(rank, Topic::has_finished);
    return reply.is_absent() || (reply.answered() && ByteReader{reply.bytes}.take<bool>());
  }

  Clock::time_point subtree_ready_until(Clock::time_point own) {
    const std::lock_guard lock{mutex_};
    for (const int child : tree_.children) own = std::min(own, ready_until_[child]);
    return own;
  }

  std::shared_ptr<CommHandle> handle_;
  CommInfo info_;
  CommInfo vote_info_;
  RankTree tree_{info_};
  CommControlPlane comm_control_;  // to the ranks that have not left
  CommControlPlane control_;       // to those that have
  std::mutex mutex_;
  std::map<int, Clock::time_point> ready_until_;  // by child
  std::atomic<bool> is_committed_{false};
  Clock::time_point reported_{};
};

/// All of this process's. Any thread may call it.
class DeferredDestroys {
 public:
  /// Must come before the first communicator, so that at exit all have been left before they are destroyed.
  [[gnu::visibility("default")]] static DeferredDestroys& instance() {
    static DeferredDestroys& all = *new DeferredDestroys;
    return all;
  }

  void add(std::shared_ptr<CommHandle> handle, const CommInfo& info,
           const std::shared_ptr<ControlPlane>& plane) {
    const std::lock_guard lock{mutex_};
    deferred_.emplace_back(std::move(handle), info, plane);
  }

  /// Holds a vote on each, and destroys those that it commits.
  void vote() {
    std::list<DeferredDestroy> open = take();
    Handles committed;
    const Clock::time_point end = Clock::now() + vote_length;
    for (Backoff backoff{Milliseconds{5}}; !open.empty() && Clock::now() < end; backoff.pause()) {
      open.remove_if([&](DeferredDestroy& deferred) {
        const bool is_committed = deferred.vote(end);
        if (is_committed) committed.push_back(deferred.begin_destroy());
        return is_committed;
      });
    }
    {
      const std::lock_guard lock{mutex_};
      deferred_.splice(deferred_.end(), open);
    }
    await(committed);
  }

  /// For `shrink`: a rank that has died or failed never votes.
  void destroy_without_vote() {
    Handles handles;
    for (DeferredDestroy& deferred : take()) handles.push_back(deferred.begin_destroy());
    await(handles);
  }

 private:
  using Handles = std::vector<std::shared_ptr<const CommHandle>>;

  static constexpr Milliseconds vote_length{400};

  DeferredDestroys() = default;

  std::list<DeferredDestroy> take() {
    const std::lock_guard lock{mutex_};
    return process_ == ::getpid() ? std::exchange(deferred_, {}) : std::list<DeferredDestroy>{};
  }

  void destroy_at_exit() {
    const WaitClock::TimePoint start = WaitClock::now();
    std::list<DeferredDestroy> all = take();
    for (DeferredDestroy& deferred : all) deferred.begin_destroy();
    for (const DeferredDestroy& deferred : all) deferred.await_delivery(start);
    BackgroundTeardowns::instance().await();
  }

  /// With no rank to wait for, only a CUDA graph that outlives its communicator takes this long.
  static void await(const Handles& handles) {
    const Deadline deadline{std::chrono::seconds{5}};
    for (Backoff backoff; !std::ranges::all_of(handles, &CommHandle::has_ended) && !deadline.passed();)
      backoff.pause();
  }

  pid_t process_ = ::getpid();
  std::mutex mutex_;
  std::list<DeferredDestroy> deferred_;
  ExitHook hook_{[](void* self) { static_cast<DeferredDestroys*>(self)->destroy_at_exit(); }, this};
};

}  // namespace tutti::detail::nccl
