// What is particular to Mpi: its life beside the program's own use of MPI, and the size of its messages.
#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <thread>

#include <tutti/backend/mpi/algorithms.hpp>

#include "fixtures.hpp"
#include "interposed.hpp"

using namespace faults;
using namespace support;
using tutti::ArgumentError;
using tutti::BackendError;
using tutti::PeerError;
using tutti::detail::mpi::max_chunk_bytes;

namespace {

/// Initialises MPI as a program would. Returns the rank.
int start_own_mpi(int level) {
  join_mpirun();
  int provided = 0;
  int rank = 0;
  MPI_Init_thread(nullptr, nullptr, level, &provided);
  REQUIRE(provided == level);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  return rank;
}

MPI_Errhandler handler_of(MPI_Comm comm) {
  MPI_Errhandler handler = MPI_ERRHANDLER_NULL;
  MPI_Comm_get_errhandler(comm, &handler);
  return handler;
}

/// Has MPI_Finalize add one to `count`.
void count_finalisation(std::atomic<int>& count) {
  const auto on_delete = [](MPI_Comm /*self*/, int /*key*/, void* counter, void* /*extra*/) {
    static_cast<std::atomic<int>*>(counter)->fetch_add(1);
    return int{MPI_SUCCESS};
  };
  int key = 0;
  MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &key, nullptr);
  MPI_Comm_set_attr(MPI_COMM_SELF, key, &count);
}

}  // namespace

TEST_CASE("a rank that stops inside split is a timeout for the others", "[mpi]") {
  const auto stop_in = [](const char* function) {
    const Gate ended;
    const auto body = [&](Comm& world) {
      if (world.rank() == 1) stops_in = function;
      check_throws<tutti::TimeoutError>([&] { static_cast<void>(world.split(0, 0, with_long_timeout())); },
                                        {"not all ranks of", within_short_timeout(), "in split"});
      check_throws<tutti::TimeoutError>([&] { tutti::barrier(world); }, {within_short_timeout()});
      ended.meet(2);
    };
    on_world(3, body, with_short_timeout(), {.casualties = {1}});
  };
  concurrently({[&] { stop_in("MPI_Comm_split"); }, [&] { stop_in("MPI_Comm_idup"); }});
}

TEST_CASE("what a late rank sends does not reach the buffers of a call that has thrown", "[mpi]") {
  const Shared<std::atomic<pid_t>> late;
  const auto body = [&](Comm& world) {
    Comm comm = world.split(0, 0, with_short_timeout());
    std::vector<int> values(100'000, 1);
    if (world.rank() == 1) {
      *late = getpid();
      stops_in = "MPI_Isend";
    }
    check_throws<tutti::TimeoutError>([&] { tutti::all_reduce(comm, values); }, {"rank 1 of"});
    std::ranges::fill(values, 7);
    if (world.rank() == 0) REQUIRE(kill(*late, SIGCONT) == 0);
    tutti::barrier(world);
    check_throws<tutti::TimeoutError>([&] { comm.synchronize(); });  // which receives all that has come
    CHECK((values == std::vector(100'000, 7)));
  };
  on_messages(2, body, with_long_timeout());
}

TEST_CASE("a borrowed MPI_Comm keeps its messages and its error handler", "[mpi]") {
  tutti::on_ranks(3, [] {
    const int world_rank = start_own_mpi(MPI_THREAD_SINGLE);
    MPI_Comm reversed = MPI_COMM_NULL;
    MPI_Comm_split(MPI_COMM_WORLD, 0, -world_rank, &reversed);
    int heard = -1;
    MPI_Request anything = MPI_REQUEST_NULL;
    MPI_Irecv(&heard, 1, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, reversed, &anything);
    {
      Comm comm = tutti::borrow(reversed, {.name = "mine"});
      CHECK(comm.rank() == 2 - world_rank);
      CHECK(comm.name() == "mine");
      CHECK(comm.native_handle() == reversed);
      CHECK(handler_of(reversed) == MPI_ERRORS_ARE_FATAL);
      check_works(comm, {0, 1, 2});

      Comm part = comm.split(comm.rank() / 2, -comm.rank());
      int members[2]{-1, -1};
      const int own = comm.rank();
      MPI_Allgather(&own, 1, MPI_INT, members, 1, MPI_INT, part.native_handle());
      CHECK(std::vector(members, members + part.size()) == part.global_ranks());
      CHECK(handler_of(part.native_handle()) == MPI_ERRORS_ARE_FATAL);

      MPI_Send(&own, 1, MPI_INT, (own + 1) % 3, 0, reversed);
      check_works(comm, {0, 1, 2});
    }
    MPI_Wait(&anything, MPI_STATUS_IGNORE);
    CHECK(heard == (4 - world_rank) % 3);
    CHECK(MPI_Comm_free(&reversed) == MPI_SUCCESS);
  });
}

TEST_CASE("what Mpi cannot do is refused", "[mpi]") {
  on_world(2, [](Comm& world) {
    CHECK(world.native_handle() == MPI_COMM_WORLD);
    check_throws<ArgumentError>([] { static_cast<void>(tutti::borrow(MPI_COMM_NULL)); },
                                {"null", "in borrow"});
    MPI_Comm bridge = MPI_COMM_NULL;
    MPI_Intercomm_create(MPI_COMM_SELF, 0, MPI_COMM_WORLD, 1 - world.rank(), 0, &bridge);
    check_throws<ArgumentError>([&] { static_cast<void>(tutti::borrow(bridge)); }, {"intercommunicator"});
    check_throws<ArgumentError>([] { start({.size = 3}); }, {"Options::size is 3", "has 2 ranks"});
    check_throws<ArgumentError>([&] { start({.rank = 1 - world.rank()}); }, {"Options::rank is"});
    tutti::on_ranks(1, [] {
      check_throws<ArgumentError>([] { static_cast<void>(tutti::init<tutti::Mpi>()); }, {"forked"});
    });
    check_throws<ArgumentError>([&] { static_cast<void>(world.shrink()); }, {"cannot go on without a rank"});
    check_works(world, {0, 1});
  });
}

TEST_CASE("ranks that MPI's own launcher has not started are not taken for worlds of one", "[mpi]") {
  tutti::on_ranks(2, [] {
    check_throws<ArgumentError>([] { static_cast<void>(tutti::init<tutti::Mpi>()); },
                                {"WORLD_SIZE is 2", "MPI sees this process alone", "mpirun"});
    CHECK(tutti::init<tutti::Mpi>({.size = 1}).size() == 1);
    for (const char* name : {"RANK", "WORLD_SIZE"}) unsetenv(name);
    CHECK(tutti::init<tutti::Mpi>().size() == 1);  // whatever MPI_Init has put in the environment
    for (const char* name : {"PMI_ID", "PALS_RANKID", "PET_NNODES"}) {
      setenv(name, "2", 1);
      check_throws<ArgumentError>([] { static_cast<void>(tutti::init<tutti::Mpi>()); },
                                  {name, "MPI sees this process alone"});
      unsetenv(name);
    }
    MPI_Finalize();
  });
}

TEST_CASE("a communicator may outlive MPI_Finalize", "[mpi]") {
  const bool own = GENERATE(false, true);
  tutti::on_ranks(2, [&] {
    if (own) start_own_mpi(MPI_THREAD_FUNNELED);
    const Comm world = start();
    const Comm child = world.split(0);
    tutti::barrier(child);
    MPI_Finalize();
    CHECK(child.native_handle() == MPI_COMM_NULL);
    check_throws<BackendError>([&] { tutti::barrier(child); }, {"MPI has been finalised"});
    check_throws<BackendError>([&] { world.check(); }, {"MPI has been finalised"});
    check_throws<BackendError>([&] { world.synchronize(); }, {"MPI has been finalised"});
    world.abort("to nobody");
    check_throws<ArgumentError>([] { start(); }, {"cannot start again"});
  });
}

TEST_CASE("MPI is finalised at exit if tutti has initialised it, and only then", "[mpi]") {
  const bool own = GENERATE(false, true);
  const Shared<std::atomic<int>> finalised;
  const auto program = [&] {
    if (own) start_own_mpi(MPI_THREAD_SINGLE);
    for (int again = 0; again < 2; ++again) tutti::barrier(start());
    count_finalisation(*finalised);
    std::exit(0);
  };
  CHECK(tutti::spawn(2, program) == 0);
  CHECK(*finalised == (own ? 0 : 2));
}

TEST_CASE("a rank in trouble ends without waiting in MPI_Finalize for one that hangs", "[mpi]") {
  // Both ranks prepare. Then rank 1 hangs, and rank 0 exits with `status`, after `time_out` if there is one.
  using Held = std::vector<Comm>;
  const auto end_with = [](int status, Held (*prepare)(), void (*time_out)(const Held&) = nullptr) {
    const Shared<std::atomic<pid_t>> troubled;
    const Shared<std::atomic<bool>> outwaited;
    const Gate met;
    const auto program = [&] {
      const bool hangs = tutti::detail::env_string("RANK") == "1";
      if (!hangs) *troubled = getpid();
      const Held held = prepare();
      met.meet(2);
      if (hangs) {
        *outwaited = eventually([&] { return kill(*troubled, 0) != 0; });
        return 0;
      }
      if (time_out != nullptr) check_throws<tutti::TimeoutError>([&] { time_out(held); }, {"within"});
      std::exit(status);
    };
    CHECK(tutti::spawn(2, program) == status);
    CHECK(*outwaited);
  };
  const auto hold_one = [] {
    Held held;
    held.push_back(start(with_long_timeout()).split(0, 0, with_short_timeout()));
    return held;
  };
  const auto leave_all = [] {
    start(with_long_timeout());
    return Held{};
  };
  const auto be_refused = [] {
    check_throws<ArgumentError>([] { start({.size = 3}); }, {"Options::size"});
    return Held{};
  };
  concurrently({[&] { end_with(0, hold_one, [](const Held& held) { tutti::barrier(held[0]); }); },
                [&] { end_with(0, hold_one, [](const Held& /*held*/) { start({.timeout = 100ms}); }); },
                [&] { end_with(3, hold_one); }, [&] { end_with(3, leave_all); },
                [&] { end_with(3, be_refused); }});
}

TEST_CASE("a call that has returned needs nothing more of its rank", "[mpi]") {
  const Gate met;
  const auto body = [&](Comm& world) {
    int arrivals = 0;
    for (const std::size_t count : {1U, 1'000U, 70'000U, 400'000U}) {
      for (const bool in_mpi : {false, true}) {
        const auto stay_out_of_tutti = [&] {
          if (in_mpi) MPI_Barrier(MPI_COMM_WORLD);
          met.meet(arrivals += 3);
        };
        std::vector<int> values(count, world.rank());
        if (world.rank() == 2) tutti::send(world, values, 0);
        if (world.rank() == 0) tutti::recv(world, values, 2);
        stay_out_of_tutti();
        tutti::broadcast(world, values, 0);
        stay_out_of_tutti();
        tutti::reduce(world, values, 1);
        stay_out_of_tutti();
        CHECK((values == std::vector<int>(count, world.rank() == 1 ? 6 : 2)));
      }
    }
  };
  on_world(3, body, with_long_timeout());
}

TEST_CASE("below MPI_THREAD_MULTIPLE, only the threads that MPI admits call it", "[mpi]") {
  const int level = GENERATE(int{MPI_THREAD_FUNNELED}, int{MPI_THREAD_SERIALIZED});
  const Gate checked;
  tutti::on_ranks(2, [&] {
    start_own_mpi(level);
    Comm world = start(with_long_timeout());
    std::vector<int> values(100'000, 1);
    const tutti::Work work = tutti::all_reduce(world.async(), values);
    CHECK(work.done());
    CHECK(values == std::vector(100'000, 2));

    std::string refusal;
    std::thread{[&] {
      try {
        tutti::all_reduce(world, values);
      } catch (const ArgumentError& error) {
        refusal = error.what();
      }
    }}.join();
    if (level == MPI_THREAD_FUNNELED) check_mentions(refusal, {"main thread alone", "MPI_THREAD_MULTIPLE"});
    CHECK(values.back() == (level == MPI_THREAD_FUNNELED ? 2 : 4));
    check_works(world, {0, 1});
    checked.meet(2);

    if (world.rank() == 0) std::thread{[&] { world.abort("from the side"); }}.join();
    check_throws<PeerError>([&] { tutti::barrier(world); }, {"from the side"});
    checked.meet(4);
  });
}

TEST_CASE("below MPI_THREAD_MULTIPLE, the check does not make an asynchronous send wait", "[mpi]") {
  tutti::on_ranks(2, [] {
    start_own_mpi(MPI_THREAD_FUNNELED);
    const Comm world = start(with_long_timeout(true));
    const Comm other = world.split(0);
    const int peer = 1 - world.rank();
    const std::vector sent{world.rank()};
    std::vector received{-1};
    const tutti::Work sending = tutti::send((world.rank() == 0 ? world : other).async(), sent, peer);
    tutti::recv(world.rank() == 0 ? other : world, received, peer);
    CHECK(received == std::vector{peer});
    check_throws<tutti::MismatchError>([&] { tutti::send(world, sent, peer); }, {"wait for each other"});
  });
}

TEST_CASE("an error of MPI's is a BackendError, and reaches the peers", "[mpi]") {
  const Gate met;
  const auto body = [&](Comm& world) {
    met.meet(2);
    if (world.rank() == 1)
      return check_throws<PeerError>([&] { tutti::barrier(world); },
                                     {"rank 0 of", "cannot go on: MPI_Isend"});
    next_send_fails = true;
    check_throws<BackendError>([&] { tutti::barrier(world); }, {"MPI_Isend failed: ", "count", "in barrier"});
  };
  on_messages(2, body, with_long_timeout());
}

TEST_CASE("calls of any size reach MPI in chunks", "[mpi]") {
  on_messages(GENERATE_RANKS(2, 3), [](Comm& world) {
    const std::size_t one_shot = tutti::detail::mpi::Algorithms::max_one_shot_bytes(world.size());
    for (const std::size_t edge :
         {one_shot, max_chunk_bytes, max_chunk_bytes * ranks_of(world), 9 * max_chunk_bytes}) {
      for (const std::size_t count : {edge - 1, edge, edge + 1}) check_calls_of(world, count);
    }
    const std::size_t part = 2 * max_chunk_bytes / sizeof(int) + 1;
    const auto part_from = [&](std::size_t from, std::size_t to) {
      return counting(part, static_cast<int>(from * 1'000'000 + to * part));
    };
    auto parts = counting(part * ranks_of(world), world.rank() * 1'000'000);
    std::vector<int> sums(part);
    tutti::reduce_scatter(world, parts, sums);
    tutti::all_to_all(world, parts);
    for (std::size_t from = 0; from < ranks_of(world); ++from) {
      const std::vector<int> sent = part_from(from, rank_of(world));
      CHECK(std::ranges::equal(std::span{parts}.subspan(from * part, part), sent));
      for (std::size_t i = 0; i < part; ++i) sums[i] -= sent[i];
    }
    CHECK((sums == std::vector<int>(part)));
    // Among many ranks, only some send a full chunk.
    const int largest = world.size() <= 4 ? largest_send.load()
                                          : tutti::all_reduce_value(world, largest_send.load(), tutti::max);
    CHECK(static_cast<std::size_t>(largest) == max_chunk_bytes + sizeof(tutti::detail::mpi::MessageHeader));
  });
}

TEST_CASE("Mpi sums in rank order, and rounds narrow floats once", "[mpi]") {
  on_world(GENERATE_RANKS(4), check_rank_order);
}

// It takes 4 GiB, so it runs only when named.
TEST_CASE("counts past 2^31", "[.][huge]") {
  on_messages(2, [](Comm& world) { check_calls_of(world, (std::size_t{1} << 31) + 12'345); });
}
