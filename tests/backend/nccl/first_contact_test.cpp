// NCCL connects two ranks at their first send or receive, in a handshake that both launches must mirror.
// These programs are right on connected ranks, so they must be right as first contact too.
#include "fixtures.hpp"

using namespace faults;
using namespace support;

namespace {

/// Runs `body` with messages that NCCL buffers and with those that it does not, each time on new ranks.
void as_first_contact(int ranks, const std::function<void(Comm&, std::size_t count)>& body,
                      tutti::Site site = tutti::Site::current()) {
  on_network(Network::shared_memory, ranks, [&](Comm& world) { body(world, 4); }, {}, site);
  on_network(Network::sockets, ranks, [&](Comm& world) { body(world, std::size_t{1} << 21); }, {}, site);
}

}  // namespace

TEST_CASE("a grouped send and recv meets two separate calls", "[first-contact]") {
  const bool receives_first = GENERATE(true, false);
  as_first_contact(GENERATE(2, 3), [&](Comm& world, std::size_t count) {
    const auto own = upload(world, Ints(count, world.rank()));
    auto other = unwritten(world, count);
    if (world.rank() == 0) {
      tutti::Group group{world};
      tutti::send(group, own, 1);
      tutti::recv(group, other, 1);
    } else if (world.rank() == 1) {
      if (receives_first) tutti::recv(world, other, 0);
      tutti::send(world, own, 0);
      if (!receives_first) tutti::recv(world, other, 0);
    }
    if (world.rank() < 2) check_holds(world, other, Ints(count, 1 - world.rank()));
  });
}

TEST_CASE("a ring in which only rank 0 groups its send and recv", "[first-contact]") {
  as_first_contact(GENERATE(3, 4), [](Comm& world, std::size_t count) {
    const int next = (world.rank() + 1) % world.size();
    const int previous = (world.rank() + world.size() - 1) % world.size();
    const auto own = upload(world, Ints(count, world.rank()));
    auto other = unwritten(world, count);
    if (world.rank() == 0) {
      tutti::Group group{world};
      tutti::send(group, own, next);
      tutti::recv(group, other, previous);
    } else {
      tutti::recv(world, other, previous);
      tutti::send(world, own, next);
    }
    check_holds(world, other, Ints(count, previous));
  });
}

TEST_CASE("a group of a collective and a send meets two separate calls", "[first-contact]") {
  as_first_contact(GENERATE(2, 3), [](Comm& world, std::size_t count) {
    auto sums = upload(world, Ints(count, 1));
    auto message = upload(world, Ints(count, world.rank()));
    if (world.rank() == 0) {
      tutti::Group group{world};
      tutti::all_reduce(group, sums);
      tutti::send(group, message, 1);
    } else {
      tutti::all_reduce(world, sums);
      if (world.rank() == 1) tutti::recv(world, message, 0);
    }
    check_holds(world, sums, Ints(count, world.size()));
    check_holds(world, message, Ints(count, world.rank() == 2 ? 2 : 0));
  });
}

TEST_CASE("a group of an all_to_all_v and a send meets two separate calls", "[first-contact]") {
  const bool send_is_first = GENERATE(true, false);
  as_first_contact(2, [&](Comm& world, std::size_t count) {
    const auto parts = upload(world, Ints(2, world.rank()));
    auto exchanged = unwritten(world, 2);
    auto message = upload(world, Ints(count, world.rank()));
    tutti::Group group{world};
    for (const bool transfers : {send_is_first, !send_is_first}) {
      if (!transfers) tutti::all_to_all_v(group, parts, exchanged, Ints{1, 1}, Ints{1, 1});
      if (transfers) world.rank() == 1 ? tutti::send(group, message, 0) : tutti::recv(group, message, 1);
      if (world.rank() == 0) group.launch();
    }
    group.launch();
    check_holds(world, exchanged, {0, 1});
    check_holds(world, message, Ints(count, 1));
  });
}

TEST_CASE("first calls on two communicators in opposite orders are refused", "[first-contact][faults]") {
  const bool sends = GENERATE(true, false);
  const Gate started;
  const Gate refused;
  on_network(sends ? Network::shared_memory : Network::sockets, 2, [&](Comm& world) {
    const Comm pp = world.split(0, 0, {.name = "pp"});
    const Comm tp = world.split(0, 0, {.name = "tp"});
    auto message = upload(world, Ints(4, 1));
    auto sums = upload(world, Ints(4, 1));
    const auto crossed = [&] {
      if (world.rank() == 1) tutti::all_reduce(tp, sums);
      if (!sends) tutti::all_reduce(pp, message);
      if (sends) world.rank() == 0 ? tutti::send(pp, message, 1) : tutti::recv(pp, message, 0);
      if (world.rank() == 0) tutti::all_reduce(tp, sums);
    };
    started.meet(2);  // a rank that still waits in tutti would connect the send, which ends the deadlock
    if (sends && is_non_blocking_nccl()) {
      crossed();
      return check_holds(world, sums, Ints(4, 2));
    }
    check_throws<tutti::MismatchError>(
        crossed, {"\"pp\"", "\"tp\"", "first calls", "in one order", "all_reduce sum of 4 int32"});
    refused.meet(2);
  });
}

TEST_CASE("a rank that is blocked in a first call with a late rank is not taken for a deadlock",
          "[first-contact]") {
  on_network(Network::shared_memory, 3, [](Comm& world) {
    const auto first = world.new_group({1, 2});
    auto values = upload(world, Ints(4, 1));
    const Comm second = world.split(0);
    if (world.rank() == 2) std::this_thread::sleep_for(2500ms);
    if (first) tutti::all_reduce(*first, values);
    tutti::all_reduce(second, values);
    check_holds(world, values, Ints(4, 5));
  });
}

TEST_CASE("asynchronous sends cross on two communicators", "[first-contact]") {
  as_first_contact(2, [](Comm& world, std::size_t count) {
    const Comm from[] = {world.split(0), world.split(0)};
    const int peer = 1 - world.rank();
    const auto own = upload(world, Ints(count, world.rank()));
    auto other = unwritten(world, count);
    const tutti::Work sent = tutti::send(from[world.rank()].async(), own, peer);
    tutti::recv(from[peer], other, peer);
    sent.wait();
    check_holds(world, other, Ints(count, peer));
  });
}

TEST_CASE("a gather, a scatter and an all-to-all follow sends that connected some of their pairs",
          "[first-contact]") {
  as_first_contact(3, [](Comm& world, std::size_t count) {
    auto own = upload(world, Ints(count, world.rank()));
    auto all = unwritten(world, 3 * count);
    auto exchanged = unwritten(world, 3 * count);
    if (world.rank() == 0) tutti::send(world, own, 1);
    if (world.rank() == 1) tutti::recv(world, own, 0);
    tutti::gather(world, own, all, 0);
    tutti::scatter(world, all, own, 0);
    check_holds(world, own, Ints(count, world.rank() == 2 ? 2 : 0));
    tutti::copy(world, Ints(3 * count, world.rank()), all);
    tutti::all_to_all(world, all, exchanged);
    Ints ranks;
    for (int rank = 0; rank < 3; ++rank) ranks.insert(ranks.end(), count, rank);
    check_holds(world, exchanged, ranks);
  });
}

TEST_CASE("a grouped send and recv meets two separate calls in a capture", "[first-contact]") {
  as_first_contact(2, [](Comm& world, std::size_t count) {
    const Stream stream;
    const auto own = upload(world, Ints(count, world.rank()));
    auto other = unwritten(world, count);
    const CapturedGraph graph{stream.get(), [&] {
                                tutti::Group group{world.on(stream.get())};
                                world.rank() == 0 ? tutti::send(group, own, 1) : tutti::recv(group, other, 0);
                                if (world.rank() == 1) group.launch();
                                world.rank() == 0 ? tutti::recv(group, other, 1) : tutti::send(group, own, 0);
                              }};
    graph.launch(stream.get());
    world.synchronize();
    check_holds(world, other, Ints(count, 1 - world.rank()));
  });
}

TEST_CASE("a first call that its peer never makes times out, and names that peer",
          "[first-contact][faults]") {
  const bool collective = GENERATE(true, false);
  const Gate told;
  const auto body = [&](Comm& world) {
    auto values = upload(world, Ints(4, 1));
    if (world.rank() == 1) return told.await(1);
    const auto call = [&] {
      collective ? tutti::all_reduce(world, values) : tutti::send(world, values, 1);
      world.synchronize();
    };
    check_throws<tutti::TimeoutError>(call, {"rank 1 of", within_short_timeout()});
    told.arrive();
  };
  on_world(2, body, with_short_timeout());
}
