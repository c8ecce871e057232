#pragma once

#include <cstdint>
#include <iterator>
#include <list>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

#include <pthread.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <tutti/bootstrap/process_ranks.hpp>
#include <tutti/core/serialization.hpp>
#include <tutti/os/backoff.hpp>
#include <tutti/os/fork.hpp>
#include <tutti/os/random.hpp>

namespace tutti::detail {

/// The ranks that this process has asked for.
class ProcessRanks {
 public:
  /// One for all shared libraries. It is never destroyed, since threads may outlive `main`.
  [[gnu::visibility("default"), gnu::cold]] static ProcessRanks& instance() {
    static ProcessRanks& ranks = *new ProcessRanks;
    [[maybe_unused]] static const int registered = ::pthread_atfork(
        [] { ranks.mutex_.lock(); }, [] { ranks.mutex_.unlock(); }, [] { ranks.mutex_.unlock(); });
    return ranks;
  }

  [[nodiscard, gnu::cold]] std::uint64_t process_id() {
    const std::lock_guard lock{mutex_};
    if (id_ == 0 || !process_.is_current()) {
      for (std::uint64_t& word : secret_) word = random_u64();
      id_ = random_u64() | 1;
      process_ = {};
      callers_.clear();
      inherited_places_ = places_.size();
    }
    return id_;
  }

  /// Changes where `job` meets, if it is not the launcher's or the environment's job.
  [[gnu::cold]] void place(JobConfig& job, const Site& site) {
    const std::uint64_t process = process_id();
    if (job.threads == JobConfig::Threads::maybe && holds_all_ranks(job, site))
      job.threads = JobConfig::Threads::yes;
    const std::lock_guard lock{mutex_};
    if (job.threads == JobConfig::Threads::yes) return job.meet_in_process(process, bytes_of(secret_));
    // The children of a job's ranks make a world of their own.
    while (!take_place(job)) {
      if (!job.master.is_unix) {
        fail_rendezvous(
            job, site, ErrorKind::argument,
            {"this process was forked from rank ", job.rank, " of the job at ", job.master.label(),
             ", and cannot take its place; give its world another Options::port"});
      }
      job.master.host += '+';
    }
  }

 private:
  /// How long a thread waits for others to ask for the remaining ranks.
  static constexpr Milliseconds thread_skew{500};

  /// A thread that has asked for a rank.
  struct Caller {
    enum class State { waiting, in_process, gone_to_others };

    std::size_t world;  ///< a hash of its size and name
    int rank;
    pid_t thread;
    State state = State::waiting;
  };

  static bool has_one_thread() {
    struct stat threads{};
    return ::stat("/proc/self/task", &threads) == 0 && threads.st_nlink == 3;
  }

  /// False if a process that this one was forked from has asked for the rank at that address.
  [[gnu::cold]] bool take_place(const JobConfig& job) {
    const std::string place = text({"\n", job.master.label(), " ", job.rank, "\n"});
    const std::size_t found = places_.find(place);
    if (found == std::string::npos) places_ += place;
    return found >= inherited_places_;
  }

  /// How many different ranks of its world have a caller in the state that `own` is in.
  [[nodiscard, gnu::cold]] int ranks_like(const Caller& own, int size) const {
    std::string is_counted(to_size(size), '\0');
    int ranks = 0;
    for (const Caller& other : callers_) {
      if (other.world == own.world && other.state == own.state &&
          std::exchange(is_counted[to_size(other.rank)], '\1') == '\0')
        ++ranks;
    }
    return ranks;
  }

  [[gnu::cold]] bool holds_all_ranks(const JobConfig& job, const Site& site) {
    using State = Caller::State;
    const Deadline deadline{has_one_thread() ? Milliseconds{0} : thread_skew};
    std::unique_lock lock{mutex_};
    const std::size_t world = std::hash<std::string_view>{}(text({job.size, " ", job.name}));
    const auto own =
        callers_.insert(callers_.end(), {world, job.rank, static_cast<pid_t>(::syscall(SYS_gettid))});
    if (ranks_like(*own, job.size) == job.size) {
      for (Caller& other : callers_) {
        if (other.world == own->world && other.state == State::waiting) other.state = State::in_process;
      }
    }
    for (Backoff backoff; own->state == State::waiting && !deadline.passed(); lock.lock()) {
      lock.unlock();
      backoff.pause();
    }
    if (own->state == State::in_process) {
      callers_.erase(own);
      return true;
    }

    // Only the latest call of a thread, and for a rank, is remembered.
    for (auto other = callers_.begin(); other != callers_.end();) {
      const bool is_outdated = other->state == State::gone_to_others && other->world == own->world &&
                               (other->thread == own->thread || other->rank == own->rank);
      other = is_outdated ? callers_.erase(other) : std::next(other);
    }
    own->state = State::gone_to_others;
    const bool is_last = job.has_sibling_processes && ranks_like(*own, job.size) == job.size;
    if (is_last || (job.has_rank_of_sibling && own->thread != ::getpid())) {
      if (is_last) callers_.erase(own);
      fail_rendezvous(job, site, ErrorKind::argument,
                      {"a thread asks for rank ", job.rank, " of ", in_quotes(job.name),
                       is_last ? ", whose other ranks this process has asked for too long before"
                               : ", which the launcher gave to another process",
                       "; use tutti::init_all for a world of one process's threads, ",
                       "or Options::port for one with other processes"});
    }
    return false;
  }

  std::mutex mutex_;
  // A forked child renews these four.
  OwningProcess process_;
  std::uint64_t id_ = 0;
  std::uint64_t secret_[4]{};
  std::list<Caller> callers_;
  std::string places_;                // a line for each address and rank that has been asked for
  std::size_t inherited_places_ = 0;  // how many of its bytes are from before the fork
};

[[gnu::cold]] TUTTI_INLINE JobConfig job_of_caller(const Options& options, const Site& site) {
  JobConfig job{options, site};
  if (job.size > 1) ProcessRanks::instance().place(job, site);
  return job;
}

TUTTI_INLINE std::uint64_t process_id() { return ProcessRanks::instance().process_id(); }

}  // namespace tutti::detail
