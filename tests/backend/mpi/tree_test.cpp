// Communicators that are large enough for Mpi's tree. Of 7 ranks, 1 to 4 are the children of rank 0, and 5
// and 6 those of rank 4.
#include <optional>
#include <set>

#include "fixtures.hpp"
#include "interposed.hpp"
#include "tcp_connections.hpp"

using namespace faults;
using namespace support;

namespace {

#ifdef OPEN_MPI
constexpr bool is_open_mpi = true;
#else
constexpr bool is_open_mpi = false;
#endif

}  // namespace

TEST_CASE("on 32 ranks over TCP, small calls leave a rank with at most 16 connections", "[mpi]") {
  SKIP_UNLESS(is_open_mpi, "only Open MPI is told to use TCP");
  const Gate counted;
  tutti::on_ranks(32, [&] {
    join_mpirun();
    setenv("OMPI_MCA_btl", "self,tcp", 1);
    setenv("OMPI_MCA_btl_tcp_if_include", "lo", 1);
    disable_shared_memory();
    const Comm world = start(with_long_timeout());
    const std::size_t at_start = tcp_connections().size();
    {
      const Comm copy = world.split(0);
      if (world.rank() == 21) std::this_thread::sleep_for(500ms);  // so the others search for a deadlock
      CHECK(tutti::all_reduce_value(copy, world.rank()) == 31 * 32 / 2);
    }
    for (int root = 0; root < world.size(); root += 3) {
      std::vector values(4096, world.rank());
      tutti::broadcast(world, values, root);
      tutti::all_reduce(world, values);
      CHECK((values == std::vector(4096, 32 * root)));
      tutti::barrier(world);
    }
    CHECK(eventually([&] {  // until the copy has been freed
      static_cast<void>(world.split(0));
      return tutti::all_reduce_value(world, freed_comms.load(), tutti::min) != 0;
    }));
    CHECK(at_start >= 2);  // or this is not TCP
    CHECK(tcp_connections().size() <= 16);
    counted.meet(32);
    MPI_Finalize();
  });
}

TEST_CASE("the tree and the calls that are too large for it give the right results", "[mpi]") {
  on_messages(GENERATE_RANKS(7), [](Comm& world) {
    for (const std::size_t count :
         {0U, 1U, 16'384U, 16'385U, 65'536U, 65'537U, 100'000U, 300'000U, 1'900'000U})
      check_calls_of(world, count);
    for (const std::size_t part : {0U, 1U, 585U, 586U, 2'340U, 2'341U}) check_parts_of(world, part);
    check_columns(world);
    check_rank_order(world);
  });
}

TEST_CASE("a mismatch in the tree shows the call of each rank", "[mpi]") {
  const Gate gate;
  const auto body = [&](Comm& world) {
    FreshCommunicators fresh{world, gate};
    std::vector<float> values(100'000);
    // The odd rank is the top, a parent or a leaf, and its call is for the tree or not.
    for (const auto& [odd, count] : {std::pair{0, 9U}, {4, 100'000U}, {6, 9U}}) {
      const Comm comm = fresh.next();
      const std::span buffer{values.data(), world.rank() == odd ? count : 8};
      const std::string site = at_line(__LINE__ + 1);
      const auto call = [&] { tutti::all_reduce(comm, buffer); };
      check_throws<tutti::MismatchError>(call, {"disagree about call 1"});
      for (int rank = 0; rank < world.size(); ++rank) {
        check_throws<tutti::MismatchError>(
            [&] { comm.check(); }, {tutti::detail::text({"rank ", rank, ": all_reduce sum of ",
                                                         rank == odd ? count : 8, " float32", site})});
      }
    }
    const Comm comm = fresh.next();
    const auto wait_in_cycle = [&] {
      world.rank() == 6 ? tutti::recv(comm, values, 1) : tutti::barrier(comm);
    };
    check_throws<tutti::MismatchError>(wait_in_cycle, {"rank 6 waits for rank 1", "rank 4 waits for rank 6"});
    tutti::barrier(world);
  };
  on_messages(7, body, with_long_timeout());
}

TEST_CASE("a deadlock of more ranks than its error lists says how many they are", "[mpi]") {
  const auto body = [](Comm& world) {
    std::vector<float> values(4);
    check_throws<tutti::MismatchError>([&] { tutti::recv(world, values, (world.rank() + 1) % 17); },
                                       {"waits for rank", "in a cycle of 17 ranks"});
  };
  on_messages(17, body, with_long_timeout());
}

TEST_CASE("a timeout in the tree names the late ranks, not those that wait for them", "[mpi]") {
  const auto be_late = [](const std::set<int>& late, const char* names, bool in_split) {
    const Gate told;
    const auto body = [&](Comm& world) {
      const std::string site = at_line(__LINE__ + 1);
      static_cast<void>(tutti::all_reduce_value(world, 1.0F, tutti::max));
      if (!late.contains(world.rank())) {
        check_throws<tutti::TimeoutError>(
            [&] { in_split ? static_cast<void>(world.split(0)) : tutti::barrier(world); },
            {names, "did not arrive " + within_short_timeout(), "all_reduce max of 1 float32", site});
      }
      told.meet(7);
    };
    on_messages(7, body, with_short_timeout());
  };
  concurrently(
      {[&] { be_late({6}, ": rank 6 of", true); }, [&] { be_late({0, 4}, ": ranks 0,4 of", false); }});
}

TEST_CASE("a rank that has left is missed by those that are not its neighbours in the tree", "[mpi]") {
  const Gate gate;
  const auto body = [&](Comm& world) {
    FreshCommunicators fresh{world, gate};
    std::vector<float> values(8);
    for (const bool in_recv : {false, true}) {
      std::optional comm = fresh.next();
      if (world.rank() == 6) comm.reset();
      if (in_recv ? world.rank() == 1 : world.rank() != 6) {
        check_throws<tutti::PeerError>(
            [&] { in_recv ? tutti::recv(*comm, values, 6) : tutti::barrier(*comm); }, {"rank 6 of", "left"});
      }
      tutti::barrier(world);
    }
  };
  on_messages(7, body, with_long_timeout());
}
