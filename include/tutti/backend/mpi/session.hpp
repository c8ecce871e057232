#pragma once

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include <tutti/backend/mpi/patience.hpp>

namespace tutti::detail::mpi {

/// MPI's life in this process, and the links that must end before it does. It is never destroyed: MPI may
/// hold the memory of a link until the process ends.
class Session {
 public:
  /// Initialises MPI unless the user has. One in the process, across shared libraries too.
  [[gnu::cold, gnu::visibility("default")]] static Session& open(const char* call, const Site& site) {
    if (is_finalised()) refuse(call, site, {"MPI has been finalised, and cannot start again in one process"});
    static auto* const session = new Session{initialise()};
    if (!session->threading.is_own_process())
      refuse(call, site, {"this process was forked from one that uses MPI; start all ranks with mpirun"});
    if (!session->threading.admits_this_thread()) refuse(call, site, {Threading::wrong_thread});
    session->watch_for_the_end();
    return *session;
  }

  Threading threading;

  [[gnu::cold]] std::shared_ptr<Link> add(CommInfo info, const Handles& handles) {
    const std::lock_guard lock{mutex_};
    return links_.emplace_back(std::make_shared<Link>(threading, std::move(info), handles));
  }

  /// Lets go of the links that all of their ranks have left.
  [[gnu::cold]] void sweep() {
    const std::lock_guard lock{mutex_};
    std::erase_if(links_, [](const std::shared_ptr<Link>& link) {
      const std::lock_guard turn{link->mutex};
      return link->try_to_close();
    });
  }

  /// True once. The lifeline is a link of the world that a rank leaves only when MPI ends, so that one in
  /// trouble learns whether all will come to MPI_Finalize, even when no communicator is left.
  bool wants_lifeline() { return !has_lifeline_.exchange(true); }

  /// A rank is missing, and there is no link on which to hear of it again.
  void never_finalise() { misses_a_rank_ = true; }

 private:
  /// How long a rank in trouble waits for the others to leave.
  static constexpr Milliseconds grace{10'000};

  [[gnu::cold]] explicit Session(bool owns_mpi) {
    if (!owns_mpi) return;
#ifdef __GLIBC__
    ::on_exit([](int status, void* session) { static_cast<Session*>(session)->finalise(status != 0); }, this);
#else
    static Session* const only = this;
    std::atexit([] { only->finalise(false); });
#endif
  }

  /// False if the user has.
  [[gnu::cold]] static bool initialise() {
    int initialised = 0;
    int level = 0;
    MPI_Initialized(&initialised);
    if (initialised == 0)
      expect(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &level), "MPI_Init_thread");
    return initialised == 0;
  }

  /// MPI_Finalize first deletes the attributes of MPI_COMM_SELF, while MPI still works.
  [[gnu::cold]] void watch_for_the_end() {
    const std::lock_guard lock{mutex_};
    if (key_ != MPI_KEYVAL_INVALID) return;
    const auto turn = threading.turn();
    const auto on_delete = [](MPI_Comm /*self*/, int /*key*/, void* session, void* /*extra*/) {
      static_cast<Session*>(session)->end();
      return int{MPI_SUCCESS};
    };
    expect(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &key_, nullptr),
           "MPI_Comm_create_keyval");
    expect(MPI_Comm_set_attr(MPI_COMM_SELF, key_, this), "MPI_Comm_set_attr");
  }

  /// Leaves every link, and waits for the other ranks to. False if it gave up on one for a sign of trouble.
  [[gnu::cold]] bool see_off(bool failing) {
    for (Pauses pauses;; pauses.take()) {
      sweep();
      const std::lock_guard lock{mutex_};
      bool waiting = false;
      bool troubled = false;
      for (const std::shared_ptr<Link>& link : links_) {
        const std::lock_guard turn{link->mutex};
        link->leave("MPI has been finalised, or the process is ending");
        const bool in_trouble = failing || misses_a_rank_ || link->has_timed_out();
        const bool overdue =
            pauses.waited() >= std::min(link->info.timeout, in_trouble ? grace : link->info.timeout);
        troubled = troubled || (in_trouble && overdue);
        waiting = waiting || (!overdue && link->may_call_mpi());
      }
      if (troubled || !waiting) return !troubled;
    }
  }

  [[gnu::cold]] void end() {
    if (!seen_off_) see_off(false);
    const std::lock_guard lock{mutex_};
    for (const std::shared_ptr<Link>& link : links_) {
      const std::lock_guard turn{link->mutex};
      link->cut();
    }
  }

  /// MPI_Finalize waits for all ranks without a limit. A process that ends without it has its launcher end
  /// the job, which is the only way to be rid of a rank that hangs.
  [[gnu::cold]] void finalise(bool failing) {
    if (!threading.is_own_process() || is_finalised()) return;
    seen_off_ = see_off(failing);
    const bool all_will_come = seen_off_ && !misses_a_rank_ && (has_lifeline_ || !failing);
    if (all_will_come) MPI_Finalize();
  }

  std::mutex mutex_;
  std::vector<std::shared_ptr<Link>> links_;
  int key_ = MPI_KEYVAL_INVALID;
  bool seen_off_ = false;
  std::atomic<bool> has_lifeline_{false};
  std::atomic<bool> misses_a_rank_{false};
};

}  // namespace tutti::detail::mpi
