// Communicators whose ranks claim to be on several machines. two_machines.cpp has machines that MPI tells
// apart too.
#include <map>

#include "fixtures.hpp"
#include "interposed.hpp"

using namespace faults;
using namespace support;

namespace {

void on_machines(std::string_view machines, const std::function<void(Comm&)>& body) {
  CAPTURE(machines);
  tutti::on_ranks(static_cast<int>(machines.size()), [&] {
    disable_shared_memory();
    setenv("TUTTI_TEST_MACHINES", std::string{machines}.c_str(), 1);
    Comm world = start(with_long_timeout());
    body(world);
  });
}

/// Collective. The bytes that each rank gets from other machines during `call`.
std::vector<std::size_t> bytes_from_other_machines(const Comm& world, std::string_view machines,
                                                   const std::function<void()>& call) {
  std::map<int, std::size_t> sent;
  bytes_sent = &sent;
  call();
  bytes_sent = nullptr;
  std::vector<std::size_t> received(machines.size());
  for (const auto& [peer, bytes] : sent) {
    const auto index = static_cast<std::size_t>(peer);
    // A probe or an acknowledgement is shorter than any message of a call that has data.
    if (machines[index] != machines[rank_of(world)] && bytes > 4000) received[index] = bytes;
  }
  tutti::all_reduce(world, received);
  return received;
}

}  // namespace

TEST_CASE("results do not depend on how the ranks are placed on machines", "[mpi]") {
  on_machines(GENERATE("aaabbbb", "abcabca", "abbbbbb", "abcdefa"), [](Comm& world) {
    for (const std::size_t count : {1U, 16'384U, 65'537U, 300'000U, 1'900'000U}) check_calls_of(world, count);
    for (const std::size_t part : {0U, 585U, 2'341U, 70'000U}) check_parts_of(world, part);
    check_columns(world);
    check_rank_order(world);
    const Comm reversed = world.split(0, -world.rank());
    CHECK(reversed.rank() == 6 - world.rank());
    check_parts_of(reversed, 3);
    check_rank_order(reversed);
  });
}

TEST_CASE("a large call is right where a machine has more ranks than own a segment", "[mpi]") {
  on_machines("abbbbbbbbbabbbbbbbb", [](Comm& world) {
    check_calls_of(world, 3'000'001);
    check_rank_order(world);
  });
}

TEST_CASE("what all ranks get crosses to each machine once", "[mpi]") {
  const std::string_view machines = GENERATE("aaabbbccc", "abcabcabc");
  on_machines(machines, [&](Comm& world) {
    const auto on_machine = [&](char machine, const std::function<void()>& call) {
      const std::vector<std::size_t> received = bytes_from_other_machines(world, machines, call);
      std::size_t total = 0;
      for (std::size_t rank = 0; rank < machines.size(); ++rank)
        total += machines[rank] == machine ? received[rank] : 0;
      return total / 1000;  // which drops most headers
    };
    std::vector<std::uint8_t> small(10'000), part(1'000'000), whole(9'000'000);
    const auto is_near = [](std::size_t got, std::size_t kilobytes) {
      return got >= kilobytes && got <= kilobytes + kilobytes / 20 + 1;
    };
    CHECK(is_near(on_machine('b', [&] { tutti::broadcast(world, small, 0); }), 10));
    CHECK(is_near(on_machine('b', [&] { tutti::broadcast(world, whole, 0); }), 9000));
    CHECK(is_near(on_machine('b', [&] { tutti::all_gather(world, part, whole); }), 6000));
    // Three owners each get a ninth from six ranks, and the machine then gets the other six ninths.
    CHECK(is_near(on_machine('b', [&] { tutti::all_reduce(world, whole); }), 18'000 + 6000));

    const std::vector<std::size_t> received =
        bytes_from_other_machines(world, machines, [&] { tutti::all_reduce(world, small); });
    for (std::size_t rank = 0; rank < machines.size(); ++rank)
      CHECK((received[rank] != 0) == (machines.find(machines[rank]) == rank));
  });
}

TEST_CASE("errors across machines name the rank, and not its machine's leader", "[mpi]") {
  const Gate told;
  on_machines("abcabca", [&](Comm& world) {
    const Comm other = world.split(0);
    std::vector<float> values(world.rank() == 4 ? 9 : 8);
    check_throws<tutti::MismatchError>([&] { tutti::all_reduce(other, values); },
                                       {"rank 4: all_reduce sum of 9 float32"});
    const Comm hasty = world.split(0, world.rank(), with_short_timeout());
    if (world.rank() != 5) check_throws<tutti::TimeoutError>([&] { tutti::barrier(hasty); }, {": rank 5 of"});
    told.meet(7);
  });
}
