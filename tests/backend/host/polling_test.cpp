// What lets a program on Host do something else while a peer is not ready: probe and WaitScope.
#include <vector>

#include "faults/faults.hpp"

using namespace faults;
using namespace support;

TEST_CASE("probe finds a send from any source, and a rank that has left") {
  const auto body = [](Comm& world) {
    CHECK_THROWS_AS(tutti::probe(world, 3), tutti::ArgumentError);
    if (world.rank() == 0) CHECK(!tutti::probe(world, 2).incoming_bytes);
    tutti::barrier(world);
    std::vector<int> values(5, world.rank());
    if (world.rank() == 2) tutti::send(world, values, 0);
    if (world.rank() != 0) return;
    REQUIRE(eventually([&] { return tutti::probe(world, 1).has_left && tutti::probe(world, 2).has_left; }));
    CHECK(!tutti::probe(world, 1).incoming_bytes);
    CHECK(tutti::probe(world, 2).incoming_bytes == std::size_t{20});
    tutti::recv(world, values, 2);
    CHECK(values == std::vector(5, 2));
    CHECK(!tutti::probe(world, 2).incoming_bytes);
  };
  on_world(3, body, with_long_timeout(false));
}

TEST_CASE("a send of the size that probe allows does not wait for its recv") {
  const auto body = [](Comm& world) {
    const int peer = 1 - world.rank();
    const std::size_t capacity = tutti::probe(world, peer).free_bytes;
    REQUIRE(capacity > 0);
    std::vector<char> bytes(capacity, static_cast<char>(world.rank()));
    tutti::send(world, bytes, peer);
    CHECK(tutti::probe(world, peer).free_bytes == 0);
    tutti::barrier(world);
    tutti::recv(world, bytes, peer);
    CHECK(bytes == std::vector(capacity, static_cast<char>(peer)));
    tutti::barrier(world);
    CHECK(tutti::probe(world, peer).free_bytes == capacity);
  };
  on_world(2, body, with_long_timeout(false));
  on_world(
      2, [](Comm& world) { CHECK(tutti::probe(world, 1 - world.rank()).free_bytes == 0); },
      with_long_timeout(true));
}

TEST_CASE(
    "many sends that fit in their headers wait for no recv, and larger ones keep their order among them") {
  const auto body = [](Comm& world) {
    constexpr std::size_t buffered = tutti::detail::shm::P2pRing::header_depth;
    const auto message = [](std::size_t number) {
      const std::size_t count = number < buffered || number % 7 > 2 ? number % 9 : number * 300;
      return std::vector(count, static_cast<int>(number));
    };
    if (world.rank() == 1) tutti::barrier(world);
    for (std::size_t number = 0; number < 6 * buffered; ++number) {
      if (world.rank() == 0) {
        if (number == buffered) {
          CHECK(tutti::probe(world, 1).free_bytes == 0);
          tutti::barrier(world);
        }
        const std::vector<int> sent = message(number);
        tutti::send(world, sent, 1);
      } else {
        std::vector<int> received(message(number).size(), -1);
        tutti::recv(world, received, 0);
        CHECK(received == message(number));
      }
    }
  };
  on_world(2, body, with_long_timeout(false));
}

TEST_CASE("the innermost WaitScope gives a call its timeout, and can abort it") {
  const auto body = [](Comm& world) {
    const Comm timed = world.split(0);
    const Comm aborted = world.split(0);
    if (world.rank() == 0) {
      int polls = 0;
      const tutti::WaitScope outer{std::nullopt, [&] {
                                     if (++polls == 2) aborted.abort("interrupted");
                                   }};
      {
        const tutti::WaitScope inner{150ms};
        CHECK_THROWS_AS(tutti::barrier(timed), tutti::TimeoutError);
        CHECK(polls == 0);
      }
      CHECK_THROWS_AS(tutti::barrier(aborted), tutti::PeerError);
      CHECK(polls == 2);
    }
    tutti::barrier(world);
  };
  on_world(2, body, with_long_timeout());
}
