// What Host promises beyond the suite that all back ends pass.
#include <algorithm>
#include <fstream>

#include <sys/wait.h>

#include <tutti/backend/shm/algorithms.hpp>

#include "faults/faults.hpp"

using namespace faults;
using namespace support;
namespace cpu = tutti::detail::cpu;
namespace shm = tutti::detail::shm;

static_assert(one_pass_bytes(2) == shm::Algorithms::max_one_shot_bytes(2) &&
              one_pass_bytes(8) == shm::Algorithms::max_one_shot_bytes(8));
static_assert(envelope_bytes == sizeof shm::MessageHeader::payload &&
              slot_bytes == shm::ShmLayout::max_slot_bytes && uncached_bytes == cpu::min_non_temporal_bytes);

TEST_CASE("16-bit floats are summed in 32 bits and rounded once") {
  on_world(8, [](Comm& world) {
    for (const std::size_t count : {1U, 100U, 50'000U}) {
      std::vector<tutti::bfloat16> brain(count, world.rank() == 0 ? 256 : 1);
      std::vector<tutti::float16> half(count, world.rank() == 0 ? 2048 : 1);
      tutti::all_reduce(world, brain);
      tutti::all_reduce(world, half);
      CHECK(static_cast<std::size_t>(std::count(brain.begin(), brain.end(), 264.0F)) ==
            count);  // 263, to the nearest even
      CHECK(static_cast<std::size_t>(std::count(half.begin(), half.end(), 2056.0F)) == count);
    }
  });
}

TEST_CASE("two ranks sum 16-bit floats alike on both sides of their own threshold") {
  on_world(2, [](Comm& world) {
    constexpr std::size_t limit = shm::Algorithms::max_narrow_one_shot_bytes / 2;
    for (const std::size_t count : {limit, limit + 1, 3 * limit + 5}) {
      std::vector<tutti::bfloat16> values(count), expected(count);
      for (std::size_t index = 0; index < count; ++index) {
        values[index] = static_cast<float>(index % 101 + rank_of(world));
        expected[index] = static_cast<float>(2 * (index % 101) + 1);
      }
      tutti::all_reduce(world, values);
      CHECK(std::ranges::equal(values, expected));
    }
  });
}

TEST_CASE(
    "without the check, ranks may group their calls differently, and need not all use symmetric memory") {
  const auto body = [](Comm& world) {
    std::vector<std::vector<int>> values(6, std::vector(100, 1));
    for (std::size_t first = 0; first < values.size(); first += 1 + rank_of(world)) {
      tutti::Group group{world};
      for (std::size_t index = first; index <= first + rank_of(world); ++index)
        tutti::all_reduce(group, values[index]);
    }
    CHECK(values == std::vector(6, std::vector(100, 3)));

    auto symmetric = tutti::allocate_symmetric<int>(world, 60'000);
    std::vector<int> ordinary(50'000);
    for (const bool all_symmetric : {true, false}) {
      const std::span<int> own =
          all_symmetric || world.rank() != 1 ? std::span{symmetric.data() + world.rank(), 50'000} : ordinary;
      std::ranges::fill(own, 1);
      tutti::all_reduce(world, own);
      CHECK(std::ranges::count(own, 3) == 50'000);
    }
  };
  on_world(3, body, {.check = false});
}

TEST_CASE("broadcasts of changing roots and sizes go through the broadcast rings between other calls") {
  constexpr std::size_t ring = shm::ShmLayout::small_slot_bytes / sizeof(int);
  for (const int ranks : {2, 3}) {
    on_world(ranks, [](Comm& world) {
      int step = 0;
      for (const std::size_t count :
           {ring, ring + 1, 1200 * ring + 1, 16 * ring + 3, std::size_t{2}, 120 * ring - 1}) {
        for (const int root : {0, 0, world.size() - 1}) {
          const std::vector<int> expected = counting(count, ++step);
          std::vector<int> values = world.rank() == root ? expected : std::vector(count, -1);
          tutti::broadcast(world, values, root);
          CHECK(std::ranges::equal(values, expected));
        }
        CHECK(tutti::all_reduce_value(world, step) == step * world.size());
      }
    });
  }
}

TEST_CASE("the tuner follows the cheaper store policy when the cores move, and ignores one delay") {
  shm::StorePolicyTuner tuner;
  const auto count_non_temporal = [&](int writes, float cached_cost, float non_temporal_cost) {
    int non_temporal = 0;
    for (int write = 0; write < writes; ++write) {
      const cpu::StorePolicy policy = tuner.choose();
      tuner.record(policy, policy == cpu::StorePolicy::cached ? cached_cost : non_temporal_cost);
      non_temporal += policy == cpu::StorePolicy::non_temporal ? 1 : 0;
    }
    return non_temporal;
  };
  CHECK(count_non_temporal(200, 3, 6) < 10);
  count_non_temporal(1, 1000, 1000);
  CHECK(count_non_temporal(10, 3, 6) == 0);
  CHECK(count_non_temporal(200, 16, 6) > 185);
  count_non_temporal(64, 3, 6);
  CHECK(count_non_temporal(200, 3, 6) < 10);
}

TEST_CASE("without the check, a send in a group moves while the group's collectives wait") {
  const auto body = [](Comm& world) {
    std::vector<int> message(1'000'000, world.rank());
    std::vector<int> value{1};
    if (world.rank() == 0) {
      tutti::Group group{world};
      tutti::all_reduce(group, value);
      tutti::send(group, message, 1);
    } else {
      tutti::recv(world, message, 0);
      tutti::all_reduce(world, value);
    }
    CHECK((message.back() == 0 && value[0] == 2));
  };
  on_world(2, body, {.check = false});
}

TEST_CASE("a buffer of more than 2^31 elements is reduced, in shared memory of a fixed size") {
  const auto shared_bytes = [] {
    std::ifstream status{"/proc/self/status"};
    std::string word;
    while (status >> word && word != "RssShmem:") {
    }
    std::size_t kibibytes = 0;
    status >> kibibytes;
    return kibibytes << 10;
  };
  on_world(2, [&](Comm& world) {
    constexpr std::size_t count = (std::size_t{1} << 31) + 77;
    // Untouched pages read as zeros and take no memory.
    auto in = tutti::allocate<std::uint8_t>(world, count);
    auto out = tutti::allocate<std::uint8_t>(world, world.rank() == 0 ? count : 0);
    const std::size_t marked[] = {0, count / 2, count - 78, count - 77, count - 1};
    for (const std::size_t index : marked)
      in[index] = static_cast<std::uint8_t>(index % 100 + rank_of(world));
    tutti::reduce(world, in, out, 0);
    if (world.rank() != 0) return;
    for (const std::size_t index : marked) CHECK(out[index] == 2 * (index % 100) + 1);
    CHECK(shared_bytes() < std::size_t{1} << 20);
  });
}

TEST_CASE("the shared memory of 8 ranks and a mesh of them fits 64 MB, and 64 ranks work") {
  // The largest mesh: the world, and two groups of 4 and four of 2 for each of two axes.
  CHECK(shm::ShmLayout::bytes_for(8) +
            2 * (2 * shm::ShmLayout::bytes_for(4) + 4 * shm::ShmLayout::bytes_for(2)) <
        64'000'000);
  on_world(64, [](Comm& world) {
    std::vector<int> values(70'000, world.rank());
    tutti::all_reduce(world, values);
    CHECK(std::ranges::count(values, 63 * 64 / 2) == 70'000);
  });
}

TEST_CASE("once a symmetric all-reduce has thrown, no peer writes its array or uses what it then holds",
          "[faults]") {
  const Gate gate;
  const auto body = [&](Comm& world) {
    const auto late_process = static_cast<pid_t>(tutti::all_reduce_value(world, world.rank() * ::getpid()));
    int arrivals = 0;
    for (const bool in_place : {true, false}) {
      constexpr std::size_t count = 100'000;
      const Comm comm = world.split(0);
      auto array = tutti::allocate_symmetric<int>(comm, 2 * count + 9);
      std::ranges::fill(array, 1);
      const std::span<int> in{array.data() + 3, count};
      const std::span<int> out = in_place ? in : std::span{array.data() + count + 5, count};
      gate.meet(arrivals += 2);
      if (world.rank() == 1) {
        check_throws<tutti::PeerError>([&] { tutti::all_reduce(comm, in, out); }, {"out of patience"});
        gate.meet(arrivals += 2);
        continue;
      }
      std::this_thread::sleep_for(100ms);  // until rank 1 waits in the call
      ::kill(late_process, SIGSTOP);
      std::this_thread::sleep_for(20ms);
      const std::jthread supervisor{[&] {
        std::this_thread::sleep_for(100ms);
        comm.abort("out of patience");
      }};
      check_throws<tutti::PeerError>([&] { tutti::all_reduce(comm, in, out); });
      CHECK((array[2] == 1 && array[2 * count + 5] == 1 && in[count - 5000] == 1));  // rank 1's segment
      std::ranges::fill(array, 7);
      ::kill(late_process, SIGCONT);
      gate.meet(arrivals += 2);
      CHECK(static_cast<std::size_t>(std::ranges::count(array, 7)) == array.size());
    }
  };
  on_world(2, body, with_long_timeout(false));
}

TEST_CASE("a rank that shrink has dropped in a symmetric all-reduce writes to no survivor's array",
          "[faults]") {
  const Gate ready;
  const Gate resumed;
  const auto body = [&](Comm& world) {
    auto array = tutti::allocate_symmetric<int>(world, 300'000);
    std::ranges::fill(array, 1);
    const auto dropped =
        static_cast<pid_t>(tutti::all_reduce_value(world, world.rank() == 1 ? ::getpid() : 0));
    ready.meet(3);
    if (world.rank() == 1) {
      check_throws<tutti::Error>([&] { tutti::all_reduce(world, array); });
      return resumed.meet(3);
    }
    std::this_thread::sleep_for(100ms);  // until rank 1 waits in the call
    if (world.rank() == 0) ::kill(dropped, SIGSTOP);
    std::this_thread::sleep_for(20ms);
    check_throws<tutti::TimeoutError>([&] { tutti::all_reduce(world, array); });
    const Comm survivors = world.shrink();
    CHECK(survivors.size() == 2);
    std::ranges::fill(array, 7);
    tutti::barrier(survivors);
    ::kill(dropped, SIGCONT);
    resumed.meet(3);
    CHECK(static_cast<std::size_t>(std::ranges::count(array, 7)) == array.size());
  };
  on_world(3, body, with_short_timeout(false));
}

TEST_CASE("a blocking call does not run once an asynchronous one ahead of it has failed", "[faults]") {
  const Gate started;
  const auto body = [&](Comm& world) {
    if (world.rank() == 1) {
      started.await(1);
      std::this_thread::sleep_for(100ms);  // until rank 0's send waits for its turn
      return world.abort("out of patience");
    }
    std::vector<int> reduced(4), sent(4);
    const tutti::Work work = tutti::all_reduce(world.async(), reduced);
    started.arrive();
    check_throws<tutti::PeerError>([&] { tutti::send(world, sent, 1); }, {"out of patience"});
    check_throws<tutti::PeerError>([&] { work.wait(); });
  };
  on_world(2, body, with_long_timeout(false));
}

TEST_CASE("a forked child has its own copy of a symmetric array, as it was at the fork") {
  on_world(2, [](Comm& world) {
    auto values = tutti::allocate_symmetric<int>(world, 5000);
    std::ranges::fill(values, 7);
    const Gate refilled;
    const pid_t child = ::fork();
    if (child == 0) {
      refilled.await(1);
      const bool is_unchanged = std::ranges::count(values, 7) == 5000;
      std::ranges::fill(values, 9);
      std::_Exit(is_unchanged ? 0 : 1);
    }
    std::ranges::fill(values, 1);
    refilled.arrive();
    int status = -1;
    ::waitpid(child, &status, 0);
    CHECK(status == 0);
    tutti::all_reduce(world, values);
    CHECK(std::ranges::count(values, 2) == 5000);
  });
}

TEST_CASE("160,000 sends and receives in one group arrive in order") {
  on_world(2, [](Comm& world) {
    // Most go to the rank itself, since each wait for a peer can cost a time slice on a busy machine.
    std::vector<std::vector<int>> sent(2, counting(400, 0));
    sent[rank_of(world)] = counting(79'600, 0);
    std::vector<std::vector<int>> received{std::vector(sent[0].size(), -1), std::vector(sent[1].size(), -1)};
    tutti::Group group{world};
    for (const int peer : {0, 1}) {
      for (const int& value : sent[static_cast<std::size_t>(peer)])
        tutti::send(group, std::span{&value, 1}, peer);
      for (int& value : received[static_cast<std::size_t>(peer)])
        tutti::recv(group, std::span{&value, 1}, peer);
    }
    group.launch();
    CHECK((received == sent));
  });
}

TEST_CASE("a symmetric all-reduce is right wherever its output begins and ends in a page") {
  for (const int ranks : {2, 3}) {
    on_world(ranks, [](Comm& world) {
      constexpr std::size_t size = 20'000;
      auto in = tutti::allocate_symmetric<int>(world, size);
      auto out = tutti::allocate_symmetric<int>(world, size);
      for (const std::size_t begin : {0U, 1U, 1020U, 1024U, 15'000U}) {
        for (const std::size_t end : {18'400U, 18'432U, 18'435U, 19'999U, 20'000U}) {
          for (auto* const result : {&in, &out}) {
            std::iota(out.begin(), out.end(), world.rank());
            std::iota(in.begin(), in.end(), world.rank());
            tutti::all_reduce(world, std::span{in.data() + begin, end - begin},
                              std::span{result->data() + begin, end - begin});
            std::vector<int> expected = counting(size, world.rank());
            for (std::size_t index = begin; index < end; ++index)
              expected[index] =
                  world.size() * static_cast<int>(index) + world.size() * (world.size() - 1) / 2;
            CHECK(std::ranges::equal(*result, expected));
          }
        }
      }
    });
  }
}

TEST_CASE("one thread drives several ranks in a group") {
  const bool check = GENERATE(false, true);
  tutti::on_ranks(1, [&] {
    const std::vector<Comm> ranks = tutti::init_all<tutti::Host>(3, with_long_timeout(check));
    constexpr std::size_t count = 100'000;
    const std::vector<std::vector<int>> sent{counting(count, 0), counting(count, 1), counting(count, 2)};
    std::vector<std::vector<int>> maxima, received;
    const auto record = [&](auto& group) {
      maxima = sent;
      received.assign(3, std::vector<int>(count));
      for (const int rank : {1, 2, 0}) {
        const auto index = static_cast<std::size_t>(rank);
        tutti::all_reduce(group.with(ranks[index]), maxima[index], tutti::max);
        tutti::send(group.with(ranks[index]), sent[index], (rank + 1) % 3);
        tutti::recv(group.with(ranks[index]), received[index], (rank + 2) % 3);
      }
    };
    const auto is_right = [&] {
      return maxima == std::vector(3, sent[2]) && received == std::vector{sent[2], sent[0], sent[1]};
    };
    tutti::Group group{ranks[0]};
    record(group);
    group.launch();
    CHECK(is_right());
    tutti::Group overlapped{ranks[0].async()};
    record(overlapped);
    overlapped.launch().wait();
    CHECK(is_right());

    std::vector<int> values[] = {{1}, {1, 2}, {1}};
    for (std::size_t rank = 0; rank < 3; ++rank) tutti::all_reduce(group.with(ranks[rank]), values[rank]);
    check_throws<tutti::MismatchError>([&] { group.launch(); }, {"sum of 2 int32"});
  });
}
