// A rank is killed inside real NCCL, at each place from which NCCL calls CUDA. Every survivor must get a
// PeerError, and then neither crash, touch freed memory nor keep a thread spinning.
//
//   TUTTI_KILL_AT=every   kills each rank at every call, and not one rank at the first call from each site
//   TUTTI_KILL_AT=0x...   does so for one site only, which a failure names
#include <execinfo.h>
#include <fcntl.h>
#include <sys/mman.h>

#include <cstdlib>
#include <optional>
#include <sstream>

#include "faults/faults.hpp"
#include "killer.hpp"
#include "spinning.hpp"

namespace simulated {
namespace {

using namespace std::chrono_literals;
using support::Comm;

constexpr int ranks = 3;

/// What a rank holds.
struct Rank {
  std::optional<Comm> world;
  std::optional<Comm> child;
  std::optional<support::Array<float>> buffer;
  std::optional<support::Array<float>> symmetric;
};

/// `prepare` runs on all ranks before the victim can die in `run`.
struct Phase {
  void (*prepare)(Rank&);
  void (*run)(Rank&);
};

void init(Rank& rank) { rank.world = tutti::init<tutti::Nccl>({.timeout = 1h}); }

void init_with_buffer(Rank& rank) {
  init(rank);
  rank.buffer = support::upload(*rank.world, std::vector<float>(2048));
}

void split(Rank& rank) { rank.child = rank.world->split(0); }

struct Trial {
  int victim;
  KillPoint point;
};

/// Keeps a run's output, to be shown if it fails: NCCL's warnings, and the stack of a crash.
class Output {
 public:
  Output() = default;
  Output(const Output&) = delete;
  Output& operator=(const Output&) = delete;
  ~Output() { close(file_); }

  void capture_this_process() const {
    dup2(file_, STDERR_FILENO);
    for (const int fatal : {SIGSEGV, SIGBUS, SIGABRT}) {
      std::signal(fatal, [](int signal) {  // NOLINT(bugprone-signal-handler): the process ends anyway
        std::array<void*, 32> frames{};
        backtrace_symbols_fd(frames.data(), backtrace(frames.data(), frames.size()), STDERR_FILENO);
        std::signal(signal, SIG_DFL);
        std::raise(signal);
      });
    }
  }

  [[nodiscard]] std::string last_bytes() const {
    std::string text(3000, '\0');
    const off_t start = std::max<off_t>(lseek(file_, 0, SEEK_END) - std::ssize(text), 0);
    text.resize(
        static_cast<std::size_t>(std::max<ssize_t>(pread(file_, text.data(), text.size(), start), 0)));
    return text;
  }

 private:
  int file_ = [] {
    const int file = memfd_create("output", MFD_CLOEXEC);
    fcntl(file, F_SETFL, O_APPEND);
    return file;
  }();
};

int own_rank() { return tutti::detail::JobConfig{tutti::Options{}}.rank; }

void require_no_spinning(const char* when) {
  if (!faults::eventually([] { return !has_spinning_thread(); })) FAIL("a thread spins " << when);
}

/// The CUDA calls of each rank in a run where none dies.
std::vector<Trial> find_trials(const Phase& phase) {
  const support::Shared<std::array<CallLog, ranks>> logs;
  const faults::Gate gate;
  tutti::on_ranks(ranks, [&] {
    Rank rank;
    phase.prepare(rank);
    gate.meet(ranks);
    watch_cuda_calls(logs->at(static_cast<std::size_t>(own_rank())), nullptr);
    phase.run(rank);
    simulator::observe_cuda_calls(nullptr);
    gate.meet(2 * ranks);
  });
  std::vector<Trial> trials;
  for (int victim = 0; victim < ranks; ++victim) {
    for (const KillPoint& point : logs->at(static_cast<std::size_t>(victim)).all())
      trials.push_back({victim, point});
  }
  return trials;
}

std::vector<Trial> select_trials(std::vector<Trial> trials) {
  if (const char* const chosen = std::getenv("TUTTI_KILL_AT")) {
    const std::uintptr_t site = std::strtoull(chosen, nullptr, 16);
    if (std::string_view{chosen} != "every")
      std::erase_if(trials, [&](const Trial& trial) { return trial.point.call.site != site; });
    return trials;
  }
  std::map<std::uintptr_t, std::vector<Trial>> first_calls;
  for (const Trial& trial : trials) {
    if (trial.point.earlier == 0) first_calls[trial.point.call.site].push_back(trial);
  }
  trials.clear();
  for (const auto& [site, by_victim] : first_calls)
    trials.push_back(by_victim[trials.size() % by_victim.size()]);
  return trials;
}

struct Outcome {
  bool reached_the_call;
  std::string failure;
};

Outcome run_trial(const Phase& phase, const Trial& trial) {
  const support::Shared<CallLog> log;
  const faults::Gate gate;
  const Output output;
  const auto body = [&] {
    output.capture_this_process();
    {
      Rank rank;
      phase.prepare(rank);
      gate.meet(ranks);
      if (own_rank() == trial.victim) {
        watch_cuda_calls(*log, &trial.point);
        phase.run(rank);
        // The call may be on a thread that NCCL starts and does not wait for.
        std::this_thread::sleep_for(20s);
        std::raise(SIGKILL);
      }
      support::check_throws<tutti::PeerError>([&] {
        phase.run(rank);
        tutti::barrier(*rank.world);
      });
      require_no_spinning("after the error");
    }
    require_no_spinning("after the communicators have ended");
    simulator::check_freed_memory();
    gate.meet(2 * ranks - 1);  // If one survivor ended, the other's spinning might end too.
  };
  const tutti::TestOptions options{.deadline = 90s, .casualties = {trial.victim}};
  const std::string failure = tutti::detail::TestRanks{ranks, options}.run(body);
  if (failure.empty()) return {log->killed, {}};
  std::ostringstream text;
  text << "rank " << trial.victim << " was killed at call " << trial.point.earlier + 1 << " of "
       << trial.point.call.name << " from 0x" << std::hex << trial.point.call.site << ":\n"
       << failure << output.last_bytes();
  return {log->killed, text.str()};
}

void kill_at_each_call(const char* name, const Phase& phase) {
  const char* const blocking = GENERATE("1", "0");
  CAPTURE(blocking);
  setenv("NCCL_COMM_BLOCKING", blocking, 1);
  const std::vector<Trial> trials = select_trials(find_trials(phase));
  REQUIRE((!trials.empty() || std::getenv("TUTTI_KILL_AT") != nullptr));

  struct Progress {
    std::atomic<std::size_t> next;
    std::atomic<std::size_t> reached;
    std::atomic<int> failures;
  };
  const support::Shared<Progress> progress;
  const auto work = [&] {
    for (std::size_t next = 0; progress->failures < 5 && (next = progress->next++) < trials.size();) {
      const Outcome outcome = run_trial(phase, trials[next]);
      progress->reached += outcome.reached_the_call ? 1 : 0;
      if (const simulator::CudaCall call = trials[next].point.call; !outcome.reached_the_call)
        std::fprintf(stderr, "no call of %s came from 0x%zx\n", call.name, call.site);
      if (outcome.failure.empty()) continue;
      ++progress->failures;
      std::fprintf(stderr, "%s\n", outcome.failure.c_str());
    }
  };
  // A trial mostly sleeps.
  const int workers = static_cast<int>(std::clamp(2 * std::thread::hardware_concurrency(), 2U, 16U));
  tutti::on_ranks(workers, work, {.deadline = 24h});
  std::printf("%s, NCCL_COMM_BLOCKING=%s: killed at %zu of %zu calls\n", name, blocking,
              progress->reached.load(), trials.size());
  REQUIRE(progress->failures == 0);
  CHECK(progress->reached == trials.size());
}

}  // namespace

TEST_CASE("a rank is killed during init", "[faults]") {
  kill_at_each_call("init", {[](Rank&) {}, init});
}

TEST_CASE("a rank is killed during split", "[faults]") { kill_at_each_call("split", {init, split}); }

TEST_CASE("a rank is killed during the first collective", "[faults]") {
  const auto run = [](Rank& rank) {
    tutti::all_reduce(*rank.world, *rank.buffer);
    rank.world->synchronize();
  };
  kill_at_each_call("first collective", {init_with_buffer, run});
}

// Each rank meets two new peers in one launch, and then rank 0 and rank 1 meet in the other direction.
TEST_CASE("a rank is killed during the first sends and receives", "[faults]") {
  const auto run = [](Rank& rank) {
    const Comm& world = *rank.world;
    {
      tutti::Group group{world};
      tutti::send(group, rank.buffer->subview(0, 1024), (world.rank() + 1) % ranks);
      tutti::recv(group, rank.buffer->subview(1024, 1024), (world.rank() + ranks - 1) % ranks);
    }
    if (world.rank() == 1) tutti::send(world, *rank.buffer, 0);
    if (world.rank() == 0) tutti::recv(world, *rank.buffer, 1);
    world.synchronize();
  };
  kill_at_each_call("first sends and receives", {init_with_buffer, run});
}

TEST_CASE("a rank is killed during a window's registration", "[faults]") {
  const auto run = [](Rank& rank) { rank.symmetric = tutti::allocate_symmetric<float>(*rank.world, 1024); };
  kill_at_each_call("window registration", {init, run});
}

// The survivors destroy theirs too, and learn of the death on the parent.
TEST_CASE("a rank is killed during destroy", "[faults]") {
  const auto prepare = [](Rank& rank) {
    init_with_buffer(rank);
    split(rank);
    rank.symmetric = tutti::allocate_symmetric<float>(*rank.child, 1024);
    tutti::all_reduce(*rank.child, *rank.buffer);
    rank.child->synchronize();
  };
  const auto run = [](Rank& rank) {
    rank.symmetric.reset();
    faults::destroy_and_wait(*std::exchange(rank.child, std::nullopt));
  };
  kill_at_each_call("destroy", {prepare, run});
}

TEST_CASE("a thread that spins is noticed, in NCCL or outside") {
  tutti::on_ranks(1, [] {
    const auto is_quiet = [] { return !has_spinning_thread(); };
    REQUIRE(faults::eventually(is_quiet));
    {
      const std::jthread busy{[](const std::stop_token& stop) {
        while (!stop.stop_requested()) std::this_thread::yield();
      }};
      CHECK(faults::eventually(has_spinning_thread));
    }
    REQUIRE(faults::eventually(is_quiet));
    std::thread{[] {
      ncclUniqueId id{};
      ncclComm_t comm = nullptr;
      ncclGetUniqueId(&id);
      ncclCommInitRank(&comm, 2, id, 0);  // rank 1 never comes
    }}.detach();
    REQUIRE(faults::eventually([] { return simulator::idle_polls() > 1000; }));
    CHECK(faults::eventually(has_spinning_thread));
  });
}

}  // namespace simulated
