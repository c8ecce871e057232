// Calls that NCCL accepts and answers with wrong data or a hang are a MismatchError, with nothing set.
#include "fixtures.hpp"

using namespace faults;
using namespace support;
using tutti::MismatchError;

namespace {

/// One rank's side of a disagreement, in which the last rank is the odd one.
struct Side {
  const Comm& comm;
  bool odd = comm.rank() == comm.size() - 1;
  Array<int> a = upload(comm, Ints(8, 1));
  Array<int> b = upload(comm, Ints(8, 1));
  Array<int> large = upload(comm, Ints(std::size_t{1} << 19, 1));
};

void check_refused(Side& side, const std::function<void(Side&)>& calls,
                   std::initializer_list<std::string_view> parts, tutti::Site site = tutti::Site::current()) {
  const auto until_the_result = [&] {
    calls(side);
    static_cast<void>(download(side.comm, side.a));
  };
  check_throws<MismatchError>(until_the_result, parts, site);
}

/// Every rank's first copy after `calls` must throw: as first contact and later, with shared memory and
/// without.
void refuses(int ranks, std::initializer_list<std::string_view> parts,
             const std::function<void(Side&)>& calls, tutti::Site site = tutti::Site::current()) {
  using enum Network;
  for (const auto& [network, first_contact] :
       {std::pair{shared_memory, false}, {sockets, false}, {shared_memory, true}}) {
    CAPTURE(first_contact);
    const Gate ready;
    const Gate refused;
    const auto body = [&, first_contact = first_contact](Comm& world) {
      Side side{world};
      if (!first_contact) connect(world);
      ready.meet(ranks);
      check_refused(side, calls, parts, site);
      refused.meet(ranks);
    };
    on_network(network, ranks, body, {}, site);
  }
}

}  // namespace

TEST_CASE("sum against max is refused with each rank's call, file and line", "[faults]") {
  const std::string sums = ": all_reduce sum of 8 int32" + at_line(__LINE__ + 6);
  const std::string maximum = ": all_reduce max of 8 int32" + at_line(__LINE__ + 3);
  refuses(3, {"rank 0" + sums, "rank 1" + sums, "rank 2" + maximum}, [](Side& side) {
    if (side.odd) {
      tutti::all_reduce(side.comm, side.a, tutti::max);
    } else {
      tutti::all_reduce(side.comm, side.a, tutti::sum);
    }
  });
}

TEST_CASE("collectives of another dtype, count, root or order are refused before a copy returns",
          "[faults]") {
  refuses(2, {"8 int32", "8 float32"}, [](Side& side) {
    const std::span floats{reinterpret_cast<float*>(side.a.data()), side.a.size()};
    side.odd ? tutti::all_reduce(side.comm, floats) : tutti::all_reduce(side.comm, side.a);
  });
  refuses(2, {"of 8 int32", "of 524288 int32"},
          [](Side& side) { tutti::all_reduce(side.comm, side.odd ? side.large : side.a); });
  refuses(2, {"with root 0", "with root 1"},
          [](Side& side) { tutti::broadcast(side.comm, side.a, side.comm.rank()); });
  refuses(2, {"with root 0", "with root 1"},
          [](Side& side) { tutti::gather(side.comm, side.b.subview(0, 4), side.a, 1 - side.comm.rank()); });
  refuses(2, {"all_reduce sum", "broadcast of"}, [](Side& side) {
    if (side.odd) tutti::broadcast(side.comm, side.b, 0);
    tutti::all_reduce(side.comm, side.a);
    if (!side.odd) tutti::broadcast(side.comm, side.b, 0);
  });
}

TEST_CASE("the same collectives in different groups are refused", "[faults]") {
  refuses(3, {"followed by more calls in its Group", "disagreements_test.cpp:"}, [](Side& side) {
    tutti::Group group{side.comm};
    tutti::all_reduce(group, side.a);
    if (side.odd) group.launch();
    tutti::all_reduce(group, side.b);
  });
  refuses(2, {"followed by more calls in its Group"}, [](Side& side) {
    tutti::Group group{side.comm};
    for (std::size_t at = 0; at < 3; ++at) {
      tutti::all_reduce(group, side.a.subview(at, 1));
      if (at == rank_of(side.comm)) group.launch();
    }
  });
}

TEST_CASE("a recv before a collective that its send is grouped with is refused at any size", "[faults]") {
  const bool large = GENERATE(false, true);
  refuses(2, {"send of", "recv of", "disagreements_test.cpp:"}, [&](Side& side) {
    Array<int>& message = large ? side.large : side.b;
    if (side.odd) {
      tutti::recv(side.comm, message, 0);
      tutti::all_reduce(side.comm, side.a);
    } else {
      tutti::Group group{side.comm};
      tutti::send(group, message, 1);
      tutti::all_reduce(group, side.a);
    }
  });
}

TEST_CASE("small sends that only NCCL's buffers would let pass are refused", "[faults]") {
  refuses(2, {"wait for each other", "in one Group"}, [](Side& side) {
    tutti::send(side.comm, side.b, 1 - side.comm.rank());
    tutti::recv(side.comm, side.a, 1 - side.comm.rank());
  });
  refuses(2, {"send of 8 int32", "recv of 7 int32"}, [](Side& side) {
    side.odd ? tutti::recv(side.comm, side.a.subview(0, 7), 0) : tutti::send(side.comm, side.a, 1);
  });
}

TEST_CASE("an all_to_all_v whose counts do not match is refused", "[faults]") {
  // Rank 0 sends rank 2 two elements where it expects one. Every rank's totals are right.
  refuses(3, {"all_to_all_v", "disagreements_test.cpp:"}, [](Side& side) {
    const int rank = side.comm.rank();
    const Ints sent[] = {{1, 1, 2}, {1, 2, 1}, {2, 1, 1}};
    const Ints received[] = {{1, 1, 2}, {1, 2, 1}, {1, 2, 1}};
    tutti::all_to_all_v(side.comm, side.b.subview(0, 4), side.a.subview(0, 4), sent[rank], received[rank]);
  });
}

TEST_CASE("a borrowed communicator's calls are compared too", "[faults]") {
  const Gate ready;
  const Gate refused;
  on_network(GENERATE(Network::shared_memory, Network::sockets), 2, [&](Comm& world) {
    const Comm borrowed = tutti::borrow(world.native_handle());
    Side side{borrowed};
    connect(borrowed);
    ready.meet(2);
    check_refused(side,
                  [](Side& own) { tutti::all_reduce(own.comm, own.a, own.odd ? tutti::max : tutti::sum); },
                  {"\"borrowed\"", "rank 0: all_reduce sum", "rank 1: all_reduce max"});
    refused.meet(2);
  });
}

TEST_CASE("a mismatch that no call is left to throw is printed by the destructor", "[faults]") {
  on_network(Network::shared_memory, 2, [](Comm& world) {
    auto values = upload(world, Ints(8, 1));
    const auto mismatch_and_leave = [&] {
      const Comm last = std::move(world);
      connect(last);
      try {
        tutti::all_reduce(last, values, last.rank() == 1 ? tutti::max : tutti::sum);
      } catch (const MismatchError& error) {  // a non-blocking launch waits, and may learn of it then
        std::fprintf(stderr, "tutti::MismatchError: %s\n", error.what());
      }
    };
    check_mentions(stderr_of(mismatch_and_leave),
                   {"tutti::MismatchError", "rank 0: all_reduce sum", "rank 1: all_reduce max"});
  });
}

TEST_CASE("a mismatch that was thrown is not printed again by the device's other communicators", "[faults]") {
  on_network(Network::shared_memory, 2, [](Comm& world) {
    auto values = upload(world, Ints(8, 1));
    std::optional<Comm> other = world.split(0);
    const auto mismatch = [&] {
      tutti::all_reduce(world, values, world.rank() == 1 ? tutti::max : tutti::sum);
      world.synchronize();
    };
    check_throws<MismatchError>(mismatch, {"rank 1: all_reduce max"});
    std::this_thread::sleep_for(500ms);  // for the failure to spread; a call on `other` would throw it
    CHECK(stderr_of([&] { other.reset(); }).find("MismatchError") == std::string::npos);
  });
}

TEST_CASE("a mismatch shows the call of a rank that is slow to answer", "[faults]") {
  const Gate called;
  const auto body = [&](Comm& world) {
    const auto slow = static_cast<pid_t>(tutti::all_reduce_value(world, world.rank() * ::getpid()));
    auto values = upload(world, std::vector(4, 1));
    tutti::all_reduce(world, values);
    world.synchronize();
    if (world.rank() == 1) tutti::all_reduce(world, values, tutti::max);
    called.meet(2);
    std::jthread resumer;
    if (world.rank() == 0) {
      ::kill(slow, SIGSTOP);
      resumer = std::jthread{[&] {
        std::this_thread::sleep_for(1s);
        ::kill(slow, SIGCONT);
      }};
    }
    const auto finish = [&] {
      if (world.rank() == 0) tutti::all_reduce(world, values);
      world.synchronize();
    };
    check_throws<tutti::MismatchError>(finish, {"rank 0: all_reduce sum", "rank 1: all_reduce max"});
  };
  on_world(2, body, with_long_timeout());
}
