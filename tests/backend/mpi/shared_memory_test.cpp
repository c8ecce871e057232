// Mpi's communicators whose ranks share one machine.
#include <sys/resource.h>

#include "fixtures.hpp"

using namespace faults;
using namespace support;

namespace {

/// Splits, and checks whether that has mapped shared memory.
Comm copy_of(const Comm& world, bool shares_memory) {
  const ResourceCounts before;
  Comm copy = world.split(0);
  CHECK((ResourceCounts{}.shared_mappings > before.shared_mappings) == shares_memory);
  return copy;
}

void on_shared_memory(int ranks, const std::function<void(Comm&)>& body) {
  tutti::on_ranks(ranks, [&] {
    join_mpirun();
    unsetenv("TUTTI_SHM_DISABLE");
    setenv("OMPI_MCA_btl_vader_single_copy_mechanism", "none", 1);  // so a large message needs its sender
    Comm world = start(with_long_timeout());
    body(world);
  });
}

}  // namespace

TEST_CASE("ranks of one machine share memory, unless one of them cannot", "[mpi]") {
  on_shared_memory(5, [](Comm& world) {
    const auto check_copy = [&](bool shares_memory) {
      Comm copy = copy_of(world, shares_memory);
      check_works(copy, {0, 1, 2, 3, 4});
      auto values = tutti::allocate_symmetric<int>(copy, 5'000);
      std::fill_n(values.data(), 5'000, world.rank());
      tutti::all_reduce(copy, values);
      CHECK((download(copy, values) == std::vector(5'000, 10)));
    };
    check_copy(true);
    if (world.rank() == 3) disable_shared_memory();
    check_copy(false);
    unsetenv("TUTTI_SHM_DISABLE");

    // With room for one more descriptor, rank 0 cannot offer the memory, and another rank cannot fetch it.
    for (const int limited : {0, 2}) {
      const auto mappings = ResourceCounts{}.shared_mappings;
      rlimit limit{};
      REQUIRE(getrlimit(RLIMIT_NOFILE, &limit) == 0);
      const rlimit low{static_cast<rlim_t>(tutti::detail::Descriptor{dup(0)}.get()) + 1, limit.rlim_max};
      if (world.rank() == limited) REQUIRE(setrlimit(RLIMIT_NOFILE, &low) == 0);
      Comm copy = world.split(0);
      REQUIRE(setrlimit(RLIMIT_NOFILE, &limit) == 0);
      CHECK(ResourceCounts{}.shared_mappings == mappings);
      check_works(copy, {0, 1, 2, 3, 4});
    }
    check_copy(true);
  });
}

TEST_CASE("a wait in shared memory moves the program's own messages", "[mpi]") {
  on_shared_memory(2, [](Comm& world) {
    std::vector values(1'000'000, world.rank());
    MPI_Request request = MPI_REQUEST_NULL;
    if (world.rank() == 0) {
      MPI_Isend(values.data(), 1'000'000, MPI_INT, 1, 0, MPI_COMM_WORLD, &request);
    } else {
      MPI_Recv(values.data(), 1'000'000, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    }
    tutti::barrier(world);
    if (world.rank() == 0) MPI_Wait(&request, MPI_STATUS_IGNORE);
    CHECK((values == std::vector(1'000'000, 0)));
  });
}

TEST_CASE("a group's sends advance while it waits on a communicator of the other kind", "[mpi]") {
  on_shared_memory(2, [](Comm& world) {
    const Comm shared = copy_of(world, true);
    disable_shared_memory();
    const Comm apart = copy_of(world, false);
    const std::vector sent = counting(1'000'000, 0);
    for (const auto& [first, second] : {std::pair{&shared, &apart}, {&apart, &shared}}) {
      for (const bool in_collective : {false, true}) {
        std::vector<int> received(sent.size());
        if (world.rank() == 0) {
          tutti::Group group{*first};
          in_collective ? tutti::barrier(group) : tutti::recv(group, received, 1);
          tutti::send(group.with(*second), sent, 1);
          group.launch();
        } else {
          tutti::recv(*second, received, 0);
          in_collective ? tutti::barrier(*first) : tutti::send(*first, received, 0);
        }
        if (world.rank() == 1 || !in_collective) CHECK((received == sent));
      }
    }
  });
}
