// A failed call leaves garbage that calls on the device's other communicators read, so those fail too.
#include "checkpoint/fixtures.hpp"
#include "fixtures.hpp"

using namespace faults;
using namespace support;

namespace {

/// What rank 1 does in place of the all-reduce that rank 0 has launched.
enum class Fault { dies, is_late, aborts, disagrees };

using BlockingCall = std::function<void(const Comm&, Array<int>&)>;

const BlockingCall blocking_calls[] = {
    [](const Comm& comm, Array<int>& values) { static_cast<void>(download(comm, values)); },
    [](const Comm& comm, Array<int>& /*values*/) { comm.synchronize(); },
    [](const Comm& comm, Array<int>& /*values*/) { static_cast<void>(tutti::all_reduce_value(comm, 1)); },
    [](const Comm& comm, Array<int>& /*values*/) { tutti::barrier(comm); },
    [](const Comm& comm, Array<int>& values) { tutti::all_reduce(comm.async(), values).synchronize(); },
    [](const Comm& comm, Array<int>& values) {
      const tutti::Work work = tutti::all_reduce(comm.async(), values);
      eventually([&] { return work.done(); });
    },
};

void check_throws_for(Fault fault, const std::function<void()>& action) {
  if (fault == Fault::is_late)
    return check_throws<tutti::TimeoutError>(action, {"\"tp\"", within_short_timeout()});
  if (fault == Fault::disagrees)
    return check_throws<tutti::MismatchError>(action, {"\"tp\"", "all_reduce max"});
  check_throws<tutti::PeerError>(action, {"rank 1"});
}

/// Rank 0 reduces over "tp" with rank 1, and then over "dp" with rank 2.
void reduce_twice(Network network, Fault fault, const BlockingCall& wait) {
  CAPTURE(fault);
  const Gate connected;
  const Gate launched;
  const Gate finished;
  const auto body = [&](Comm& world) {
    const auto tp =
        world.new_group({0, 1}, {.timeout = fault == Fault::is_late ? short_timeout() : 1h, .name = "tp"});
    const auto dp = world.new_group({0, 2}, {.name = "dp"});
    auto values = upload(world, Ints(8, 1));
    tutti::barrier(world);
    if (tp) connect(*tp);
    if (dp) connect(*dp);
    connected.meet(3);
    if (world.rank() == 0) {
      check_throws_for(fault, [&] {
        tutti::all_reduce(*tp, values);
        tutti::all_reduce(*dp, values);
        launched.arrive();
        wait(*dp, values);
      });
      for (const BlockingCall& later : blocking_calls) check_throws_for(fault, [&] { later(*dp, values); });
    } else if (world.rank() == 1) {
      if (fault != Fault::is_late) launched.await(1);
      if (fault == Fault::dies) std::raise(SIGKILL);
      if (fault == Fault::aborts) tp->abort("enough");
      if (fault == Fault::disagrees) {
        check_throws_for(fault, [&] {
          tutti::all_reduce(*tp, values, tutti::max);
          tp->synchronize();
        });
      }
    } else {
      check_throws<tutti::Error>([&] {
        tutti::all_reduce(*dp, values);
        wait(*dp, values);
        // Mismatched kernels end by themselves, so this one's may end before rank 0 knows.
        if (fault == Fault::disagrees) tutti::barrier(*dp);
      });
    }
    finished.meet(fault == Fault::dies ? 2 : 3);
    if (!dp) return;
    Comm again = dp->shrink();
    check_works(again, {0, 2});
  };
  on_network(network, 3, body, {.casualties = fault == Fault::dies ? std::vector{1} : std::vector<int>{}});
}

}  // namespace

TEST_CASE("a copy does not return what an aborted call on another communicator left", "[faults]") {
  const Network network = GENERATE(Network::shared_memory, Network::sockets);
  reduce_twice(network, GENERATE(Fault::dies, Fault::is_late, Fault::aborts), blocking_calls[0]);
}

TEST_CASE("no blocking call succeeds after a mismatch on another communicator of the device", "[faults]") {
  const Network network = GENERATE(Network::shared_memory, Network::sockets);
  for (const BlockingCall& wait : blocking_calls) {
    CAPTURE(&wait - blocking_calls);
    reduce_twice(network, Fault::disagrees, wait);
  }
}

TEST_CASE("a copy does not return what an aborted call left two communicators away", "[faults]") {
  const Fault fault = GENERATE(Fault::dies, Fault::aborts);
  const Gate connected;
  const Gate launched;
  const Gate refused;
  const auto body = [&](Comm& world) {
    std::optional<Comm> tp = world.new_group({0, 1}, {.name = "tp"});
    const auto dp = world.new_group({0, 2}, {.name = "dp"});
    const auto pp = world.new_group({2, 3}, {.name = "pp"});
    auto values = upload(world, Ints(8, 1));
    tutti::barrier(world);
    for (const std::optional<Comm>* comm : {&std::as_const(tp), &dp, &pp}) {
      if (*comm) connect(**comm);
    }
    connected.meet(4);
    if (world.rank() == 1) {
      launched.await(3);
      if (fault == Fault::dies) std::raise(SIGKILL);
      tp->abort("enough");
    } else {
      if (tp) tutti::all_reduce(*tp, values);
      if (dp) tutti::all_reduce(*dp, values);
      if (pp) pp->rank() == 0 ? tutti::send(*pp, values, 1) : tutti::recv(*pp, values, 0);
      launched.arrive();
    }
    if (world.rank() == 0) {  // Its destructor aborts too.
      check_fails_soon<tutti::PeerError>(*tp);
      tp.reset();
    }
    if (world.rank() == 3)
      check_throws<tutti::PeerError>([&] { static_cast<void>(download(*pp, values)); }, {"rank 1"});
    refused.meet(fault == Fault::dies ? 3 : 4);
  };
  on_network(GENERATE(Network::shared_memory, Network::sockets), 4, body,
             {.casualties = fault == Fault::dies ? std::vector{1} : std::vector<int>{}});
}

TEST_CASE("a copy does not return what a collective took from a peer's send", "[faults]") {
  const bool exchanges = GENERATE(false, true);
  const Gate connected;
  const Gate launched;
  const Gate refused;
  on_network(GENERATE(Network::shared_memory, Network::sockets), 2, [&](Comm& world) {
    const Comm tp = world.split(0, 0, {.name = "tp"});
    auto own = upload(world, Ints(2, 1));
    auto all = upload(world, Ints(2));
    connect(tp);
    connected.meet(2);
    if (world.rank() == 0) {
      launched.await(1);
      const auto call_and_copy = [&] {
        exchanges ? tutti::all_to_all_v(tp, own, all, Ints{1, 1}, Ints{1, 1})
                  : tutti::gather(tp, own.subview(0, 1), all, 0);
        static_cast<void>(download(world, all));
      };
      check_throws<tutti::MismatchError>(call_and_copy, {"\"tp\"", "send of 1 int32"});
    } else {
      tutti::Group group{tp};
      tutti::send(group, own.subview(0, 1), 0);
      if (exchanges) tutti::recv(group, all.subview(0, 1), 0);
      group.launch();
      launched.arrive();
    }
    refused.meet(2);
  });
}

TEST_CASE("a copy does not return what a peer's aborted kernel passed on", "[faults]") {
  const Gate connected;
  const Gate launched;
  const Gate aborted;
  on_network(GENERATE(Network::shared_memory, Network::sockets), 3, [&](Comm& world) {
    auto values = upload(world, Ints(8, 1));
    connect(world);
    connected.meet(3);
    // All three make the same call, but rank 2's kernel does not start.
    if (world.rank() == 2) hold_until(aborted, cudaStreamLegacy);
    tutti::all_reduce(world, values);
    launched.meet(3);
    if (world.rank() == 0) {
      std::this_thread::sleep_for(200ms);
      world.abort("enough");
    }
    check_throws<tutti::PeerError>([&] { static_cast<void>(download(world, values)); }, {"enough"});
    if (world.rank() == 1) aborted.arrive();
  });
}

TEST_CASE("a save does not commit after a mismatch or an abort on another communicator", "[faults]") {
  const Network network = GENERATE(Network::shared_memory, Network::sockets);
  const Fault fault = GENERATE(Fault::disagrees, Fault::aborts);
  const Folder folder;
  // Each format meets each fault, on one network or the other.
  const bool one_file = (network == Network::sockets) == (fault == Fault::aborts);
  const fs::path path = folder / (one_file ? "model.safetensors" : "checkpoint");
  const Gate saved;
  const Gate launched;
  const Gate refused;
  on_network(network, 3, [&](Comm& world) {
    const tutti::ParallelContext ctx{world, tutti::Mesh{.tp = 3}};
    const auto others = world.new_group({1, 2});  // Rank 0, which commits, is not among them.
    auto shard = upload(world, std::vector<float>(4, 1));
    tutti::Parameters parameters{ctx};
    parameters.add("weight", shard);
    parameters.mark_sharded("weight", ctx.tp(), {}, {12});
    const auto save = [&] {
      one_file ? tutti::save_safetensors(parameters, path) : tutti::save_checkpoint(parameters, path);
    };
    save();
    if (others) connect(*others);
    tutti::copy(world, std::vector<float>(4, 2), shard);
    saved.meet(3);
    check_throws<tutti::Error>([&] {
      if (world.rank() == 1) {
        tutti::all_reduce(*others, shard);
        launched.arrive();
      } else if (world.rank() == 2) {
        launched.await(1);
        fault == Fault::aborts ? others->abort("enough") : tutti::all_reduce(*others, shard, tutti::max);
      }
      save();
    });
    refused.meet(3);
  });
  CHECK(whole_of(tutti::Checkpoint{path}, "weight") == std::vector<float>(12, 1));
}

TEST_CASE("a failure with no unfinished call leaves the device's other communicators alone", "[faults]") {
  const Gate idle;
  on_network(Network::shared_memory, 2, [&](Comm& world) {
    const Comm child = world.split(0);
    tutti::barrier(child);
    tutti::barrier(world);
    idle.meet(2);
    if (world.rank() == 0) child.abort("enough");
    check_fails_soon<tutti::PeerError>(child, {"enough"});
    check_works(world, {0, 1});
  });
}

TEST_CASE("once a call has thrown, its kernel has ended", "[faults]") {
  const Gate connected;
  const Gate launched;
  const Gate checked;
  on_network(Network::shared_memory, 2, [&](Comm& world) {
    auto values = upload(world, Ints(8, 1));
    connect(world);
    connected.meet(2);
    if (world.rank() == 1) {
      launched.await(1);
      world.abort("no data");
      return checked.await(1);
    }
    tutti::all_reduce(world, values);
    launched.arrive();
    check_throws<tutti::PeerError>([&] { static_cast<void>(download(world, values)); }, {"no data"});
    CHECK(cudaStreamQuery(cudaStreamLegacy) == cudaSuccess);
    checked.arrive();
  });
}
