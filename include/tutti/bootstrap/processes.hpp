#pragma once

#include <concepts>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <string>
#include <type_traits>
#include <vector>

#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <tutti/core/comm_info.hpp>
#include <tutti/os/descriptor.hpp>
#include <tutti/os/random.hpp>

namespace tutti::detail {

/// How a rank's process ended.
struct Ending {
  int rank;
  int wait_status;

  /// As a shell reports it: the exit status, or 128 plus the signal.
  [[nodiscard]] int status() const {
    return WIFSIGNALED(wait_status) ? 128 + WTERMSIG(wait_status) : WEXITSTATUS(wait_status);
  }

  [[nodiscard]] std::string describe() const {
    if (!WIFSIGNALED(wait_status)) return text({"exited with status ", status()});
    return text(
        {"was killed by signal ", WTERMSIG(wait_status), " (", ::strsignal(WTERMSIG(wait_status)), ")"});
  }
};

/// Finds the rank that failed first. It need not be the first to end: it may take longer to exit than the
/// peers that it took down.
struct Blame {
  std::optional<Ending> first{};
  bool is_echo = false;

  void note(const Ending& ending, bool lost_a_peer) {
    if (ending.status() == 0 || (first && (lost_a_peer || !is_echo))) return;
    first = ending;
    is_echo = lost_a_peer;
  }

  [[nodiscard]] std::string verdict() const {
    return text({"rank ", first->rank, " failed first: it ", first->describe(),
                 is_echo ? ", after it lost a peer" : ""});
  }
};

/// Zeroed values through which forked children answer their parent.
template <std::default_initializable T>
  requires std::is_trivially_copyable_v<T>
class SharedWithForks {
 public:
  explicit SharedWithForks(std::size_t count) : bytes_{count * sizeof(T)} {
    if (values_ == MAP_FAILED) raise_errno({"map memory for the ranks' outcomes"});
  }
  SharedWithForks(const SharedWithForks&) = delete;
  SharedWithForks& operator=(const SharedWithForks&) = delete;
  ~SharedWithForks() { ::munmap(values_, bytes_); }

  T& operator[](int index) const { return static_cast<T*>(values_)[index]; }

 private:
  std::size_t bytes_;
  void* values_ = ::mmap(nullptr, bytes_, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
};

/// The variables that tell the ranks of one machine their places.
struct Placement {
  int local_size = 1;
  int machines = 1;
  int machine = 0;
  std::string address{};  ///< empty: meet under the job's id
  int port = 0;
  std::string id = text({random_u64()});
  std::string token = text({random_u64(), random_u64()});

  [[nodiscard]] int rank_of(int local_rank) const { return machine * local_size + local_rank; }

  void export_for(int local_rank) const {
    set("RANK", rank_of(local_rank));
    set("WORLD_SIZE", machines * local_size);
    set("LOCAL_RANK", local_rank);
    set("LOCAL_WORLD_SIZE", local_size);
    set("TUTTI_JOB_ID", id);
    // Launchers on several machines cannot make up the same token.
    if (machines == 1 && std::getenv("TUTTI_TOKEN") == nullptr) set("TUTTI_TOKEN", token);
    for (const char* name : {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_USE_AGENT_STORE"}) ::unsetenv(name);
    if (address.empty()) return;
    set("MASTER_ADDR", address);
    set("MASTER_PORT", port);
  }

 private:
  static void set(const char* name, TextPart value) { ::setenv(name, text({value}).c_str(), 1); }
};

inline constexpr int max_local_ranks = 1024;

/// The processes of a job's ranks on this machine. None outlives this object, or the thread that made it.
class Processes {
 public:
  Processes() = default;
  Processes(const Processes&) = delete;
  Processes& operator=(const Processes&) = delete;

  ~Processes() {
    signal_all(SIGKILL);
    for (const pid_t process : running_) {
      while (process != 0 && ::waitpid(process, nullptr, 0) < 0 && errno == EINTR) {
      }
    }
  }

  /// Forks the next rank, which runs `body` and exits with its result.
  template <std::invocable Body>
  void start(const Placement& placement, Body&& body) {
    running_.reserve(running_.size() + 1);
    std::fflush(nullptr);  // or the child would write the parent's buffered output again
    const pid_t parent = ::getpid();
    const pid_t child = ::fork();
    if (child < 0) raise_errno({"fork rank ", running_.size()});
    if (child == 0) {
      [&]() noexcept {
        ::prctl(PR_SET_PDEATHSIG, SIGKILL);
        if (::getppid() != parent) ::_exit(1);
        placement.export_for(static_cast<int>(running_.size()));
        const int status = body();
        std::fflush(nullptr);
        ::_exit(status);  // the parent's static objects are not the child's to destroy
      }();
    }
    running_.push_back(child);
  }

  /// How this process ended, if it is a rank and has since the last call.
  std::optional<Ending> reap(pid_t process) {
    for (std::size_t rank = 0; process != 0 && rank < running_.size(); ++rank) {
      if (running_[rank] == process) return reap_rank(rank);
    }
    return std::nullopt;
  }

  /// A rank that has ended since the last call, if there is one.
  std::optional<Ending> reap() {
    for (std::size_t rank = 0; rank < running_.size(); ++rank) {
      if (const auto ending = reap_rank(rank)) return ending;
    }
    return std::nullopt;
  }

  /// For when they cannot be ended, or have been reaped by other means and their ids may be anyone's.
  void forget() { running_.clear(); }

  [[nodiscard]] std::vector<int> running() const {
    std::vector<int> ranks;
    for (std::size_t rank = 0; rank < running_.size(); ++rank) {
      if (running_[rank] != 0) ranks.push_back(static_cast<int>(rank));
    }
    return ranks;
  }

  void signal_all(int signal) const {
    for (const pid_t process : running_) {
      if (process != 0) ::kill(process, signal);
    }
  }

 private:
  std::optional<Ending> reap_rank(std::size_t rank) {
    int wait_status = 0;
    const pid_t reaped = running_[rank] == 0 ? 0 : ::waitpid(running_[rank], &wait_status, WNOHANG);
    if (reaped == 0) return std::nullopt;
    running_[rank] = 0;
    if (reaped < 0) raise_errno({"learn how rank ", rank, " ended (is SIGCHLD ignored?)"});
    return Ending{static_cast<int>(rank), wait_status};
  }

  std::vector<pid_t> running_;  // 0 once reaped
};

}  // namespace tutti::detail
