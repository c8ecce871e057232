#pragma once

#include <cstdint>
#include <map>
#include <mutex>
#include <string>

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
    while (holders_.try_emplace(text({job.master.label(), " ", job.rank}), process).first->second !=
           process) {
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

  /// The threads that ask for ranks of one name and size.
  struct ThreadSet {
    std::map<int, pid_t> waiting;  ///< by rank
    std::map<int, pid_t> gone;     ///< to meet other processes
    std::uint64_t completions = 0;
  };

  /// What a forked child does not inherit.
  struct Process {
    OwningProcess process{};
    std::uint64_t id = random_u64();
    std::string secret = random_bytes(Key::mac_bytes);
    std::map<std::string, ThreadSet> thread_sets{};
  };

  static bool has_one_thread() {
    struct stat threads{};
    return ::stat("/proc/self/task", &threads) == 0 && threads.st_nlink == 3;
  }

  [[gnu::cold]] bool holds_all_ranks(const JobConfig& job, const Site& site) {
    const Deadline deadline{has_one_thread() ? Milliseconds{0} : thread_skew};
    const auto thread = static_cast<pid_t>(::syscall(SYS_gettid));
    std::unique_lock lock{mutex_};
    ThreadSet& set = own_.thread_sets[text({job.size, " ", job.name})];
    const std::uint64_t completions = set.completions;
    set.waiting[job.rank] = thread;
    if (set.waiting.size() == to_size(job.size)) {
      set.waiting.clear();
      ++set.completions;
    }
    for (Backoff backoff; set.completions == completions && !deadline.passed(); lock.lock()) {
      lock.unlock();
      backoff.pause();
    }
    if (set.completions != completions) return true;

    set.waiting.erase(job.rank);
    std::erase_if(set.gone, [&](const auto& entry) { return entry.second == thread; });
    set.gone[job.rank] = thread;
    if (job.has_sibling_processes && set.gone.size() == to_size(job.size)) {
      set.gone.erase(job.rank);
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
  std::map<std::string, std::uint64_t> holders_;  // the process that has each rank at each address
};

[[gnu::cold]] TUTTI_INLINE JobConfig job_of_caller(const Options& options, const Site& site) {
  JobConfig job{options, site};
  if (job.size > 1) ProcessRanks::instance().place(job, site);
  return job;
}

TUTTI_INLINE std::uint64_t process_id() { return ProcessRanks::instance().process_id(); }

}  // namespace tutti::detail
