// NCCL's rules of order and grouping. Nccl enforces them by default, and Host and Mpi with the check.
#include <cstdlib>
#include <span>

#include <tutti/bootstrap/job_config.hpp>

#include "trials.hpp"

using namespace faults;
using namespace support;
using tutti::MismatchError;

namespace {

/// Counts of floats: no bytes, 4, 64 KiB and 256 KiB.
constexpr std::size_t sizes[] = {0, 1, 16'384, 65'536};

void try_at_each_size(int ranks, const std::function<void(Trials&, std::size_t)>& body) {
  try_on(ranks, [&](Trials& trials) {
    for (const std::size_t count : sizes) {
      CAPTURE(count);
      body(trials, count);
    }
  });
}

/// Two stages of a pipeline in its steady state: each sends what it has computed, and then receives.
constexpr int pipeline_send_line = __LINE__ + 3;
void run_pipeline(const Comm& comm, std::span<float> computed, std::span<float> received) {
  for (int microbatch = 0; microbatch < 3; ++microbatch) {
    tutti::send(comm, computed, 1 - comm.rank());
    tutti::recv(comm, received, 1 - comm.rank());
  }
}

/// Whether the pipeline is refused at a size that Host and Mpi buffer.
bool is_checked(const Comm& comm) {
  std::vector<float> computed(1);
  std::vector<float> received(1);
  try {
    run_pipeline(comm, {computed.data(), 1}, {received.data(), 1});
  } catch (const MismatchError&) {
    return true;
  }
  return false;
}

}  // namespace

TEST_CASE("a pipeline whose stages both send first is refused at any size, and works in Groups",
          "[faults][order]") {
  try_at_each_size(2, [](Trials& t, std::size_t count) {
    const std::string send = "send of " + std::to_string(count) + " float32 to rank ";
    const std::string site = at_line(pipeline_send_line);
    auto computed = t.buffer(count);
    auto received = t.buffer(count);
    t.refuses({"wait for each other", "in one Group", send + "0" + site, send + "1" + site},
              [&](Comm& comm) { run_pipeline(comm, computed, received); });

    computed = t.buffer(count, t.rank == 0 ? 5 : 7);
    received = t.buffer(count);
    t.accepts({{received, t.rank == 0 ? 7 : 5}}, [&](Comm& comm) {
      for (int microbatch = 0; microbatch < 3; ++microbatch) {
        tutti::Group group{comm};
        tutti::send(group, computed, 1 - t.rank);
        tutti::recv(group, received, 1 - t.rank);
      }
    });
  });
}

TEST_CASE("without the check, Host and Mpi buffer the pipeline's 64 KiB", "[faults][order]") {
  SKIP_UNLESS(on_host, "Nccl always enforces the rules");
  const auto body = [](Comm& world) {
    std::vector<float> computed(16'384, world.rank() == 0 ? 5 : 7);
    std::vector<float> received(computed.size());
    run_pipeline(world, computed, received);
    CHECK((received == std::vector<float>(computed.size(), world.rank() == 0 ? 7 : 5)));
  };
  on_world(2, body, with_long_timeout(false));
}

TEST_CASE("one rank turns the check on for all, and children inherit it", "[faults][order]") {
  SKIP_UNLESS(on_host, "Nccl always enforces the rules");
  for (const int asker : {0, 1}) {
    tutti::on_ranks(2, [&] {
      tutti::detail::JobConfig{{}}.rank == asker ? setenv("TUTTI_CHECK", "1", 1) : unsetenv("TUTTI_CHECK");
      const Comm world = start(with_long_timeout());
      CHECK(is_checked(world.split(0).split(0)));
      CHECK(!is_checked(world.split(0, 0, {.check = false})));
      if (survives_losses) CHECK(is_checked(world.split(0).shrink()));
      CHECK(is_checked(world));
    });
    const auto body = [&](Comm& world) {
      CHECK(is_checked(world.split(0, 0, {.check = world.rank() == asker})));
      CHECK(!is_checked(world.split(0)));
      CHECK(!is_checked(world));
    };
    on_world(2, body, with_long_timeout(false));
  }
}

TEST_CASE("collectives must be cut into the same launches", "[faults][order]") {
  try_at_each_size(GENERATE_RANKS(2, 3), [](Trials& t, std::size_t count) {
    const std::string call = "all_reduce sum of " + std::to_string(count) + " float32";
    auto first = t.buffer(count);
    auto second = t.buffer(count);
    const std::string grouped = call + ", followed by more calls in its Group" + at_line(__LINE__ + 5);
    const std::string alone = call + at_line(__LINE__ + 7);
    t.refuses({"call 1", grouped, alone, "Group"}, [&](Comm& comm) {
      if (t.rank == 1) {
        tutti::Group group{comm};
        tutti::all_reduce(group, first);
        tutti::all_reduce(group, second);
      } else {
        tutti::all_reduce(comm, first);
        tutti::all_reduce(comm, second);
      }
    });

    first = t.buffer(count);
    t.refuses({"call 2", "barrier, followed by more calls in its Group"}, [&](Comm& comm) {
      tutti::Group group{comm.async()};
      tutti::broadcast(group, first, 0);
      tutti::barrier(group);
      if (t.rank == 0) group.launch().wait();
      tutti::barrier(group);
      group.launch().wait();
    });
  });
}

TEST_CASE("a send and its recv must come after the same collectives", "[faults][order]") {
  try_at_each_size(2, [](Trials& t, std::size_t count) {
    auto message = t.buffer(count);
    auto other = t.buffer(count);
    t.refuses({"recv of", " at order_test.cpp:"}, [&](Comm& comm) {
      tutti::Group group{comm};
      t.rank == 0 ? tutti::send(group, message, 1) : tutti::recv(comm, message, 0);
      tutti::all_reduce(group, other);
    });
    for (const int root : {0, 1}) {
      message = t.buffer(count);
      other = t.buffer(count);
      t.refuses({"send of", " at order_test.cpp:"}, [&](Comm& comm) {
        if (t.rank == 0) tutti::send(comm, message, 1);
        tutti::broadcast(comm, other, root);
        if (t.rank == 1) tutti::recv(comm, message, 0);
      });
    }
    // Rank 0 only gives data, so nothing makes it wait but the rule.
    message = t.buffer(count);
    other = t.buffer(count);
    t.refuses({"recv of", " at order_test.cpp:"}, [&](Comm& comm) {
      if (t.rank == 1) tutti::recv(comm, message, 0);
      tutti::broadcast(comm, other, 0);
      if (t.rank == 0) tutti::send(comm, message, 1);
    });
  });
}

TEST_CASE("sends and receives may be grouped differently", "[faults][order]") {
  try_at_each_size(2, [](Trials& t, std::size_t count) {
    const auto sums = t.buffer(count, 1);
    const auto first = t.buffer(count, t.rank == 0 ? 5 : 0);
    const auto reply = t.buffer(count, t.rank == 1 ? 6 : 0);
    const auto second = t.buffer(count, t.rank == 0 ? 7 : 0);
    t.accepts({{sums, 2}, {first, 5}, {reply, 6}, {second, 7}}, [&](Comm& comm) {
      if (t.rank == 0) {
        tutti::Group group{comm};
        tutti::send(group, first, 1);
        tutti::send(group, second, 1);
        tutti::recv(group, reply, 1);
        tutti::all_reduce(group, sums);
      } else {
        tutti::all_reduce(comm, sums);
        tutti::recv(comm, first, 0);
        tutti::send(comm, reply, 0);
        tutti::recv(comm, second, 0);
      }
    });
  });
}

TEST_CASE("all_to_all_v may share a Group with a collective on only some ranks", "[faults][order]") {
  try_on(2, [](Trials& t) {
    const auto sums = t.buffer(4, 1);
    const auto in = t.buffer(2, 3);
    const auto out = t.buffer(2);
    const std::vector<int> ones{1, 1};
    t.accepts({{sums, 2}, {out, 3}}, [&](Comm& comm) {
      tutti::Group group{comm};
      tutti::all_reduce(group, sums);
      if (t.rank == 0) group.launch();
      tutti::all_to_all_v(group, in, out, ones, ones);
    });
  });
}

TEST_CASE("asynchronous calls on one communicator keep their order, so two first sends are refused",
          "[faults][order]") {
  try_at_each_size(2, [](Trials& t, std::size_t count) {
    const auto sent = t.buffer(count);
    const auto received = t.buffer(count);
    t.refuses({"wait for each other", "to rank 0 at order_test.cpp:", "to rank 1 at order_test.cpp:"},
              [&](Comm& comm) {
                const tutti::Work sending = tutti::send(comm.async(), sent, 1 - t.rank);
                tutti::recv(comm.async(), received, 1 - t.rank).synchronize();
              });
  });
}

TEST_CASE("a deadlock names the call that waits, not the last of its Group", "[faults][order]") {
  try_on(3, [](Trials& t) {
    const auto sent = t.buffer(5);
    const auto received = t.buffer(5);
    const auto aside = t.buffer(9);
    t.refuses({"send of 5 float32 to rank 0", "send of 5 float32 to rank 1"}, [&](Comm& comm) {
      if (t.rank == 2) return tutti::recv(comm, aside, 0);
      tutti::Group group{comm};
      tutti::send(group, sent, 1 - t.rank);
      if (t.rank == 0) tutti::send(group, aside, 2);
      group.launch();
      tutti::recv(comm, received, 1 - t.rank);
    });
  });
}

TEST_CASE("a ring of ranks that all send first is refused at any size", "[faults][order]") {
  SKIP_UNLESS(on_host, "on Nccl, a ring is a TimeoutError where it blocks");
  const int ranks = GENERATE_RANKS(3, 4);
  const auto edge = [&](int from) { return ring_edge(from, ranks, "send"); };
  try_at_each_size(ranks, [&](Trials& t, std::size_t count) {
    const auto sent = t.buffer(count);
    const auto received = t.buffer(count);
    t.refuses({"in one Group", edge(0), edge(1), edge(ranks - 1)}, [&](Comm& comm) {
      tutti::send(comm, sent, (t.rank + 1) % comm.size());
      tutti::recv(comm, received, (t.rank + comm.size() - 1) % comm.size());
    });
  });
}

TEST_CASE("sends that cross over two communicators time out on one stream", "[faults][order]") {
  const auto cross = [](std::size_t count) {
    const Gate started;
    const Gate timed_out;
    const auto body = [&](Comm& world) {
      const Comm other = world.split(0);
      auto sent = upload(world, std::vector<float>(count));
      auto received = upload(world, std::vector<float>(count));
      started.meet(2);
      const auto calls = [&] {
        tutti::send(world.rank() == 0 ? world : other, sent, 1 - world.rank());
        tutti::recv(world.rank() == 0 ? other : world, received, 1 - world.rank());
        world.synchronize();
        other.synchronize();
      };
      check_throws<tutti::TimeoutError>(calls,
                                        {within_short_timeout(), on_host ? "another communicator" : ""});
      timed_out.meet(2);
    };
    on_world(2, body, with_short_timeout(enforcing));
  };
  // NCCL buffers a few MiB.
  on_host ? concurrently({[&] { cross(0); }, [&] { cross(1); }, [&] { cross(16'384); }}) : cross(16 << 20);
}

TEST_CASE("sends may cross over two communicators if they are asynchronous or in one Group",
          "[faults][order]") {
  const auto body = [](Comm& world) {
    const Comm other = world.split(0);
    const Comm& out = world.rank() == 0 ? world : other;
    const Comm& in = world.rank() == 0 ? other : world;
    const int peer = 1 - world.rank();
    for (const std::size_t count : sizes) {
      const auto sent = upload(world, counting(count, world.rank()));
      auto first = upload(world, std::vector(count, -1));
      auto second = upload(world, std::vector(count, -1));
      const tutti::Work sending = tutti::send(out.async(), sent, peer);
      tutti::recv(in, first, peer);
      sending.wait();
      {
        tutti::Group group{out};
        tutti::send(group, sent, peer);
        tutti::recv(group.with(in), second, peer);
      }
      CHECK((download(in, first) == counting(count, peer)));
      CHECK((download(in, second) == counting(count, peer)));
    }
  };
  on_world(2, body, with_long_timeout(enforcing));
}

TEST_CASE("a first collective must not cross a first call on another communicator", "[faults][order]") {
  const bool sends = GENERATE(true, false);
  const Gate started;
  const Gate refused;
  const auto body = [&](Comm& world) {
    const Comm pp = world.split(0, 0, {.name = "pp"});
    const Comm tp = world.split(0, 0, {.name = "tp"});
    auto message = upload(world, std::vector(4, 1));
    auto sums = upload(world, std::vector(4, 1));
    const auto on_pp = [&] {
      if (!sends) return tutti::all_reduce(pp.async(), message);
      return world.rank() == 0 ? tutti::send(pp.async(), message, 1) : tutti::recv(pp.async(), message, 0);
    };
    const auto crossed = [&] {
      const tutti::Work first = world.rank() == 0 ? on_pp() : tutti::all_reduce(tp.async(), sums);
      const tutti::Work second = world.rank() == 1 ? on_pp() : tutti::all_reduce(tp.async(), sums);
      first.synchronize();
      second.synchronize();
    };
    started.meet(2);
    if (on_host) {
      check_throws<tutti::TimeoutError>(crossed, {"first collective"});
    } else if (sends && is_non_blocking_nccl()) {
      crossed();
      CHECK(download(world, sums) == std::vector(4, 2));
    } else {
      check_throws<MismatchError>(crossed, {"\"pp\"", "\"tp\"", "first calls", "all_reduce sum of 4 int32"});
    }
    refused.meet(2);
  };
  on_world(2, body, on_host ? with_short_timeout(enforcing) : with_long_timeout(enforcing));
}

TEST_CASE("asynchronous calls on two communicators may cross once each has been made", "[faults][order]") {
  const auto body = [](Comm& world) {
    const Comm comms[] = {world.split(0), world.split(0)};
    Array<int> sums[] = {upload(world, std::vector(4, 1)), upload(world, std::vector(4, 10))};
    for (const int index : {0, 1}) tutti::all_reduce(comms[index], sums[index]);
    const int own = world.rank();
    const tutti::Work first = tutti::all_reduce(comms[own].async(), sums[own]);
    const tutti::Work second = tutti::all_reduce(comms[1 - own].async(), sums[1 - own]);
    first.synchronize();
    second.synchronize();
    CHECK(download(world, sums[0]) == std::vector(4, 4));
    CHECK(download(world, sums[1]) == std::vector(4, 40));
  };
  on_world(2, body, with_long_timeout(enforcing));
}

TEST_CASE("in a Group over two communicators, each one's collectives are compared", "[faults][order]") {
  const Gate started;
  const Gate refused;
  const auto body = [&](Comm& world) {
    const Comm other = world.split(0);
    auto values = upload(world, std::vector(4, 1));
    const auto at = [&](std::size_t index) { return values.subview(index, 1); };
    {
      tutti::Group group{world};
      tutti::all_reduce(group, at(0));
      tutti::all_reduce(group, at(1));
      tutti::all_reduce(group.with(other), at(2));
    }
    {
      // Calls on the other communicator do not count as more calls in the Group.
      tutti::Group group{world};
      if (world.rank() == 0) tutti::all_reduce(group.with(other), at(2));
      tutti::all_reduce(group, at(3));
      if (world.rank() == 1) tutti::all_reduce(group.with(other), at(2));
    }
    CHECK(download(world, values) == std::vector{2, 2, 4, 2});
    started.meet(2);
    const auto calls = [&] {
      tutti::Group group{world};
      tutti::all_reduce(group, at(0));
      tutti::all_reduce(group.with(other), at(1));
      if (world.rank() == 0) group.launch();
      tutti::all_reduce(group.with(other), at(2));
      group.launch();
      other.synchronize();
    };
    // On Host and Mpi a launch that throws fails its other communicators with a PeerError, which may come
    // first.
    check_throws<tutti::Error>(calls, {"ranks disagree", "followed by more calls in its Group"});
    refused.meet(2);
  };
  on_world(2, body, with_long_timeout(enforcing));
}
