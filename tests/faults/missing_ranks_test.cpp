// Ranks that are late, stopped, killed or gone.
#include <cstdlib>
#include <optional>
#include <stdexcept>

#include <sys/syscall.h>

#include "faults.hpp"

using namespace faults;
using namespace support;
using tutti::PeerError;
using tutti::TimeoutError;

namespace {

using Wait = std::function<void(Comm&, Array<float>&)>;

/// The ways to wait for rank 1.
const Wait in_collective = [](Comm& comm, Array<float>& buffer) {
  tutti::all_reduce(comm, buffer);
  comm.synchronize();
};
const Wait in_recv = [](Comm& comm, Array<float>& buffer) {
  tutti::recv(comm, buffer, 1);
  comm.synchronize();
};
const Wait in_work = [](Comm& comm, Array<float>& buffer) {
  tutti::all_reduce(comm.async(), buffer).synchronize();
};
const Wait in_split = [](Comm& comm, Array<float>& /*buffer*/) { static_cast<void>(comm.split(0)); };
const Wait in_group = [](Comm& comm, Array<float>& buffer) {
  tutti::Group group{comm};
  tutti::recv(group, buffer, 1);
  tutti::barrier(group);
  group.launch();
  comm.synchronize();
};

enum class Absence { late, stopped, killed, leaves };

/// After one call of all ranks, rank 1 goes missing while the others wait for it.
void lose_rank(Absence absence, const Wait& wait, bool check) {
  const int ranks = requested_ranks().value_or(3);
  const Gate met;
  const Gate told;
  const bool times_out = absence == Absence::late || absence == Absence::stopped;
  const auto body = [&](Comm& world) {
    auto buffer = upload(world, std::vector<float>(5));
    const std::string last_call = "all_reduce max of 5 float32" + at_line(__LINE__ + 1);
    tutti::all_reduce(world, buffer, tutti::max);
    world.synchronize();
    // On Nccl, what a rank did last is what its watchdog has shown.
    if (!on_host) std::this_thread::sleep_for(500ms);
    met.meet(ranks);
    if (world.rank() == 1) {
      if (absence == Absence::leaves) return;
      if (absence != Absence::late) std::raise(absence == Absence::killed ? SIGKILL : SIGSTOP);
      told.await(ranks - 1);
      return check_throws<TimeoutError>([&] { in_collective(world, buffer); }, {"rank 1 of"});
    }
    if (times_out) {
      check_throws<TimeoutError>([&] { wait(world, buffer); },
                                 {"rank 1 of", "did not arrive " + within_short_timeout(), last_call});
    } else {
      check_throws<PeerError>([&] { wait(world, buffer); },
                              {"rank 1 of", absence == Absence::killed ? "died" : "left"});
    }
    told.arrive();
  };
  on_world(ranks, body, times_out ? with_short_timeout(check) : with_long_timeout(check),
           {.casualties = absence == Absence::stopped || absence == Absence::killed ? std::vector{1}
                                                                                    : std::vector<int>{}});
}

/// Whether `action` throws a PeerError that holds `part`, for ranks that cannot use Catch2.
bool loses_peer(const std::function<void()>& action, const char* part) {
  try {
    action();
  } catch (const PeerError& error) {
    if (std::string{error.what()}.find(part) != std::string::npos) return true;
    throw;
  }
  return false;
}

/// Ends a rank whose peer has called `exit`. On Mpi that one waits in MPI_Finalize, which a rank that returns
/// to `spawn` would skip.
int after_an_exit(int status) {
  if (on_mpi) std::exit(status);
  return status;
}

}  // namespace

TEST_CASE("a late or stopped rank is named in a TimeoutError, with what it did last", "[faults]") {
  const bool check = GENERATE(false, true);
  concurrently({
      [=] { lose_rank(Absence::late, in_collective, check); },
      [=] { lose_rank(Absence::late, in_recv, check); },
      [=] { lose_rank(Absence::late, in_work, check); },
      [=] { lose_rank(Absence::late, in_split, check); },
      [=] { lose_rank(Absence::stopped, in_collective, check); },
      [=] { lose_rank(Absence::stopped, in_recv, check); },
  });
}

TEST_CASE("time that a waiting rank spends stopped does not count towards its timeout", "[faults]") {
  const Gate met;
  const auto body = [&](Comm& world) {
    const auto waiter = static_cast<pid_t>(tutti::all_reduce_value(world, world.rank() * ::getpid()));
    auto buffer = upload(world, std::vector<float>(5, 1));
    met.meet(2);
    if (world.rank() == 0) {
      std::this_thread::sleep_for(100ms);
      ::kill(waiter, SIGSTOP);
      std::this_thread::sleep_for(short_timeout() + 100ms);
      ::kill(waiter, SIGCONT);
      std::this_thread::sleep_for(300ms);
    }
    in_collective(world, buffer);
    CHECK(download(world, buffer) == std::vector<float>(5, 2));
  };
  on_world(2, body, with_short_timeout());
}

TEST_CASE("a rank that is killed or leaves gives its peers a PeerError, whatever the timeout", "[faults]") {
  const Absence absence = GENERATE(Absence::killed, Absence::leaves);
  SKIP_UNLESS(absence != Absence::killed || survives_losses, "MPI ends the job when a rank dies");
  const bool check = GENERATE(false, true);
  concurrently({
      [=] { lose_rank(absence, in_collective, check); },
      [=] { lose_rank(absence, in_recv, check); },
      [=] { lose_rank(absence, in_work, check); },
      [=] { lose_rank(absence, in_split, check); },
      [=] { lose_rank(absence, in_group, check); },
  });
}

TEST_CASE("a rank that waits learns of a loss even while another is late", "[faults]") {
  const bool killed = GENERATE(false, true);
  SKIP_UNLESS(!killed || survives_losses, "MPI ends the job when a rank dies");
  const Gate met;
  const Gate told;
  const auto body = [&](Comm& world) {
    met.meet(4);
    if (world.rank() == 2 && killed) std::raise(SIGKILL);
    if (world.rank() == 2) return;
    if (world.rank() != 3) return told.await(1);
    check_throws<PeerError>([&] { tutti::barrier(world); }, {"rank 2 of"});
    told.arrive();
  };
  on_world(4, body, with_long_timeout(false), {.casualties = {2}});
}

TEST_CASE("rank 0 leaves without waiting for a call that only the others have made", "[faults]") {
  const Gate met;
  const auto body = [&](Comm& world) {
    met.meet(world.size());
    if (world.rank() == 0) return std::this_thread::sleep_for(200ms);
    check_throws<PeerError>([&] { tutti::barrier(world); }, {"rank 0 of", "left"});
  };
  on_world(GENERATE_RANKS(3), body, with_long_timeout());
}

TEST_CASE("a group learns of a leaver while it waits for a late rank", "[faults]") {
  const Gate met;
  const Gate told;
  const auto body = [&](Comm& world) {
    auto first = upload(world, std::vector<float>(5));
    auto second = upload(world, std::vector<float>(5));
    met.meet(3);
    if (world.rank() == 2) return;
    if (world.rank() == 1) return told.await(1);
    const auto receive_both = [&] {
      tutti::Group group{world};
      tutti::recv(group, first, 1);
      tutti::recv(group, second, 2);
      group.launch();
      world.synchronize();
    };
    check_throws<PeerError>(receive_both, {"rank 2 of", "left"});
    told.arrive();
  };
  on_world(3, body, with_long_timeout());
}

TEST_CASE("a forked child does not hide its rank's death", "[faults]") {
  SKIP_UNLESS(survives_losses, "MPI ends the job when a rank dies");
  const Gate met;
  const Gate told;
  const auto body = [&](Comm& world) {
    met.meet(2);
    if (world.rank() == 1) {
      if (fork() != 0) std::raise(SIGKILL);
      told.await(1);
      told.arrive();
      std::_Exit(0);
    }
    check_throws<PeerError>([&] { tutti::barrier(world); }, {"rank 1 of", "died"});
    told.meet(2);
  };
  on_world(2, body, with_long_timeout(false), {.casualties = {1}});
}

TEST_CASE("a death fails the communicators that the rank was in, and no others", "[faults]") {
  SKIP_UNLESS(survives_losses, "MPI ends the job when a rank dies");
  const Gate met;
  const Gate done;
  const auto body = [&](Comm& world) {
    Comm pair = world.split(world.rank() / 2, 0, {.name = "pair"});
    met.meet(4);
    if (world.rank() == 3) std::raise(SIGKILL);
    check_throws<PeerError>(
        [&] {
          eventually([&] {
            world.check();
            return false;
          });
        },
        {"rank 3 of communicator \"world\"", "died"});
    // Only now: on Nccl, an unfinished call on the pair would fail the world too, with the pair's message.
    if (world.rank() == 2)
      check_throws<PeerError>([&] { tutti::barrier(pair); },
                              {"rank 1 (world rank 3) of communicator \"pair\""});
    if (world.rank() < 2) check_works(pair, {0, 1});
    done.meet(3);
  };
  on_world(4, body, with_long_timeout(), {.casualties = {3}});
}

TEST_CASE("one rank throws and leaves while the others wait", "[faults]") {
  const Gate met;
  tutti::on_ranks(GENERATE_RANKS(3), [&] {
    bool thrower = false;
    const auto program = [&] {
      Comm world = start(with_long_timeout());
      const Comm copy = world.split(0);
      auto buffer = upload(world, std::vector<float>(5));
      met.meet(world.size());
      thrower = world.rank() == 0;
      tutti::Group unlaunched{copy};
      tutti::barrier(unlaunched);
      if (thrower) throw std::out_of_range{"bad batch"};
      in_work(world, buffer);
    };
    try {
      program();
      FAIL("nothing was thrown");
    } catch (const PeerError& error) {
      check_mentions(error.what(), {"rank 0 of", "left"});
    } catch (const std::out_of_range&) {
      CHECK(thrower);
    }
  });
}

TEST_CASE("a rank that has made all of its calls may go, by return or by exit", "[faults]") {
  const bool exits = GENERATE(false, true);
  const auto program = [&] {
    Comm world = start(with_long_timeout());
    auto buffer = upload(world, std::vector<float>(5, static_cast<float>(world.rank() + 7)));
    if (world.rank() != 0) std::this_thread::sleep_for(world.rank() * 250ms);
    tutti::broadcast(world, buffer, 0);
    if (world.rank() == 0 && exits) std::exit(0);
    if (world.rank() == 0) return 0;
    world.check();
    const int status = download(world, buffer) == std::vector<float>(5, 7) ? 0 : 1;
    return exits ? after_an_exit(status) : status;
  };
  CHECK(tutti::spawn(3, program) == 0);
}

TEST_CASE("a rank that calls exit early has left, not died", "[faults]") {
  const Gate met;
  const auto program = [&] {
    Comm world = start(with_long_timeout());
    met.meet(2);
    if (world.rank() == 1) std::exit(0);
    return after_an_exit(loses_peer([&] { tutti::barrier(world); }, " left ") ? 0 : 1);
  };
  CHECK(tutti::spawn(2, program) == 0);
}

TEST_CASE("a process whose first thread has ended is not dead", "[faults]") {
  const auto program = [] {
    static Comm world = start(with_long_timeout());
    if (world.rank() == 0) return tutti::all_reduce_value(world, 1) == 2 ? 0 : 1;
    std::thread{[] {
      std::this_thread::sleep_for(400ms);
      const int ranks = tutti::all_reduce_value(world, 1);
      // Not `exit`, where LeakSanitizer would report all that the first thread's stack referred to.
      tutti::detail::ExitHook::run_all();
      std::_Exit(ranks == 2 ? 0 : 1);
    }}.detach();
    return static_cast<int>(syscall(SYS_exit, 0));
  };
  CHECK(tutti::spawn(2, program) == 0);
}

TEST_CASE("a communicator and the pool's memory may be destroyed after main", "[faults]") {
  const bool failed = GENERATE(false, true);
  const Gate met;
  const auto program = [&] {
    // Made before the library has registered anything, so destroyed after all of that.
    static std::optional<Comm> early;
    static std::optional<decltype(tutti::MemoryBuffer<Backend>::instance().get<float>("", {1}))> scratch;
    early = start(with_long_timeout());
    static const Comm late = early->split(0);
    scratch = tutti::MemoryBuffer<Backend>::instance().get<float>("after main", {64});
    tutti::broadcast(late, *scratch, 0);
    met.meet(2);
    if (failed && late.rank() == 0) early->abort("giving up");
    std::exit(0);
  };
  CHECK(tutti::spawn(2, program) == 0);
}

TEST_CASE("a killed job leaves nothing behind", "[faults]") {
  SKIP_UNLESS(survives_losses, "MPI ends the job when a rank dies");
  const Gate met;
  const Shared<std::atomic<std::size_t>> named_mappings;
  const auto program = [&] {
    Comm world = start(with_long_timeout());
    auto buffer = tutti::allocate_symmetric<float>(world, 1 << 20);
    tutti::broadcast(world, buffer, 0);
    world.synchronize();
    // What has no name goes with its last process, and takes no room in /dev/shm.
    std::ifstream maps{"/proc/self/maps"};
    for (std::string line; std::getline(maps, line);) {
      const bool ours = on_host || line.find("tutti") != std::string::npos;
      const bool named = !line.ends_with("(deleted)") || line.find("/dev/shm") != std::string::npos;
      if (ours && named && line.find(" rw-s ") != std::string::npos) named_mappings->fetch_add(1);
    }
    met.meet(3);
    std::raise(SIGKILL);
  };
  CHECK(tutti::spawn(3, program) == 128 + SIGKILL);
  CHECK(named_mappings->load() == 0);
  CHECK(listing("/dev/shm").find("tutti") == std::string::npos);
}
