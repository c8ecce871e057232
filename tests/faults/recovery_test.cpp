// Aborting, shrinking, threads, and what a long life leaves behind.
#include <optional>

#include <malloc.h>

#include "faults.hpp"

using namespace faults;
using namespace support;
using tutti::PeerError;
using tutti::TimeoutError;

TEST_CASE("peers see the reason for an abort, in sub-communicators too", "[faults]") {
  const Gate met;
  const Gate told;
  const auto body = [&](Comm& world) {
    const Comm outer = world.split(world.rank() % 2);
    met.meet(world.size());
    const std::string reason = "aborted" + at_line(__LINE__ + 1) + ": loss is 100% \"NaN\" {}";
    if (world.rank() == 2) world.abort("loss is 100% \"NaN\" {}");
    check_throws<PeerError>([&] { tutti::barrier(world.rank() == 0 ? outer : world); },
                            {"rank 2 of", reason});
    told.meet(world.size());
  };
  on_world(GENERATE_RANKS(3), body, with_long_timeout());
}

TEST_CASE("after a failure every call throws the first cause", "[faults]") {
  const Gate met;
  const auto body = [&](Comm& world) {
    auto buffer = upload(world, std::vector<int>(4));
    met.meet(2);
    if (world.rank() == 0) world.abort("the first cause");
    check_throws<PeerError>([&] { tutti::barrier(world); });
    world.abort("an afterthought");
    const std::function<void()> calls[] = {
        [&] { tutti::all_reduce(world, buffer); },
        [&] { tutti::all_reduce(world.async(), buffer).wait(); },
        [&] { tutti::send(world, buffer, 1 - world.rank()); },
        [&] { static_cast<void>(tutti::all_reduce_value(world, 1)); },
        [&] { static_cast<void>(world.split(0)); },
        [&] { static_cast<void>(tutti::allocate_symmetric<int>(world, 4)); },
        [&] { download(world, buffer); },
        [&] { world.synchronize(); },
        [&] { world.check(); },
        [&] {
          tutti::Group group{world};
          tutti::all_reduce(group, buffer);
        },
    };
    for (const auto& call : calls) check_throws<PeerError>(call, {"the first cause"});
  };
  on_world(2, body, with_long_timeout());
}

TEST_CASE("an abort from another thread ends a wait, and no destructor blocks", "[faults]") {
  const Gate met;
  const Gate destroyed;
  tutti::on_ranks(2, [&] {
    std::optional<Comm> world = start(with_long_timeout());
    {
      auto buffer = upload(*world, std::vector<int>(4));
      tutti::all_reduce(*world, buffer);  // NCCL's first call connects the ranks, which blocks the host
      world->synchronize();
      met.meet(2);
      if (world->rank() == 1) return destroyed.await(1);
      const tutti::Work unmatched = tutti::all_reduce(world->async(), buffer);
      const std::jthread supervisor{[&] {
        std::this_thread::sleep_for(100ms);
        world->abort("out of patience");
      }};
      check_throws<PeerError>([&] { world->synchronize(); }, {"out of patience"});
    }
    world.reset();
    destroyed.arrive();
  });
}

TEST_CASE("survivors shrink and go on, twice, though rank 0 dies each time", "[faults]") {
  SKIP_UNLESS(survives_losses, "Mpi cannot shrink");
  const Gate first;
  const Gate second;
  const auto body = [&](Comm& world) {
    first.meet(4);
    if (world.rank() == 0) std::raise(SIGKILL);
    check_throws<PeerError>([&] { tutti::barrier(world); });
    world = world.shrink();
    check_works(world, {1, 2, 3});
    second.meet(3);
    if (world.rank() == 0) std::raise(SIGKILL);
    check_throws<PeerError>([&] { tutti::barrier(world); });
    world = world.shrink();
    check_works(world, {2, 3});
    Comm reversed = world.split(0, -world.rank());
    check_works(reversed, {3, 2});
  };
  on_world(4, body, with_long_timeout(GENERATE(false, true)), {.casualties = {0, 1}});
}

TEST_CASE("a shrink drops a rank that aborted, and keeps ranks that only disagreed", "[faults]") {
  SKIP_UNLESS(survives_losses, "Mpi cannot shrink");
  const Gate met;
  const Gate done;
  const auto body = [&](Comm& world) {
    check_throws<tutti::MismatchError>([&] {
      static_cast<void>(tutti::all_reduce_value(world, 1, world.rank() == 0 ? tutti::sum : tutti::max));
    });
    Comm all = world.shrink();
    check_works(all, {0, 1, 2});
    met.meet(3);
    if (all.rank() == 1) {
      all.abort("disk full");
      check_throws<PeerError>([&] { static_cast<void>(all.shrink()); }, {"go on without it"});
    } else {
      check_throws<PeerError>([&] { tutti::barrier(all); }, {"disk full"});
      Comm rest = all.shrink();
      check_works(rest, {0, 2});
    }
    done.meet(3);
  };
  on_world(3, body, with_long_timeout());
}

TEST_CASE("a rank that fails just after a shrink does not divide the others", "[faults]") {
  SKIP_UNLESS(survives_losses, "Mpi cannot shrink");
  const auto body = [&](Comm& world) {
    while (world.size() > 2) {
      world = world.shrink();
      if (world.size() > 2 && world.rank() == world.size() - 1) return world.abort("not for long");
      if (world.size() > 2) check_throws<PeerError>([&] { tutti::barrier(world); });
    }
    check_works(world, {0, 1});
  };
  on_world(6, body, with_long_timeout());
}

TEST_CASE("survivors shrink after a timeout", "[faults]") {
  SKIP_UNLESS(survives_losses, "Mpi cannot shrink");
  const auto without = [](int absent, bool stopped) {
    const Gate met;
    const Gate shrunk;
    const auto body = [&](Comm& world) {
      met.meet(3);
      if (world.rank() == absent) {
        if (stopped) std::raise(SIGSTOP);
        shrunk.await(2);
        return check_throws<PeerError>([&] { static_cast<void>(world.shrink()); }, {"came too late"});
      }
      check_throws<TimeoutError>([&] { tutti::barrier(world); });
      world = world.shrink();
      check_works(world, {1 - absent, 2});
      shrunk.arrive();
    };
    on_world(3, body, with_short_timeout(false),
             {.casualties = stopped ? std::vector{absent} : std::vector<int>{}});
  };
  concurrently({[&] { without(0, true); }, [&] { without(1, true); }, [&] { without(0, false); },
                [&] { without(1, false); }});
}

TEST_CASE("different communicators work on different threads at once", "[faults]") {
  const auto body = [](Comm& world) {
    constexpr int lanes = 3;
    std::vector<Comm> comms;
    for (int lane = 0; lane < lanes; ++lane) comms.push_back(world.split(0));
    std::vector<Array<int>> buffers;
    for (int lane = 0; lane < lanes; ++lane)
      buffers.push_back(upload(world, std::vector<int>(5000, lane + 1)));
    const Stream streams[lanes];
    {
      std::vector<std::jthread> threads;
      for (std::size_t lane = 0; lane < lanes; ++lane) {
        threads.emplace_back([&, lane] {
          const auto target = comms[lane].on(streams[lane].get());
          for (int step = 0; step < 10; ++step) {
            tutti::all_reduce(target, buffers[lane]);
            tutti::all_reduce(target.async(), buffers[lane]).wait();
          }
          comms[lane].synchronize();
        });
      }
    }
    for (int lane = 1; auto& buffer : buffers)
      CHECK(download(world, buffer) == std::vector<int>(5000, lane++ << 20));
  };
  on_world(2, body, with_long_timeout());
}

TEST_CASE("a second thread in one communicator is refused, and harms nothing", "[faults]") {
  const Gate refused;
  const auto body = [&](Comm& world) {
    if (world.rank() == 1) {
      refused.await(1);
      CHECK(tutti::all_reduce_value(world, 1) == 2);
    } else {
      // Whichever comes first waits inside the call for rank 1, which waits until the other is refused.
      std::string refusal;
      std::atomic<int> sum{0};
      const auto call = [&] {
        try {
          sum += tutti::all_reduce_value(world, 1);
        } catch (const tutti::ArgumentError& error) {
          refusal = error.what();
          refused.arrive();
        }
      };
      std::thread other{call};
      call();
      other.join();
      check_mentions(refusal, {"another thread is in a call on this communicator"});
      CHECK(sum == 2);
    }
    check_works(world, {0, 1});
  };
  on_world(2, body, with_long_timeout());
}

TEST_CASE("many calls and many communicators leave memory and descriptors flat", "[faults]") {
  const bool in_full = (on_host && !on_mpi) || std::getenv("TUTTI_TEST_LONG") != nullptr;
  const auto body = [&](Comm& world) {
    auto sent = upload(world, std::vector<int>(4));
    auto received = upload(world, std::vector<int>(4));
    const auto live = [&](int calls, int communicators, bool waits_for_destroy) {
      for (int call = 0; call < calls; call += 500) {
        for (int plain = 0; plain < 497; ++plain) tutti::all_reduce(world, sent);
        tutti::all_reduce(world.async(), sent).wait();
        tutti::Group group{world};
        tutti::send(group, sent, 1 - world.rank());
        tutti::recv(group, received, 1 - world.rank());
        group.launch();
        world.synchronize();
      }
      for (int made = 0; made < communicators; ++made) {
        Comm child = world.split(0);
        tutti::all_reduce(child.async(), sent).synchronize();
        if (waits_for_destroy) destroy_and_wait(std::move(child));
      }
      tutti::barrier(world);
      std::this_thread::sleep_for(200ms);  // on Nccl, for the watchdogs to connect and to hang up
    };
    const auto heap_bytes = [] { return mallinfo2().uordblks + mallinfo2().hblkhd; };
    live(500, 10, true);
    const ResourceCounts before;
    const std::size_t heap_before = heap_bytes();
    in_full ? live(1'000'000, 1000, false) : live(3000, 100, false);
    CHECK(eventually([&] { return ResourceCounts{}.descriptors <= before.descriptors; }));
    // Nccl destroys in the background.
    const auto is_flat = [&] {
      return ResourceCounts{}.shared_mappings == before.shared_mappings &&
             heap_bytes() < heap_before + 30'000;
    };
    if (!on_host) eventually(is_flat);
    CHECK(ResourceCounts{}.shared_mappings == before.shared_mappings);
    CHECK(heap_bytes() < heap_before + 30'000);
    tutti::barrier(world);
  };
  on_world(2, body, with_long_timeout(), {.deadline = on_host ? 5min : 30min});
}
