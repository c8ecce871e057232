// Failures that only Nccl has, which the double brings about.
#include <cstdlib>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include <sys/resource.h>

#include "backend/nccl/fixtures.hpp"
#include "support/double/control.hpp"

using namespace faults;
using namespace support;
using tutti::BackendError;
using tutti::PeerError;
using tutti::TimeoutError;

TEST_CASE("an asynchronous error of NCCL's is a BackendError there, and a PeerError elsewhere", "[faults]") {
  const Gate met;
  const auto body = [&](Comm& world) {
    met.meet(2);
    if (world.rank() == 0) {
      check_throws<PeerError>([&] { tutti::barrier(world); }, {"rank 1 of", "cannot go on", "network error"});
    } else {
      doubled::inject_async_error();
      REQUIRE(eventually([&] { return world.native_handle() == nullptr; }));
      check_throws<BackendError>([&] { world.check(); }, {"while it ran earlier calls", "network error"});
    }
    Comm again = world.shrink();
    check_works(again, {0, 1});
  };
  on_world(2, body, with_long_timeout());
}

TEST_CASE("a call that NCCL refuses fails the communicator on all ranks", "[faults]") {
  const std::function<void(Comm&, Array<float>&)> calls[] = {
      [](Comm& comm, Array<float>& buffer) { tutti::all_reduce(comm, buffer); },
      [](Comm& comm, Array<float>& buffer) { tutti::all_reduce(comm.async(), buffer).wait(); },
      [](Comm& comm, Array<float>& buffer) {
        tutti::Group group{comm};
        tutti::barrier(group);
        tutti::all_reduce(group, buffer);
      },
      [](Comm& comm, Array<float>& /*buffer*/) { static_cast<void>(comm.split(0)); },
      [](Comm& comm, Array<float>& /*buffer*/) {
        static_cast<void>(tutti::allocate_symmetric<float>(comm, 8));
      },
  };
  const auto [which, skip] = GENERATE(table<int, int>({{0, 0}, {1, 0}, {2, 1}, {3, 1}, {4, 0}}));
  const Gate met;
  const Gate told;
  const auto body = [&, which = which, skip = skip](Comm& world) {
    auto buffer = upload(world, std::vector<float>(8));
    const auto call = [&] {
      calls[which](world, buffer);
      tutti::barrier(world);
    };
    met.meet(2);
    if (world.rank() == 0) {
      check_throws<PeerError>(call, {"rank 1 of", "unhandled system error"});
    } else {
      doubled::fail_next_nccl_call(ncclSystemError, skip);
      check_throws<BackendError>(call, {"unhandled system error", "a test asked for this failure"});
    }
    told.meet(2);
  };
  CAPTURE(which);
  on_world(2, body, with_long_timeout());
}

TEST_CASE("a wait in cudaStreamSynchronize comes back, and the next call says why", "[faults]") {
  enum class Peer { killed, late, disagrees };
  const auto wait_for = [](Peer peer) {
    const Gate met;
    const Gate told;
    const auto body = [&](Comm& world) {
      const Stream stream;
      auto buffer = upload(world, std::vector<float>(8));
      connect(world);
      met.meet(2);
      if (world.rank() == 0) {
        tutti::all_reduce(world.on(stream.get()), buffer);
        told.arrive();
        stream.synchronize();
        const auto check = [&] { world.check(); };
        if (peer == Peer::killed) check_throws<PeerError>(check, {"rank 1 of"});
        if (peer == Peer::late)
          check_throws<TimeoutError>(check, {"rank 1 of", within_short_timeout(), "all_reduce sum of 8"});
        if (peer == Peer::disagrees) check_throws<tutti::MismatchError>(check);
        return told.arrive();
      }
      told.await(1);
      if (peer == Peer::killed) std::raise(SIGKILL);
      if (peer == Peer::disagrees) {
        check_throws<tutti::MismatchError>([&] {
          tutti::broadcast(world, buffer, 0);
          world.synchronize();
        });
      }
      told.await(2);
    };
    on_world(2, body, peer == Peer::late ? with_short_timeout() : with_long_timeout(),
             {.casualties = peer == Peer::killed ? std::vector{1} : std::vector<int>{}});
  };
  concurrently(
      {[&] { wait_for(Peer::killed); }, [&] { wait_for(Peer::late); }, [&] { wait_for(Peer::disagrees); }});
}

TEST_CASE("the check refuses memory on the host or on another device", "[faults]") {
  const auto body = [](Comm& world) {
    std::vector<float> on_host(8);
    auto own = upload(world, on_host);
    void* other = nullptr;
    REQUIRE(cudaSetDevice(5) == cudaSuccess);
    REQUIRE(cudaMalloc(&other, 8 * sizeof(float)) == cudaSuccess);
    REQUIRE(cudaSetDevice(world.device()) == cudaSuccess);
    check_throws<tutti::ArgumentError>([&] { tutti::all_reduce(world, std::span{on_host}, own); },
                                       {"the input is in host memory"});
    check_throws<tutti::ArgumentError>(
        [&] { tutti::all_reduce(world, own, std::span{static_cast<float*>(other), 8}); },
        {"the output is on device 5, but this rank uses device " + std::to_string(world.device())});
    check_works(world, {0, 1});
  };
  on_world(2, body, with_long_timeout(true));
}

TEST_CASE("TUTTI_CHECK on one rank turns the check on for all", "[faults]") {
  const Gate launched;
  tutti::on_ranks(2, [&] {
    if (tutti::detail::JobConfig{{}}.rank == 1) setenv("TUTTI_CHECK", "1", 1);
    const Comm world = start(with_long_timeout());
    auto buffer = upload(world, std::vector<float>(8));
    connect(world);
    if (world.rank() == 1) {
      tutti::all_reduce(world, buffer, tutti::max);
      launched.arrive();
      return check_fails_soon<tutti::MismatchError>(world);
    }
    launched.await(1);
    const std::size_t calls = doubled::counters().nccl_calls;
    check_throws<tutti::MismatchError>([&] { tutti::all_reduce(world, buffer); });
    CHECK(doubled::counters().nccl_calls == calls);
  });
}

TEST_CASE("a communicator that is borrowed unchecked still times out", "[faults]") {
  ncclUniqueId id{};
  REQUIRE(ncclGetUniqueId(&id) == ncclSuccess);
  const Gate told;
  tutti::on_ranks(2, [&] {
    const int rank = tutti::detail::JobConfig{{}}.rank;
    ncclComm_t raw = nullptr;
    setenv("NCCL_RUNTIME_CONNECT", "0", 1);  // Only its owner could end a call that blocks to connect.
    REQUIRE(cudaSetDevice(rank) == cudaSuccess);
    REQUIRE(ncclCommInitRank(&raw, 2, id, rank) == ncclSuccess);
    if (rank == 1) return told.await(1);
    {
      const Comm comm = tutti::borrow_unchecked(raw, {.timeout = 200ms});
      check_throws<TimeoutError>([&] { tutti::barrier(comm); }, {"communicator \"borrowed\"", "barrier"});
      check_throws<tutti::ArgumentError>([&] { static_cast<void>(comm.shrink()); }, {"borrow"});
    }
    // The destructor has come back, and left the handle and its stuck kernel to their owner.
    CHECK(doubled::live().communicators == 1);
    CHECK(ncclCommAbort(raw) == ncclSuccess);
    CHECK(eventually([] { return doubled::live() == doubled::Live{}; }));
    told.arrive();
  });
}

TEST_CASE("a graph replay that waits for a dead rank comes back", "[faults]") {
  const Gate met;
  const auto body = [&](Comm& world) {
    const Stream stream;
    auto buffer = upload(world, std::vector<float>(8));
    const CapturedGraph graph{stream.get(), [&] { tutti::all_reduce(world.on(stream.get()), buffer); }};
    met.arrive();
    if (world.rank() == 1) {
      met.await(3);
      std::raise(SIGKILL);
    }
    graph.launch(stream.get());
    met.arrive();
    stream.synchronize();
    check_throws<PeerError>([&] { world.check(); }, {"rank 1 of"});
  };
  on_world(2, body, with_long_timeout(), {.casualties = {1}});
}

TEST_CASE("a failed communicator gives back all that it took", "[faults]") {
  const Gate met;
  tutti::on_ranks(2, [&] {
    {
      Comm world = start(with_long_timeout());
      const Comm child = world.split(0);
      auto buffer = tutti::allocate_symmetric<float>(world, 8);
      met.meet(2);
      if (world.rank() == 0) world.abort("enough");
      check_throws<PeerError>([&] { tutti::all_reduce(world.async(), buffer).synchronize(); });
    }
    CHECK(eventually([] { return doubled::live() == doubled::Live{}; }));
  });
}

TEST_CASE("everything may be destroyed after CUDA has unloaded", "[faults]") {
  const auto program = [] {
    static Comm world = start(with_long_timeout());
    static const auto scratch = tutti::MemoryBuffer<Backend>::instance().get<float>("after main", {64});
    static auto symmetric = tutti::allocate_symmetric<float>(world, 8);
    static tutti::Work work = tutti::broadcast(world.async(), symmetric, 0);
    world.synchronize();
    if (world.rank() == 1) std::this_thread::sleep_for(300ms);
    world.check();
    std::atexit(doubled::unload_runtime);
    std::exit(0);
  };
  CHECK(tutti::spawn(2, program) == 0);
}

TEST_CASE("a communicator's name stays text in an NVTX range", "[faults]") {
  const tutti::detail::nccl::NvtxRangeNames names{"%s\"\n"};
  CHECK(std::string{names.of(tutti::detail::Kind::recv)} == R"(tutti::recv "%s\"\u000a")");
  CHECK(std::string{names.of(tutti::detail::Kind::recv, 2)} == R"(tutti::Group "%s\"\u000a")");
}

TEST_CASE("a second thread is refused while the first is inside NCCL", "[faults]") {
  const Gate refused;
  const auto body = [&](Comm& world) {
    auto values = upload(world, std::vector<int>{1});
    std::string refusal;
    const auto call = [&] {
      try {
        tutti::all_reduce(world, values);
      } catch (const tutti::ArgumentError& error) {
        refusal = error.what();
        refused.arrive();
      }
    };
    if (world.rank() == 1) {
      refused.await(1);  // until then, rank 0's first collective waits in NCCL to connect
      call();
    } else {
      std::thread other{call};
      call();
      other.join();
      check_mentions(refusal, {"another thread is in a call on this communicator"});
    }
    CHECK(download(world, values) == std::vector<int>{2});
  };
  on_world(2, body, with_long_timeout());
}

TEST_CASE("a rank with no free descriptor learns of its successor's death, and tells all", "[faults]") {
  SKIP_UNLESS(!is_sanitized, "UBSan needs free descriptors to check a virtual call");
  const Gate gate;
  const auto body = [&](Comm& world) {
    tutti::barrier(world);
    gate.meet(4);
    std::vector<tutti::detail::Descriptor> taken;
    if (world.rank() == 2) {
      std::this_thread::sleep_for(300ms);  // until its watchdog has connected to rank 3
      const rlimit few{256, 256};
      REQUIRE(::setrlimit(RLIMIT_NOFILE, &few) == 0);
      while (taken.emplace_back(::dup(STDERR_FILENO))) {
      }
    }
    gate.meet(8);
    if (world.rank() == 3) std::raise(SIGKILL);
    const auto watch = [&] {
      for (;; std::this_thread::sleep_for(10ms)) world.check();
    };
    check_throws<PeerError>(watch, {"rank 3 of", "died"});
    gate.meet(11);
  };
  on_world(4, body, with_long_timeout(), {.casualties = {3}});
}
