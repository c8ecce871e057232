// Host's rounds where ranks do not go in step: a broadcast's ranks that run ahead, and the combining tree.
#include <algorithm>
#include <random>

#include <tutti/backend/shm/layout.hpp>

#include "faults/faults.hpp"

using namespace faults;
using namespace support;
using tutti::MismatchError;

namespace {

constexpr int max_lead = tutti::detail::shm::max_lead;

/// Each order of a sum of these gives other bits.
float term(int rank, std::size_t index) {
  const auto mixed = static_cast<unsigned>(index * 31) + static_cast<unsigned>(rank) * 2654435761U;
  return static_cast<float>(mixed % 1999) / 7.0F * (mixed % 3 == 0 ? -1000.0F : 1.0F);
}

std::vector<float> terms_of(int rank, std::size_t count) {
  std::vector<float> terms(count);
  for (std::size_t index = 0; index < count; ++index) terms[index] = term(rank, index);
  return terms;
}

std::vector<float> sums_in_rank_order(int ranks, std::size_t count) {
  std::vector<float> sums = terms_of(0, count);
  for (int rank = 1; rank < ranks; ++rank) {
    for (std::size_t index = 0; index < count; ++index) sums[index] += term(rank, index);
  }
  return sums;
}

}  // namespace

TEST_CASE("a root and a receiver run ahead of a rank that has not begun") {
  const std::size_t count = GENERATE(2U, 1024U);
  for (const int ranks : {3, 10}) {
    const Gate ahead;
    const auto body = [&](Comm& world) {
      if (world.rank() > 1) ahead.await(2);
      for (int call = 1; call < 5 * max_lead; ++call) {
        if (call == max_lead && world.rank() <= 1) ahead.arrive();
        std::vector<int> values = counting(count, world.rank() == 0 ? call : -1);
        tutti::broadcast(world, values, 0);
        REQUIRE(values == counting(count, call));
      }
      world.synchronize();
    };
    on_world(ranks, body, with_long_timeout(false));
  }
}

TEST_CASE("two roots learn of their mismatch within the lead, or in synchronize", "[faults]") {
  const int calls = GENERATE(3, max_lead);
  const auto body = [&](Comm& world) {
    std::vector<int> values(4);
    const std::string site = at_line(__LINE__ + 3);
    const auto run = [&] {
      tutti::broadcast(world, values, 0);
      tutti::broadcast(world, values, world.rank());
      for (int call = 1; call < calls; ++call) tutti::broadcast(world, values, world.rank());
      if (calls < max_lead) world.synchronize();
    };
    check_throws<MismatchError>(run, {"about call 2 ", "root 0" + site, "root 1" + site});
  };
  on_world(2, body, with_long_timeout(false));
}

TEST_CASE("a receiver takes nothing from a root with which it disagreed earlier", "[faults]") {
  const auto body = [](Comm& world) {
    std::vector<int> values(4, world.rank());
    const auto run = [&] {
      tutti::broadcast(world, values, world.rank());
      tutti::broadcast(world, values, 0);
      if (world.rank() == 0) world.synchronize();
    };
    check_throws<MismatchError>(run, {"about call 1 "});
    CHECK(values == std::vector(4, world.rank()));
  };
  on_world(3, body, with_long_timeout(false));
}

TEST_CASE("a receiver takes nothing from a second root", "[faults]") {
  const std::size_t count = GENERATE(100U, 10'000U);
  const Gate written;
  const auto body = [&](Comm& world) {
    std::vector<int> values(count, world.rank());
    const int root = world.rank() % 2;
    const auto run = [&] {
      if (world.rank() != 0) written.await(1);
      if (world.rank() > 1) std::this_thread::sleep_for(50ms);  // until rank 1 has tried to write
      tutti::broadcast(world, values, root);
      CHECK(values == std::vector(count, root));
      written.arrive();
      world.synchronize();
    };
    check_throws<MismatchError>(run, {"with root 0", "with root 1"});
  };
  on_world(4, body, with_long_timeout(false));
}

TEST_CASE("a slow root learns of a rank that has gone long before its lead is used up", "[faults]") {
  const bool dies = GENERATE(false, true);
  const Gate sent;
  const auto body = [&](Comm& world) {
    std::vector<int> values(4);
    for (int call = 0; call < 3; ++call) tutti::broadcast(world, values, 0);
    sent.meet(2);
    if (world.rank() == 1 && dies) std::raise(SIGKILL);
    if (world.rank() == 1) return;
    const auto run = [&] {
      for (int call = 4; call < max_lead; ++call, std::this_thread::sleep_for(200ms))
        tutti::broadcast(world, values, 0);
    };
    check_throws<tutti::PeerError>(run, {dies ? "died" : "left before call 4, broadcast"});
  };
  on_world(2, body, with_long_timeout(false), {.casualties = dies ? std::vector{1} : std::vector<int>{}});
}

TEST_CASE("a mismatch in an earlier round is no deadlock, and shows calls that the recorder has dropped",
          "[faults]") {
  const Gate posted;
  const auto body = [&](Comm& world) {
    std::vector<int> values(4), received(4);
    const auto run = [&] {
      if (world.rank() == 0) posted.await(1);
      tutti::broadcast(world, values, world.rank());
      if (world.rank() == 0) tutti::broadcast(world, values, 0);
      for (int call = 0; call < max_lead && world.rank() == 1; ++call) {
        tutti::Group group{world};
        tutti::send(group, values, 1);
        tutti::recv(group, received, 1);
      }
      posted.arrive();
      tutti::recv(world, received, 1 - world.rank());
    };
    check_throws<MismatchError>(run, {"about call 1 ", "rank 1: broadcast of 4 int32 with root 1"});
  };
  on_world(2, body, with_long_timeout(false));
}

TEST_CASE("random small calls are right on combining trees of two and three levels, with late ranks") {
  const int ranks = GENERATE(9, 17, 65);
  const auto body = [](Comm& world) {
    std::mt19937 random{7};  // NOLINT(cert-msc32-c,cert-msc51-cpp): the same on all ranks
    const auto size = static_cast<std::size_t>(world.size());
    for (int call = 0; call < 3 * max_lead; ++call) {
      const std::size_t count = std::array{0U, 1U, 8U, 9U, 60U, 256U, 1100U}[random() % 7];
      const int root = static_cast<int>(random() % size);
      if (random() % 40 == 0 && world.rank() == root) std::this_thread::sleep_for(10ms);
      std::vector<float> values = terms_of(world.rank(), count);
      if (const auto kind = random() % 4; kind == 0) {
        tutti::all_reduce(world, values);
        REQUIRE(std::ranges::equal(values, sums_in_rank_order(world.size(), count)));
      } else if (kind == 1) {
        std::vector<int> all(count * size);
        tutti::all_gather(world, counting(count, world.rank() * static_cast<int>(count)), all);
        REQUIRE(std::ranges::equal(all, counting(all.size(), 0)));
      } else {
        tutti::broadcast(world, values, root);
        REQUIRE(std::ranges::equal(values, terms_of(root, count)));
      }
    }

    std::vector<int> first{1}, second{2};  // a proposal that one rank makes alone
    if (world.rank() == 8) {
      tutti::Group group{world};
      tutti::all_reduce(group, first);
      tutti::all_reduce(group, second);
    } else {
      tutti::all_reduce(world, first);
      tutti::all_reduce(world, second);
    }
    CHECK((first[0] == world.size() && second[0] == 2 * world.size()));
  };
  on_world(ranks, body, with_long_timeout(false));
}

TEST_CASE("the combining tree finds ranks that differ, also if a whole node's agree", "[faults]") {
  for (const auto& [first, end] : {std::pair{0, 1}, {11, 12}, {16, 17}, {8, 16}}) {
    const auto body = [first = first, end = end](Comm& world) {
      std::vector<int> values(world.rank() >= first && world.rank() < end ? 2 : 1);
      check_throws<MismatchError>([&] { tutti::all_reduce(world, values); }, {"of 1 int32", "of 2 int32"});
    };
    on_world(17, body, with_long_timeout(false));
  }
}
