// Ranks that disagree about a call.
#include <cstdint>
#include <span>

#include "faults.hpp"

using namespace faults;
using namespace support;
using tutti::MismatchError;

namespace {

/// Makes calls that differ on the last rank, each time on a new communicator.
class Fixture {
 public:
  Fixture(Comm& world, bool check, const Gate& gate)
      : is_last{world.rank() == world.size() - 1},
        strict{check || !on_host},
        fresh_{world, gate},
        memory_{upload(world, std::vector<float>(3 * capacity))} {}

  const bool is_last;
  const bool strict;  ///< whether NCCL's rules of order and grouping hold

  /// The first `count` elements of one of three buffers.
  template <tutti::Transferable T = float>
  std::span<T> buffer(std::size_t count, std::size_t which = 0) {
    return {reinterpret_cast<T*>(memory_.data() + which * capacity), count};
  }

  /// Every rank must get a MismatchError that holds `parts`, by its next call, and from all later ones.
  void expect(std::initializer_list<std::string_view> parts, const std::function<void(Comm&)>& calls,
              tutti::Site site = tutti::Site::current()) {
    Comm comm = fresh_.next();
    const auto with_next_call = [&] {
      calls(comm);
      tutti::barrier(comm);
    };
    check_throws<MismatchError>(with_next_call, parts, site);
    check_throws<MismatchError>([&] { comm.check(); }, {"communicator \"tp\""}, site);
    fresh_.recover();
  }

 private:
  static constexpr std::size_t capacity = 400'000;
  FreshCommunicators fresh_;
  Array<float> memory_;
};

/// Runs `body` with default settings, and then with the check.
void on_fixture(int ranks, const std::function<void(Fixture&)>& body) {
  for (const bool check : {false, true}) {
    CAPTURE(check);
    const Gate gate;
    const auto with_fixture = [&](Comm& world) {
      Fixture fixture{world, check, gate};
      body(fixture);
      tutti::barrier(world);
    };
    on_world(ranks, with_fixture, with_long_timeout(check));
  }
}

}  // namespace

TEST_CASE("a mismatch shows each rank's call with its file and line", "[faults]") {
  on_fixture(2, [](Fixture& f) {
    const std::string first = "rank 0: all_reduce sum of 8 float32" + at_line(__LINE__ + 7);
    const std::string second = "rank 1: all_reduce sum of 9 float32" + at_line(__LINE__ + 4);
    f.expect({"ranks disagree about call 1 on communicator \"tp\" (world ranks 0,1)", first, second},
             [&](Comm& comm) {
               if (f.is_last) {
                 tutti::all_reduce(comm, f.buffer(9));
               } else {
                 tutti::all_reduce(comm, f.buffer(8));
               }
             });
  });
}

TEST_CASE("ranks that disagree about a collective get a MismatchError", "[faults]") {
  on_fixture(GENERATE_RANKS(2, 3), [](Fixture& f) {
    f.expect({"4 float32", "8 bfloat16"}, [&](Comm& comm) {
      f.is_last ? tutti::all_reduce(comm, f.buffer<tutti::bfloat16>(8))
                : tutti::all_reduce(comm, f.buffer(4));
    });
    f.expect({"4 float32", "4 int32"}, [&](Comm& comm) {
      f.is_last ? tutti::broadcast(comm, f.buffer<std::int32_t>(4), 0)
                : tutti::broadcast(comm, f.buffer(4), 0);
    });
    f.expect({"all_reduce sum", "all_reduce max"},
             [&](Comm& comm) { tutti::all_reduce(comm, f.buffer(8), f.is_last ? tutti::max : tutti::sum); });
    f.expect({"all_reduce sum", "broadcast of"}, [&](Comm& comm) {
      f.is_last ? tutti::broadcast(comm, f.buffer(8), 0) : tutti::all_reduce(comm, f.buffer(8));
    });
    f.expect({"of 0 float32", "of 8 float32"},
             [&](Comm& comm) { tutti::all_reduce(comm, f.buffer(f.is_last ? 0 : 8)); });
    f.expect({"of 300000 float32", "of 300001 float32"},
             [&](Comm& comm) { tutti::all_reduce(comm, f.buffer(f.is_last ? 300'001 : 300'000)); });
    f.expect({"with root 0", "with root 1"},
             [&](Comm& comm) { tutti::reduce(comm, f.buffer(8), f.is_last ? 0 : 1); });
    // Everyone only sends, so nobody can know before the next call.
    f.expect({"call 1", "with root 0"},
             [&](Comm& comm) { tutti::broadcast(comm, f.buffer(8), comm.rank()); });
    f.expect({"all_gather of 4 float32 per rank", "all_gather of 5 float32 per rank"}, [&](Comm& comm) {
      const std::size_t count = f.is_last ? 5 : 4;
      tutti::all_gather(comm, f.buffer(count), f.buffer(count * ranks_of(comm), 1));
    });
    f.expect({"barrier", "(for split or new_group)"}, [&](Comm& comm) {
      if (f.is_last) static_cast<void>(comm.split(0));
    });
    f.expect({"call 2", "of 8 float32", "of 16 float32"}, [&](Comm& comm) {
      tutti::all_reduce(comm, f.buffer(4));
      tutti::all_reduce(comm, f.buffer(f.is_last ? 8 : 16));
      tutti::all_reduce(comm, f.buffer(f.is_last ? 16 : 8));
    });
  });
}

TEST_CASE("a mismatch is found inside groups and asynchronous calls", "[faults]") {
  on_fixture(GENERATE_RANKS(3), [](Fixture& f) {
    f.expect({"call 2", "of 8 float32", "of 9 float32"}, [&](Comm& comm) {
      tutti::Group group{comm};
      tutti::all_reduce(group, f.buffer(4));
      tutti::all_reduce(group, f.buffer(f.is_last ? 9 : 8, 1));
      tutti::all_reduce(group, f.buffer(4, 2));
    });
    const auto one_call_more = [&](Comm& comm) {
      tutti::Group group{comm};
      tutti::all_reduce(group, f.buffer(4));
      tutti::all_reduce(group, f.buffer(4, 1));
      if (f.is_last) tutti::all_reduce(group, f.buffer(5, 2));
    };
    f.strict ? f.expect({"call 2", "followed by more calls in its Group"}, one_call_more)
             : f.expect({"call 3", "barrier", "of 5 float32"}, one_call_more);
    f.expect({"of 8 float32", "of 9 float32"}, [&](Comm& comm) {
      tutti::all_reduce(comm.async(), f.buffer(f.is_last ? 9 : 8)).synchronize();
      FAIL("the wait returned");
    });
    f.expect({"of 8 float32", "of 9 float32"}, [&](Comm& comm) {
      const tutti::Work never_waited = tutti::all_reduce(comm.async(), f.buffer(f.is_last ? 9 : 8));
    });
  });
}

TEST_CASE("a send and its recv must agree", "[faults]") {
  on_fixture(2, [](Fixture& f) {
    f.expect({"a send and its recv", "send of 8 float32 to rank 1 at mismatches_test.cpp:",
              "recv of 9 float32 from rank 0 at mismatches_test.cpp:"},
             [&](Comm& comm) {
               f.is_last ? tutti::recv(comm, f.buffer(9), 0) : tutti::send(comm, f.buffer(8), 1);
             });
    f.expect({"send of 8 float32", "recv of 8 int32"}, [&](Comm& comm) {
      f.is_last ? tutti::recv(comm, f.buffer<std::int32_t>(8), 0) : tutti::send(comm, f.buffer(8), 1);
    });
    f.expect({"send of 8 float32", "recv of 7 float32"}, [&](Comm& comm) {
      tutti::Group group{comm};
      tutti::send(group, f.buffer(8), 1 - comm.rank());
      tutti::recv(group, f.buffer(f.is_last ? 7 : 8, 1), 1 - comm.rank());
    });
  });
}

TEST_CASE("ranks that wait for each other get a MismatchError, not a timeout", "[faults]") {
  on_fixture(2, [](Fixture& f) {
    constexpr std::size_t unbuffered = 300'000;
    f.expect({"wait for each other", "recv of 8 float32 from rank 0", "all_reduce sum of 8"},
             [&](Comm& comm) {
               f.is_last ? tutti::recv(comm, f.buffer(8), 0) : tutti::all_reduce(comm, f.buffer(8));
               comm.synchronize();
             });
    f.expect({"wait for each other", "recv of 8 float32 from rank 0", "barrier"}, [&](Comm& comm) {
      if (f.is_last) tutti::recv(comm.on(Backend::default_stream()), f.buffer(8), 0);
    });
    f.expect({"wait for each other", "send of 300000", "all_reduce sum of 8"}, [&](Comm& comm) {
      if (f.is_last) tutti::send(comm, f.buffer(unbuffered), 0);
      tutti::all_reduce(comm, f.buffer(8, 1));
      if (!f.is_last) tutti::recv(comm, f.buffer(unbuffered), 1);
    });
    f.expect({"wait for each other", "from rank 0", "from rank 1"},
             [&](Comm& comm) { tutti::recv(comm, f.buffer(8), 1 - comm.rank()); });
    f.expect({"wait for each other", "in one Group"}, [&](Comm& comm) {
      tutti::send(comm, f.buffer(unbuffered), 1 - comm.rank());
      tutti::recv(comm, f.buffer(unbuffered, 1), 1 - comm.rank());
    });
  });
}

TEST_CASE("a ring of ranks that each wait for the next ends with an error", "[faults]") {
  const auto body = [](Comm& world) {
    auto buffer = upload(world, std::vector<float>(4));
    const auto receive = [&] {
      tutti::recv(world, buffer, (world.rank() + 1) % world.size());
      world.synchronize();
    };
    const auto edge = [&](int from) { return ring_edge(from, world.size(), "recv"); };
    on_host ? check_throws<MismatchError>(receive, {edge(0), edge(world.size() - 1)})
            : check_throws<tutti::TimeoutError>(receive, {"recv of 4 float32"});
  };
  const bool check = GENERATE(false, true);
  on_world(GENERATE_RANKS(3), body, on_host ? with_long_timeout(check) : with_short_timeout(check));
}

TEST_CASE("ranks that group their calls differently, or run far apart, do not disagree", "[faults]") {
  const bool check = GENERATE(false, true);
  // NCCL runs a launch's collectives first. Without the check, Host and Mpi take either order.
  const bool receives_first = on_host && !check;
  const auto body = [&](Comm& world) {
    auto sums = upload(world, std::vector<float>(4, 1));
    auto message = upload(world, std::vector<float>(4, world.rank() == 0 ? 7 : 0));
    for (int late = 0; late < 2; ++late) {
      if (world.rank() == late) std::this_thread::sleep_for(400ms);
      if (world.rank() == 0) {
        tutti::Group group{world};
        tutti::all_reduce(group, sums);
        tutti::send(group, message, 1);
      } else {
        receives_first ? tutti::recv(world, message, 0) : tutti::all_reduce(world, sums);
        std::this_thread::sleep_for(200ms);
        receives_first ? tutti::all_reduce(world, sums) : tutti::recv(world, message, 0);
      }
    }
    CHECK(download(world, sums) == std::vector<float>(4, 4));
    CHECK(download(world, message) == std::vector<float>(4, 7));
  };
  on_world(2, body, with_long_timeout(check));
}

TEST_CASE("the destructor reports a mismatch that no call has thrown, and nothing else", "[faults]") {
  SKIP_UNLESS(on_host, "Nccl's own tests have this");
  const Gate called;
  const auto body = [&](Comm& world) {
    auto buffer = upload(world, std::vector<int>(4));
    int arrivals = 0;
    const auto printed_after = [&](const std::function<void(const Comm&)>& calls) {
      return stderr_of([&] {
        const Comm comm = world.split(0);
        calls(comm);
        called.meet(arrivals += 2);
      });
    };
    const auto as_own_root = [&](const Comm& comm) { tutti::broadcast(comm, buffer, comm.rank()); };
    check_mentions(printed_after(as_own_root),
                   {"tutti::MismatchError: ranks disagree about call 1", "with root 0", "with root 1"});
    CHECK(printed_after([&](const Comm& comm) { tutti::broadcast(comm, buffer, 0); }).empty());
    const auto with_error_caught = [&](const Comm& comm) {
      check_throws<tutti::MismatchError>([&] {
        as_own_root(comm);
        comm.synchronize();
      });
    };
    CHECK(printed_after(with_error_caught).empty());

    // The rank that leaves last reports a send that was never received. On Mpi only the receiver can.
    for (const int last : {1, on_mpi ? 1 : 0}) {
      for (const int receives : {1, 2}) {
        const std::string printed = stderr_of([&] {
          std::optional comm = world.split(0);
          for (int call = 0; call < (world.rank() == 0 ? 2 : receives); ++call)
            world.rank() == 0 ? tutti::send(*comm, buffer, 1) : tutti::recv(*comm, buffer, 0);
          tutti::barrier(*comm);
          if (world.rank() != last) comm.reset();
          called.meet(arrivals += 2);
        });
        if (receives == 2 || world.rank() != last) {
          CHECK(printed.empty());
        } else {
          check_mentions(printed, {"MismatchError", "rank 0: send", "rank 1: left without receiving it"});
        }
      }
    }
  };
  on_world(2, body, with_long_timeout(false));
}
