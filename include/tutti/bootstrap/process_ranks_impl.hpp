#pragma once

#include <cstdint>
#include <iterator>
#include <list>
#include <mutex>
#include <string>
#include <utility>

#include <pthread.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include <tutti/bootstrap/key.hpp>
#include <tutti/bootstrap/process_ranks.hpp>
#include <tutti/os/backoff.hpp>
#include <tutti/os/fork.hpp>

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

  [[nodiscard]] std::uint64_t process_id() {
    const std::lock_guard lock{mutex_};
    if (!own_.process.is_current()) own_ = Process{};
    return own_.id;
  }

  /// Changes where `job` meets, if it is not the launcher's or the environment's job.
  [[gnu::cold]] void place(JobConfig& job, const Site& site) {
    const std::uint64_t process = process_id();
    if (job.threads == JobConfig::Threads::maybe && holds_all_ranks(job, site))
      job.threads = JobConfig::Threads::yes;
    const std::lock_guard lock{mutex_};
    if (job.threads == JobConfig::Threads::yes) return job.meet_in_process(process, own_.secret);
    // The children of a job's ranks make a world of their own.
    while (holder_of(job, process) != process) {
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

  /// A rank at an address, and the process that asked for it first.
  struct Holder {
    std::string place;
    std::uint64_t process;
  };

  /// A thread that has asked for a rank.
  struct Caller {
    enum class State { waiting, in_process, gone_to_others };

    std::string world;  ///< its size and name
    int rank;
    pid_t thread;
    State state = State::waiting;
  };

  /// What a forked child does not inherit.
  struct Process {
    OwningProcess process{};
    std::uint64_t id = random_u64();
    std::string secret = random_bytes(Key::mac_bytes);
    std::list<Caller> callers{};
  };

  static bool has_one_thread() {
    struct stat threads{};
    return ::stat("/proc/self/task", &threads) == 0 && threads.st_nlink == 3;
  }

  [[gnu::cold]] std::uint64_t holder_of(const JobConfig& job, std::uint64_t process) {
    const std::string place = text({job.master.label(), " ", job.rank});
    for (const Holder& holder : holders_) {
      if (holder.place == place) return holder.process;
    }
    holders_.push_back({place, process});
    return process;
  }

  /// How many different ranks of its world have a caller in the state that `own` is in.
  [[nodiscard, gnu::cold]] int ranks_like(const Caller& own, int size) const {
    std::string is_counted(to_size(size), '\0');
    int ranks = 0;
    for (const Caller& other : own_.callers) {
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
    std::list<Caller>& callers = own_.callers;
    const auto own = callers.insert(callers.end(), Caller{text({job.size, " ", job.name}), job.rank,
                                                          static_cast<pid_t>(::syscall(SYS_gettid))});
    if (ranks_like(*own, job.size) == job.size) {
      for (Caller& other : callers) {
        if (other.world == own->world && other.state == State::waiting) other.state = State::in_process;
      }
    }
    for (Backoff backoff; own->state == State::waiting && !deadline.passed(); lock.lock()) {
      lock.unlock();
      backoff.pause();
    }
    if (own->state == State::in_process) {
      callers.erase(own);
      return true;
    }

    // Only the latest call of a thread, and for a rank, is remembered.
    for (auto other = callers.begin(); other != callers.end();) {
      const bool is_outdated = other->state == State::gone_to_others && other->world == own->world &&
                               (other->thread == own->thread || other->rank == own->rank);
      other = is_outdated ? callers.erase(other) : std::next(other);
    }
    own->state = State::gone_to_others;
    if (job.has_sibling_processes && ranks_like(*own, job.size) == job.size) {
      callers.erase(own);
      fail_rendezvous(
          job, site, ErrorKind::argument,
          {"threads of this process have asked for all ", job.size, " ranks of ", in_quotes(job.name),
           ", but so far apart that the first went to meet the launcher's other processes; use ",
           "tutti::init_all for a world of one process's threads"});
    }
    return false;
  }

  std::mutex mutex_;
  Process own_;
  std::list<Holder> holders_;
};

[[gnu::cold]] TUTTI_INLINE JobConfig job_of_caller(const Options& options, const Site& site) {
  JobConfig job{options, site};
  if (job.size > 1) ProcessRanks::instance().place(job, site);
  return job;
}

TUTTI_INLINE std::uint64_t process_id() { return ProcessRanks::instance().process_id(); }

}  // namespace tutti::detail
